"""Calls a SavedModel in a process that cannot import this project."""

import json
import subprocess
import sys

import numpy as np

_PROGRAM = """
import json, sys
import tensorflow as tf
for name in ("data", "visrel", "referring_relationships", "dsr", "kern", "reasoning", "PIL"):
    sys.modules[name] = None
model = tf.saved_model.load(sys.argv[1])
signature = model.signatures["serving_default"]
specs = signature.structured_input_signature[1]
results, batch = [], []
for call in json.load(sys.stdin):
    inputs = {key: tf.constant(value, specs[key].dtype) for key, value in call.items()}
    if "image" in inputs:
        inputs["image"] = tf.io.read_file(inputs["image"])
    if "boxes" in inputs:
        inputs["boxes"] = tf.reshape(inputs["boxes"], (-1, 4))
    try:
        outputs = signature(**inputs)
        results.append({key: value.numpy().tolist() for key, value in outputs.items()})
        batch.append((inputs, outputs))
    except tf.errors.InvalidArgumentError as error:
        results.append({"error": error.message})

def stack_with_padding(rows):
    shape = tf.reduce_max([tf.shape(row) for row in rows], axis=0)
    fill = {tf.string: "", tf.int32: -1, tf.float32: 0.0}[rows[0].dtype]
    paddings = (tf.stack([0 * shape, shape - tf.shape(row)], axis=1) for row in rows)
    return tf.stack([tf.pad(row, pad, constant_values=fill) for row, pad in zip(rows, paddings)])

if sys.argv[2] == "True":
    [batched] = [entry for name, entry in model.signatures.items() if name.endswith("_batch")]
    for spec in tf.nest.flatten([batched.structured_input_signature, batched.structured_outputs]):
        assert spec.shape[0] is None, spec
    inputs, expected = tf.nest.map_structure(lambda *rows: stack_with_padding(rows), *batch)
    actual = batched(**inputs)
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert actual[key].numpy().tolist() == values.numpy().tolist(), key
print(json.dumps(results, default=bytes.decode))
"""


def call_saved_model(export_directory, calls, check_batch=False):
    """Returns the outputs of each call, which maps input names to values. `image` is a path.

    `check_batch` asserts that one batch of all valid calls returns the same outputs.
    """
    process = subprocess.run(
        [sys.executable, "-I", "-c", _PROGRAM, export_directory, str(check_batch)],
        input=json.dumps(calls, default=str),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return [
        {key: np.array(value) for key, value in result.items()}
        for result in json.loads(process.stdout)
    ]
