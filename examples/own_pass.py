"""A pass of your own in the pipeline: it marks wide stores to global memory as streaming.

    python examples/own_pass.py

It runs on the GPU if there is one, and otherwise on the simulator.
"""

from dataclasses import dataclass

import numpy as np
from xdsl.passes import ModulePass

from fusermlir import FusionDefinition
from fusermlir.dialects import loop
from fusermlir.dialects.hardware import CacheHint, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.types import buffer_of
from fusermlir.passes.base import ProgramPass
from fusermlir.pipeline import default_passes


@dataclass(frozen=True)
class StreamStores(ProgramPass):
    """Tell the caches that what a wide store writes will not be read again soon."""

    name = "stream-stores"
    level = "loop"
    least_width: int = 2

    def run(self, program: ProgramOp) -> None:
        for op in program.walk():
            if isinstance(op, loop.CopyOp) and op.width.data >= self.least_width:
                _, written = op.accesses()
                if buffer_of(written.buffer).space is Space.GLOBAL:
                    op.set(hint=CacheHint.STREAM)


def pipeline() -> list[ModulePass]:
    passes = default_passes()
    passes.insert([step.name for step in passes].index("lower-to-loop") + 1, StreamStores())
    return passes


def scaled_sum() -> FusionDefinition:
    with FusionDefinition(name="scaled_sum") as fd:
        x, y = (fd.define_tensor(shape=[-1], name=name) for name in "xy")
        fd.add_output(x * 2.0 + y)
    return fd


if __name__ == "__main__":
    inputs = list(np.random.default_rng(0).standard_normal((2, 1 << 16), np.float32))
    program = scaled_sum().compile(inputs, passes=pipeline())
    print(program.cuda)
    (result,) = program.execute(inputs)
    np.testing.assert_array_equal(result, inputs[0] * 2 + inputs[1])
    print("matches NumPy")
