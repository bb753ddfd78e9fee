"""Calls an exported ONNX model as its documentation describes."""

import json

import numpy as np
import onnxruntime
from PIL import Image


def create_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return onnxruntime.InferenceSession(model, options)


def run_session(session, inputs):
    names = [output.name.removeprefix("output_") for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def call_onnx_model(model, **inputs):
    """`model` is a path or a serialized model."""
    return run_session(create_session(model), inputs)


def call_with_names(path, calls):
    """Like `call_saved_model`: converts the names in each call to ids, and the outputs back."""
    session = create_session(path)
    metadata = session.get_modelmeta().custom_metadata_map
    objects, predicates = (json.loads(metadata[key]) for key in ("objects", "predicates"))
    class_ids = {name: index for index, name in enumerate([*objects, "?"])} | {"": -1}

    def convert_input(key, value):
        if key == "image":
            return np.asarray(Image.open(value).convert("RGB"))
        if key == "boxes":
            return np.float32(value).reshape(-1, 4)
        return np.int32(list(map(predicates.index if key == "predicate" else class_ids.get, value)))

    results = []
    for call in calls:
        inputs = {key.replace("names", "labels"): convert_input(key, call[key]) for key in call}
        outputs = run_session(session, inputs)
        if "labels" in outputs:
            outputs["names"] = np.array(objects)[outputs["labels"]]
        if "predicates" in outputs:
            outputs["predicates"] = np.array(predicates)[outputs["predicates"]]
        results.append(outputs)
    return results
