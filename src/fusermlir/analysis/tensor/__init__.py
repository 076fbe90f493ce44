"""Analyses of `ftensor`."""
