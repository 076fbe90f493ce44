"""No pass changes what a program computes, at any sizes that the program then accepts."""

import random

import numpy as np
import pytest
from support.tensor_programs import RandomProgram, accepts, arguments_for, inputs_of, transformed

from fusermlir.dialects import tensor
from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE, ZERO
from fusermlir.passes.tensor.concretize_broadcasts import ConcretizeBroadcasts
from fusermlir.passes.tensor.relax_precision import RelaxPrecision
from fusermlir.passes.tensor.remove_empty import RemoveEmpty
from fusermlir.passes.tensor.simplify_tensors import SimplifyTensors
from fusermlir.simulator import evaluate

PASSES = (ConcretizeBroadcasts(), RemoveEmpty(), SimplifyTensors(), RelaxPrecision())
SEEDS = range(120)


def other_sizes(specialised, generic, seed):
    """A random walk among the sizes that `specialised` accepts."""
    rng = random.Random(seed)
    sizes, found = generic.example(), []
    spellings = [
        pair
        for old, new in zip(inputs_of(generic), inputs_of(specialised), strict=True)
        for pair in zip(
            [*shape_of(old.result), *([old.equals.data] if old.equals else [])],
            [*shape_of(new.result), *([new.equals.data] if new.equals else [])],
            strict=True,
        )
    ]
    free = list(specialised.example())
    for _ in range(30 if free else 0):
        name = rng.choice(free)
        tried = sizes | {name: sizes[name] + rng.choice([-2, -1, 1, 2, 4])}
        tried |= {old.name: new.evaluate(tried) for old, new in spellings if old.name}
        is_call = all(
            n.evaluate(tried) >= 0 for op in inputs_of(generic) for n in shape_of(op.result)
        )
        if is_call and max(tried.values()) < 12 and accepts(specialised, generic, tried):
            found.append(sizes := tried)
    return found[::4]


def assert_same_results(before, after, sizes):
    arguments = arguments_for(before, sizes, np.random.default_rng(0))
    pairs = zip(evaluate(after, arguments, sizes), evaluate(before, arguments, sizes), strict=True)
    for got, want in pairs:
        np.testing.assert_array_equal(got, want, strict=True)


def assert_concrete(program):
    example = program.example()
    bound = {
        expr.name for op in inputs_of(program) for expr in (*shape_of(op.result), *op.expressions())
    }
    assert example.keys() <= bound
    for op in program.block.ops:
        assert all(have is need or have is ONE for have, need in op.stretches())
        for extent in (n for result in op.results for n in shape_of(result)):
            assert extent in (ZERO, ONE) or extent.evaluate(example) >= 2
            assert not any(word in repr(extent) for word in ("broadcast", "min", "max"))


@pytest.mark.parametrize("seed", SEEDS)
def test_passes_keep_the_meaning(seed):
    generic = RandomProgram(seed).program
    stages = [generic]
    for each in PASSES:
        stages.append(transformed(stages[-1], each))
        assert_same_results(generic, stages[-1], generic.example())
        assert_concrete(stages[-1])
    assert accepts(stages[-1], generic, generic.example())
    for sizes in other_sizes(stages[-1], generic, seed):
        assert_same_results(generic, stages[-1], sizes)
    for op in stages[2].block.ops:
        if not isinstance(op, tensor.InputOp | tensor.ConstantOp | tensor.OutputOp):
            assert not any(ZERO in shape_of(value) for value in (*op.operands, *op.results))


def test_the_walk_finds_other_sizes():
    generics = [RandomProgram(seed).program for seed in SEEDS[:10]]
    found = [other_sizes(transformed(p, ConcretizeBroadcasts()), p, 0) for p in generics]
    assert sum(map(bool, found)) >= 5
