"""Lists the operations of a functional model, to display it and to compare it with another."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

type Architecture = list[dict[str, Any]]
"""The type, input indices and scalar settings of each operation."""

# Names are numbered per process, and `--precision` may differ from that of training.
_IGNORED_SETTINGS = "name", "dtype", "trainable"


class GraphNode(NamedTuple):
    """One call of a layer or operation.

    Attributes:
        path: its unique name, prefixed with those of the submodels that contain it.
        input_indices: the indices of the nodes that compute its arguments.
    """

    path: str
    operation: keras.Operation
    input_indices: list[int]


def list_graph_nodes(model: keras.Model) -> list[GraphNode]:
    """Returns the nodes in topological order, with nested functional models expanded."""
    nodes = [GraphNode(f"inputs/{x.name}", x._keras_history.operation, []) for x in model.inputs]
    path_counts: collections.Counter[str] = collections.Counter()

    def add_model(function: keras.Function, prefix: str, input_indices: Sequence[int]) -> list[int]:
        producers = dict(zip(map(id, function.inputs), input_indices, strict=True))
        # Keras has no public accessor for the edges of a functional model.
        for _, calls in sorted(function._nodes_by_depth.items(), reverse=True):
            for call in (call for call in calls if not call.is_input):
                sources = [producers[id(tensor)] for tensor in call.input_tensors]
                path = prefix + call.operation.name
                path_counts[path] += 1
                path += f"_call{path_counts[path]}" * (path_counts[path] > 1)
                if isinstance(call.operation, keras.Function):
                    results = add_model(call.operation, f"{path}/", sources)
                else:
                    results = [len(nodes)] * len(call.outputs)
                    nodes.append(GraphNode(path, call.operation, sources))
                producers.update(zip(map(id, call.outputs), results, strict=True))
        return [producers[id(tensor)] for tensor in function.outputs]

    add_model(model, "", range(len(nodes)))
    return nodes


def describe_architecture(model: keras.Model) -> Architecture:
    """Returns a JSON description that is equal in every process that builds the same model."""
    descriptions = []
    for _, operation, input_indices in list_graph_nodes(model):
        try:
            config = operation.get_config()
        except NotImplementedError:  # A user's layer needs no config to be trained.
            config = {}
        settings = {
            name: value
            for name, value in config.items()
            if isinstance(value, str | int | float) and name not in _IGNORED_SETTINGS
        }
        # `CustomBackbone` and `keras.Sequential` each wrap a functional model.
        network = getattr(operation, "network", operation)
        network = getattr(network, "_functional", network)
        if isinstance(network, keras.Function):
            descriptions += describe_architecture(network)
        descriptions.append(settings | {"type": type(operation).__name__, "inputs": input_indices})
    return descriptions


def is_same_architecture(stored: Architecture, current: Architecture) -> bool:
    """Ignores a setting that only one side has, such as one that a newer Keras adds."""
    return len(stored) == len(current) and all(
        first[name] == second[name]
        for first, second in zip(stored, current, strict=True)
        for name in first.keys() & second.keys()
    )
