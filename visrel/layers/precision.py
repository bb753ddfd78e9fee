"""Maps `--precision` to a dtype and to TensorFlow's process-wide TensorFloat-32 setting."""

import tensorflow as tf

_requested_precisions: set[str] = set()

# By default, recent GPUs round the inputs of float32 products to a 10-bit mantissa. Disabling that
# at import also covers the layers of a model that Keras loads from a file.
tf.config.experimental.enable_tensor_float_32_execution(False)


def get_compute_dtype(precision: str) -> str:
    """Returns the dtype of the tensors of a layer that computes in `precision`."""
    return "float32" if precision == "tf32" else precision


def should_quantize(requested_precision: str | None, trained_precision: str = "float32") -> bool:
    """Returns whether OWL-ViT's image encoder computes in int8, which runs only on the CPU."""
    if requested_precision:
        return requested_precision == "int8"
    return trained_precision == "float32" and not tf.config.get_visible_devices("GPU")


def configure_tensor_float_32(precision: str) -> None:
    """Enables TensorFloat-32 only while `precision` has been `tf32` in every call.

    The setting affects the whole process, so it must not degrade a model that was loaded earlier.
    """
    _requested_precisions.add(precision)
    tf.config.experimental.enable_tensor_float_32_execution(_requested_precisions == {"tf32"})
