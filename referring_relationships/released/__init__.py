"""Readers for the dataset directories and `.h5` checkpoints of the released code."""
