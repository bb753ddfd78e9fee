"""Reference implementations: the released computations, written plainly in Keras."""
