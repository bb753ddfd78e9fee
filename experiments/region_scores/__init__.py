"""Trains the reasoning modules on per-box class scores, so that annotations suffice.

The scores are simulated from the labels. Evaluation can take them from a real classifier instead.
"""
