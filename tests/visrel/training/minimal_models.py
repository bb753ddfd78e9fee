"""Flags for the four models and the detector that minimize the time to trace a training step."""

from tests.models import TINY_FLAGS

_DETECTOR_FLAGS = {"recipe": "shapes", "opt": "sgd", "lr_schedule": "constant", "epochs": 2}
_OVERRIDES = {
    "referring_relationships": {"model": "ssas", "iterations": 1, "nb_conv_att_map": 2},
    "dsr": {"loc_type": 1},
    "kern": {"ggnn_obj_time_step_num": 1, "ggnn_rel_time_step_num": 1},
    "reasoning": {"rounds": 1},
    "visrel.detector": {"image_size": 48, "pooling_dim": 8, "proposals": 8, "mirror": True},
}
MINIMAL_FLAGS = {
    package: TINY_FLAGS.get(package, _DETECTOR_FLAGS) | {"log_images": False} | overrides
    for package, overrides in _OVERRIDES.items()
}
