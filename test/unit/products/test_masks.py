"""Outside the guard that `Masks` finds, a value really is 0 or -inf."""

import math
import random

import numpy as np
import pytest

from fusermlir.analysis.iter_domain.masks import Masks, as_guard
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.text import parse_module
from fusermlir.index import Relation
from fusermlir.scalars.functions import FUNCTIONS

SIDE = 12
POINTS = dict(zip("ij", np.indices((SIDE, SIDE)), strict=True))
TYPES = {"i64": np.int64, "f32": np.float32, "bool": np.bool_}
CONSTANTS = {"i64": (-3, 0, 2, 5), "f32": (0.0, 0.0, -math.inf, -math.inf, 2.0, -0.5)}
CONSTANTS["bool"] = (True, False)
MAPS = {
    "i64": "add(i64,i64) sub(i64,i64) sub(i64,i64) mul(i64,i64) neg(i64) abs(i64)",
    "bool": "ge(i64,i64) gt(i64,i64) le(i64,i64) lt(i64,i64) le(i64,i64) lt(i64,i64) eq(i64,i64)"
    " bitwise_not(bool) bitwise_and(bool,bool) bitwise_or(bool,bool) bitwise_xor(bool,bool)"
    " where(bool,bool,bool) gt(f32,f32) cast(f32)",
    "f32": "where(bool,f32,f32) " * 6 + "add(f32,f32) sub(f32,f32) mul(f32,f32) div(f32,f32)"
    " fma(f32,f32,f32) exp(f32) sigmoid(f32) tanh(f32) relu(f32) neg(f32) cast(bool)",
}


class Drawn:
    """A random kernel, with each stage's value at every point."""

    def __init__(self, seed):
        self._rng, self._lines, self.values = random.Random(seed), [], []
        self._scores = np.random.default_rng(seed).standard_normal((SIDE, SIDE))
        with np.errstate(all="ignore"):
            self._draw("f32", 4)
        text = f"""fuser.program drawn {{
          %x = fuser.input 0 : f32[{SIDE}, {SIDE}] global
          fiter.kernel drawn {{
            %i = fiter.axis {SIDE}
            %j = fiter.axis {SIDE}
            %all = fiter.nest (%i, %j)
            {chr(10).join(self._lines)}
          }}
        }}"""
        self._module = parse_module(text)
        kinds = fiter.Stage | fiter.ConstantOp
        self.ops = [op for op in self._module.walk() if isinstance(op, kinds)]

    def _add(self, text, value, kind):
        self._lines.append(f"%v{len(self.values)} = fiter.{text}")
        self.values.append(np.broadcast_to(value, (SIDE, SIDE)).astype(TYPES[kind]))
        return len(self.values) - 1

    def _draw(self, kind, depth):
        rng = self._rng
        if rng.random() < (0.95 if kind == "bool" else 0.3 * depth) and depth >= 0:
            name, _, takes = rng.choice(MAPS[kind].split()).rstrip(")").partition("(")
            operands = [self._draw(each, depth - 1) for each in takes.split(",")]
            arrays = [self.values[n] for n in operands]
            value = arrays[0] if name == "cast" else FUNCTIONS[name].evaluate(*arrays)
            named = ", ".join(f"%v{n}" for n in operands)
            return self._add(f"map {name}({named}) in %all : {kind}", value, kind)
        if kind == "bool" or rng.random() < (0.3 if kind == "i64" else 0.55):
            number = rng.choice(CONSTANTS[kind])
            return self._add(f"constant {str(number).lower()} : {kind}", number, kind)
        if kind == "i64":
            name = rng.choice("ij")
            return self._add(f"index {name} in %all : i64", POINTS[name], kind)
        return self._add("load %x[i, j] in %all", self._scores, kind)


def holds(guard, points):
    assert all(condition.relation is Relation.GE for condition in guard)
    each = [condition.expr.evaluate(points) >= 0 for condition in guard]
    return np.logical_and.reduce(np.broadcast_arrays(np.ones((SIDE, SIDE), bool), *each))


@pytest.mark.parametrize("first", [0, 100])
def test_values_outside_their_guards(first):
    proved = 0
    for seed in range(first, first + 100):
        drawn = Drawn(seed)
        values = {op.results[0]: x for op, x in zip(drawn.ops, drawn.values, strict=True)}
        masks = Masks([op for op in drawn.ops if isinstance(op, fiter.Stage)])
        points = dict(POINTS)
        for (test, truth), condition in masks.tests.items():
            points[str(condition.expr)] = np.where(values[test] == truth, 0, -1)
        # What meets a masked value is taken to be finite, so that no NaN comes of it.
        counts = ~np.isnan(np.array(drawn.values, np.float32)).any(0)
        for value, found in values.items():
            for truth in (True, False):
                if guard := as_guard(value, truth):
                    assert (holds(guard, points) == (found == truth)).all(), seed
            for number, guard in masks[value].items():
                outside = counts & ~holds(guard, points)
                assert (found[outside] == number).all(), (seed, value.name_hint)
                proved += 0 < outside.sum() < counts.sum()
    assert proved > 25
