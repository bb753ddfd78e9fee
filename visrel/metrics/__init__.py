"""Metrics and the score report. This package does not import TensorFlow."""
