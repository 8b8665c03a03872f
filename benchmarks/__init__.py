"""Timings of each feature beside its best peer: `python -m benchmarks`."""
