"""Recall of subject-predicate-object triplets. This package does not import TensorFlow."""
