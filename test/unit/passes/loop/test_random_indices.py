"""The passes on indices, guards and dead code keep what random nests compute, at any size."""

import random

import numpy as np
from support.index_nests import random_index_nest
from support.lock_step import run_in_lock_step

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import parse_module
from fusermlir.index import const
from fusermlir.passes.loop.flatten_indices import FlattenIndices
from fusermlir.passes.loop.hoist_indices import HoistIndices
from fusermlir.passes.loop.mask_thread_extents import MaskThreadExtents
from fusermlir.passes.loop.remove_dead_code import RemoveDeadCode
from fusermlir.passes.loop.simplify_predicates import SimplifyPredicates
from fusermlir.passes.loop.unswitch import Unswitch
from fusermlir.runtime import load

IN_ANY_ORDER = [
    FlattenIndices(),
    SimplifyPredicates(),
    RemoveDeadCode(),
    Unswitch(),
    HoistIndices(),
]
EXAMPLE, OTHERS = (3, 150), [(0, 1), (2, 37)]


def parsed(text):
    module = parse_module(text)
    return module, next(programs(module))


def calls(seed):
    """The sizes, inputs and results of some calls."""
    for m, n in (EXAMPLE, *OTHERS):
        text, inputs = random_index_nest(seed, m, n)
        yield {"m": m, "n": n}, inputs, run_in_lock_step(parsed(text)[1], inputs)


def assert_same(results, expected, context):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.ravel(), wanted, context)


def check_each_pass(seed):
    """Gives the passes that changed the nest."""
    module, program = parsed(random_index_nest(seed, *EXAMPLE)[0])
    MaskThreadExtents().run(program)
    expected, example, fired = list(calls(seed)), program.sizes.data, set()
    for step in random.Random(seed).sample(IN_ANY_ORDER, len(IN_ANY_ORDER)):
        before = str(module)
        step.run(program)
        module.verify()
        if str(module) != before:
            fired.add(step.name)
            for sizes, inputs, results in expected:
                program.set(sizes=tuple((name, const(size)) for name, size in sizes.items()))
                context = f"seed {seed} at {sizes}, after {step.name}"
                assert_same(run_in_lock_step(program, inputs), results, context)
            program.set(sizes=example)
    return fired


def check_whole_pipeline(seed, device):
    program = load(random_index_nest(seed, *EXAMPLE)[0])
    for sizes, inputs, results in calls(seed):
        assert_same(program.execute(inputs, device=device), results, f"seed {seed} at {sizes}")


def test_each_pass_keeps_the_result():
    fired = set().union(*map(check_each_pass, range(24)))
    assert fired == {step.name for step in IN_ANY_ORDER}


def test_lowering_to_the_gpu_keeps_the_result(device):
    for seed in range(100, 116):
        check_whole_pipeline(seed, device)
