"""Collects the regions that the backend takes from real models, for `bench.harvested` to time."""
