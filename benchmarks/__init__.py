"""Benchmarks against peers and hardware limits: `python -m benchmarks --help`."""
