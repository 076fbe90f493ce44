"""Passes on `floop`."""
