"""Passes on `fgpu`."""
