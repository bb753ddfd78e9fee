"""Layers whose weights come from the Hugging Face hub."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import keras
import numpy as np
import safetensors

from data.errors import InputError
from visrel.layers.core import iterate_nested_layers

ReadTensor = Callable[[str], np.ndarray]

_MAX_TIMEOUT_SECONDS = 86_400


class HubSource(NamedTuple):
    """A hub repository pinned to one commit, so that a saved run always loads the same weights."""

    repository: str
    revision: str

    def download(self, file_name: str = "model.safetensors") -> Path:
        import huggingface_hub.constants  # Slow to import, and many models do not need it.

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        # An "infinite" HF_HUB_ETAG_TIMEOUT overflows the HTTP client's poll() on a slow connection.
        settings = huggingface_hub.constants
        settings.HF_HUB_ETAG_TIMEOUT = min(settings.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        try:
            return Path(
                huggingface_hub.hf_hub_download(self.repository, file_name, revision=self.revision)
            )
        except Exception as error:  # The HTTP client's errors have no narrower base class.
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{self.repository} could not be downloaded from the Hugging Face hub: {reason}"
            ) from error


class HubLayer(keras.layers.Layer):
    """A pretrained layer. Building it reads no file; `load_pretrained` assigns its weights.

    Attributes:
        has_hub_weights: False for a layer that loads another run's fine-tuned weights instead.
    """

    source: ClassVar[HubSource]
    has_hub_weights = True

    @classmethod
    def from_hub(cls, input_shape: tuple[int | None, ...], **kwargs: Any) -> Self:
        """Returns a frozen layer with its pretrained weights."""
        layer = cls(trainable=False, **kwargs)
        layer.build(input_shape)
        layer.load_pretrained()
        return layer

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        """Assigns every weight. `read_tensor` reads a tensor of the hub file by name."""
        raise NotImplementedError

    def load_pretrained(self) -> None:
        path = self.source.download()
        try:
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                self.assign_pretrained(file.get_tensor)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is corrupt. Delete it to download it again.") from error


def get_hub_layers(model: keras.Model) -> list[HubLayer]:
    layers = dict.fromkeys(iterate_nested_layers(model))
    return [layer for layer in layers if isinstance(layer, HubLayer) and layer.has_hub_weights]


def load_pretrained(model: keras.Model) -> None:
    """Loads the pretrained layers of a model from `build_model`, downloading them if necessary."""
    for layer in get_hub_layers(model):
        layer.load_pretrained()
