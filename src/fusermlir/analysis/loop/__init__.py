"""Analyses of `floop`."""
