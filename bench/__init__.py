"""Benchmarks: `python -m bench`, `bench.sweep`, `bench.host` and `bench.models`."""
