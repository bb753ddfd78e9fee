"""A minimal configuration of each model, for the tests that all four must pass."""

import importlib

import safetensors.numpy

_COMMON_FLAGS = {"recipe": "shapes", "opt": "sgd", "lr_schedule": "constant", "epochs": 2}
_RESIZE_FLAGS = {"short_side": 48, "long_side": 64}

# On the edge-case data set of test_every_model, each batch size leaves a last batch of one image,
# so the second of two replicas receives only padding.
TINY_FLAGS = {
    "referring_relationships": _COMMON_FLAGS
    | {"model": "refined", "refiner_dim": 4, "input_dim": 48, "batch_size": 17, "lr": 0.01}
    | {"discovery": True, "mirror": True},
    "dsr": _COMMON_FLAGS | _RESIZE_FLAGS | {"hidden_dim": 8, "loc_type": 2, "batch_size": 17},
    "kern": _COMMON_FLAGS
    | {"mode": "sgcls", "detector": None, "image_size": 48, "pooling_dim": 8, "batch_size": 17}
    | {f"ggnn_{graph}_time_step_num": 2 for graph in ("obj", "rel")}
    | {"pairs": 8, "mirror": True, "lr": 1e-3},
    "reasoning": _COMMON_FLAGS
    | _RESIZE_FLAGS
    | {"memory_dim": 4, "fc_dim": 8, "graph_layers": 1, "batch_size": 19, "mirror": True}
    | {"votes": 0.5},
}


def get_command(package, name):
    return getattr(importlib.import_module(f"{package}.{name}"), name)


def load_latest_weights(run_directory):
    return safetensors.numpy.load_file(run_directory / "latest.safetensors")
