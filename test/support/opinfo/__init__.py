"""Runs torch's own database of ops through the backend, beside eager. See `tools/check-ops`."""
