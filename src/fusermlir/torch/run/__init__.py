"""Compiles a graph's regions, and runs its steps."""
