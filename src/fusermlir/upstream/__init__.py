"""Converts upstream MLIR, a `func.func` of `linalg` on tensors, to a program of `ftensor`.

A region is not kept as a loop body: each of its scalars becomes a tensor over the loops around it.
What is known of an integer from the sizes alone travels beside it, and becomes extents and offsets.
"""
