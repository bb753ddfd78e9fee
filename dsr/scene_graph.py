"""`python -m dsr.scene_graph`"""

import dataclasses
from typing import Any

from dsr.config import SceneGraphOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def scene_graph(**flags: Any) -> list[JsonObject]:
    """Predicts the scene graph of each image with pretrained models.

    DETR finds the boxes for a run that has no detector of its own.

    Takes the fields of `SceneGraphOptions`. Returns one record per image.
    """
    options = SceneGraphOptions.of(**flags)
    from dsr.paper import PAPER
    from visrel.inference import prediction
    from visrel.run_folder import find_checkpoint

    _, manifest, _ = find_checkpoint(PAPER.options.resolve_run_path(options.model_checkpoint))
    if not (options.has_boxes or manifest.options.get("open_vocabulary")):
        options = dataclasses.replace(options, detector="detr")
    return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(scene_graph, SceneGraphOptions)
