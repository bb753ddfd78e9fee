"""Accuracy tables, benchmarks, and the reference implementations that they compare against."""
