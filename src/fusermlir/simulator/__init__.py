"""Runs programs with NumPy, on a machine with no GPU.

`simulate` runs the `fgpu` kernels that a GPU would, and checks what a GPU leaves undefined.
`evaluate` gives the meaning of an `ftensor` program, and shares no code with its lowering.
"""

from fusermlir.simulator.evaluator import evaluate as evaluate
from fusermlir.simulator.host import simulate as simulate
from fusermlir.simulator.library import Library as Library
from fusermlir.simulator.report import SimulationError as SimulationError
