"""Lets `keras.models.load_model` find a package's layers after only `import package`.

Importing a package must not import TensorFlow, so it cannot register its layers. Instead, the one
class that a saved model starts with is registered as soon as Keras has been imported. Loading that
class imports the layers.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_MODEL_MODULE = "visrel.training.keras_model"
_LAYER_MODULES = ["visrel.training.compiling"]


def add_layer_module(name: str) -> None:
    """Names a module whose import registers all layers and losses of a package."""
    _LAYER_MODULES.append(name)


def import_layer_modules() -> None:
    for name in _LAYER_MODULES:
        importlib.import_module(name)


class _KerasImportHook(importlib.abc.MetaPathFinder):
    """Imports `_MODEL_MODULE` after Keras, and then uninstalls itself."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "keras" else None
        if spec:
            execute_keras = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute_keras(module)
                sys.meta_path.remove(self)
                importlib.import_module(_MODEL_MODULE)

            spec.loader.exec_module = execute_and_register
        return spec


if "keras" in sys.modules:
    importlib.import_module(_MODEL_MODULE)
else:
    sys.meta_path.insert(0, _KerasImportHook())
