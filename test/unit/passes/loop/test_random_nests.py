"""Random loop nests compute the same before and after each loop pass."""

import random
import re

import numpy as np
import pytest
from support.lock_step import RaceError, run_in_lock_step
from support.loop_nests import random_nest

from fusermlir.dialects.host import programs
from fusermlir.dialects.loop import BarrierOp, ForOp, KernelOp
from fusermlir.dialects.text import parse_module
from fusermlir.passes.loop.hoist_loads import HoistLoads
from fusermlir.passes.loop.insert_syncs import InsertSyncs
from fusermlir.passes.loop.lower_to_gpu import LowerToGpu
from fusermlir.passes.loop.mask_thread_extents import MaskThreadExtents
from fusermlir.passes.loop.registerize import Registerize
from fusermlir.passes.loop.remove_redundant_syncs import RemoveRedundantSyncs
from fusermlir.passes.loop.reuse_buffers import ReuseBuffers
from fusermlir.pipeline import default_passes
from fusermlir.runtime import load

IN_ANY_ORDER = [
    *(MaskThreadExtents(), Registerize(), HoistLoads()),
    *(ReuseBuffers(), InsertSyncs(), RemoveRedundantSyncs()),
]


class Nest:
    def __init__(self, seed):
        text, self.inputs = random_nest(seed)
        self.module = parse_module(text)
        (self.program,) = programs(self.module)
        self.expected = run_in_lock_step(self.program, self.inputs)
        self.synchronized = False

    def check(self, results, stage):
        for result, expected in zip(results, self.expected, strict=True):
            np.testing.assert_array_equal(result.ravel(), expected, f"after {stage}")

    def apply(self, passes):
        for loop_pass in passes:
            loop_pass.run(self.program)
            self.synchronized |= isinstance(loop_pass, InsertSyncs)
            results = run_in_lock_step(self.program, self.inputs, check_races=self.synchronized)
            self.check(results, loop_pass.name)
        self.module.verify()

    def barriers(self):
        return sum(isinstance(op, BarrierOp) for op in self.program.walk())


# 229 races only in block 0; 249 and 340 talk inside the `else` of several conditions.
@pytest.mark.parametrize("seed", [*range(20), 229, 249, 340])
def test_passes_keep_the_result_in_any_order(seed):
    Nest(seed).apply(random.Random(seed).sample(IN_ANY_ORDER, len(IN_ANY_ORDER)))


@pytest.mark.parametrize("seed", range(20, 28))
def test_each_pass_of_the_pipeline_keeps_the_result(seed):
    Nest(seed).apply(step for step in default_passes("loop") if not isinstance(step, LowerToGpu))


@pytest.mark.parametrize("seed", range(30, 38))
def test_the_lowered_kernel_computes_the_same(seed, device):
    """The nest's sizes are bound by no input, so they become numbers."""
    nest, (text, inputs) = Nest(seed), random_nest(seed)
    text = re.sub(r" sizes .* \{", " {", text, count=1)
    for name, size in nest.program.example().items():
        text = re.sub(rf"\b{name}\b", str(size), text)
    nest.check(load(text).execute(inputs, device=device), "the whole pipeline")


@pytest.mark.parametrize("seed", [452, 550])
def test_a_lifted_store_adds_no_race(seed):
    Nest(seed).apply([Registerize(), InsertSyncs(), HoistLoads(), ReuseBuffers(), Registerize()])


@pytest.mark.parametrize("seed", range(100, 108))
def test_needless_barriers_go_and_no_race_comes(seed):
    nest = Nest(seed)
    nest.apply([InsertSyncs()])
    needed = nest.barriers()
    (kernel,) = (op for op in nest.program.block.ops if isinstance(op, KernelOp))
    for op in list(kernel.walk()):
        if isinstance(op, ForOp) and op.binding.data.is_hardware:
            op.parent.insert_ops_before([BarrierOp.make(), BarrierOp.make()], op)
    extra = nest.barriers() - needed
    nest.apply([RemoveRedundantSyncs()])
    assert nest.barriers() <= needed + extra // 2


def test_most_nests_race_without_barriers():
    racing = 0
    for seed in range(10):
        nest = Nest(seed)
        try:
            run_in_lock_step(nest.program, nest.inputs, check_races=True)
        except RaceError:
            racing += 1
    assert racing > 5
