"""Passes on `ftensor`."""
