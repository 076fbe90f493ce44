"""Passes on `fiter`, the schedulers among them."""
