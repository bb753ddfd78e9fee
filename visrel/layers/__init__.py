"""Keras layers and TensorFlow operations that several models use."""
