"""Conversion to ONNX. Its modules require the `onnx` extra."""
