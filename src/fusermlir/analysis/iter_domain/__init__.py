"""Analyses of `fiter`."""
