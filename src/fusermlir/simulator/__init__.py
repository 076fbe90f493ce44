"""Runs programs with NumPy: `evaluate` at the tensor level."""

from fusermlir.simulator.evaluator import evaluate as evaluate
