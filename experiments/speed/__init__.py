"""The benchmarks. Each measures the seconds of one operation and of its baseline."""
