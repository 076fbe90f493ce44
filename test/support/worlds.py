"""Random facts and expressions, with points that satisfy the facts to check claims on."""

import itertools
import random

import numpy as np

from fusermlir.index import (
    Facts,
    at_least,
    below,
    broadcast_extent,
    call,
    ceil_div,
    const,
    delinearize,
    dense_strides,
    differ,
    dot,
    equal,
    maximum,
    minimum,
    var,
)

SIZES = ("m", "n", "s")
COUNTERS = ("i", "j", "k")
NUMBERS = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 32)
MOST_POINTS = 4000


class World:
    """`points` has an array for each variable: all that the facts allow, or a sample of them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._sampler = np.random.default_rng(seed)
        self.facts, self.story = Facts(), [f"seed {seed}"]
        self.steps = []  # the calls that made `facts`
        values = (-5, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 33, 48)
        grid = np.array(list(itertools.product(values, repeat=len(SIZES))))
        self.points = dict(zip(SIZES, grid.T, strict=True))
        self._ranged = []
        for size in map(var, SIZES):
            for chance, fact in (
                (0.85, at_least(size, self.pick(0, 1, 1, 2, 2, 5))),
                (0.25, at_least(self.pick(4, 8, 16, 40), size)),
                (0.3, equal(size % self.pick(2, 3, 4, 8), 0)),
            ):
                if self.random.random() < chance:
                    self.assume(fact)
        if self.random.random() < 0.3:
            self.assume(self.pick(at_least, below, equal, differ)(self.extent(), self.extent()))
        for name in COUNTERS:
            self._count(name)
        while self.random.random() < 0.3:
            self.assume(self.condition(1))

    def __repr__(self):
        return "; ".join(self.story)

    def pick(self, *choices):
        return self.random.choice(choices)

    def values(self, claim):
        """An expression or a condition at every point."""
        return np.broadcast_to(claim.evaluate(self.points), self.points["m"].shape)

    def holds(self, guard):
        everywhere = np.ones(self.points["m"].shape, bool)
        return np.all([everywhere, *map(self.values, guard)], axis=0)

    def assume(self, condition):
        if (kept := self.values(condition)).any():
            self.points = {name: column[kept] for name, column in self.points.items()}
            self.facts = self.facts.assume(condition)
            self.steps.append(("assume", condition))
            self.story.append(str(condition))

    def _count(self, name):
        extent = self.extent()
        if self._ranged and self.random.random() < 0.1:
            extent = self.pick(minimum(extent, var("n") - var("i") * 4), var("i") + 1)
        if self.values(extent).max() < 1:
            extent = const(4)
        counts = np.maximum(self.values(extent), 0)
        if counts.sum() <= MOST_POINTS:
            rows = np.repeat(np.arange(counts.size), counts)
            own = np.arange(rows.size) - (counts.cumsum() - counts)[rows]
        else:
            # Errors hide at the ends of a range.
            rows = self._sampler.choice(np.flatnonzero(counts), MOST_POINTS)
            share = self._sampler.uniform(-0.4, 1.4, MOST_POINTS)
            own = np.clip((share * counts[rows]).astype(np.int64), 0, counts[rows] - 1)
        self.points = {other: column[rows] for other, column in self.points.items()} | {name: own}
        self.facts = self.facts.with_range(name, extent)
        self.steps.append(("with_range", name, extent))
        self._ranged.append((var(name), extent))
        self.story.append(f"0 <= {name} < {extent}")

    def extent(self):
        size, other, number = var(self.pick(*SIZES)), var(self.pick(*SIZES)), self.pick(*NUMBERS)
        return self.pick(
            *(const(number), const(number), const(number), size, size, size),
            *(size * number, size * other, size + self.pick(-1, 1, 2), size + other),
            *(size // number, ceil_div(size, number), ceil_div(size, other), minimum(size, number)),
        )

    def _divisor(self):
        known = [extent for _, extent in self._ranged]
        rare = const(self.pick(-4, -1, 0)) if self.random.random() < 0.1 else self.extent()
        return self.pick(const(self.pick(*NUMBERS)), self.extent(), rare, *known)

    def _offset(self):
        axes = self.random.sample(self._ranged, self.pick(1, 2, 2, 3))
        return dot([i for i, _ in axes], dense_strides([n for _, n in axes]))

    def expr(self, depth=3):
        if depth == 0:
            leaf = var(self.pick(*COUNTERS, *SIZES))
            return self.pick(leaf, leaf, self._offset(), self._offset(), self.extent())
        x, d = self.expr(depth - 1), self._divisor()
        match self.random.randrange(14):
            case 0 | 1:
                return x // d
            case 2 | 3:
                return x % d
            case 4:
                return x + self.pick(-9, -4, -1, 1, 3, 8)
            case 5:
                return x * self.pick(-4, -1, 2, 3, 4, 8, self.extent())
            case 6 | 7:
                scale = self.pick(1, 1, -1, 4, d)
                return x * scale + self.expr(self.random.randrange(depth)) * self.pick(1, 1, -1)
            case 8:
                return self.pick(minimum, maximum)(x, self.pick(d, d - 1, 0, self.expr(0)))
            case 9 | 10:
                shape = [self._divisor() for _ in range(self.pick(2, 2, 3))]
                order = self.pick(None, None, self.random.sample(range(len(shape)), len(shape)))
                return dot(delinearize(x, shape), dense_strides(shape, order))
            case 11:
                return self.pick(x - x % d, x - x // d * d, x // d * d - x, ceil_div(x, d) * d - x)
            case 12:
                return self.pick(
                    call("xor", x, self.expr(0)),
                    call("pow2", x % 5),
                    broadcast_extent(d, 1) + x,
                    call("sealed", d - 2) * x,
                    call(self.pick("udiv", "umod"), maximum(x, 0), d),
                    x * var(self.pick(*COUNTERS)),
                )
        return x

    def small_expr(self, depth=3):
        """One whose values cannot overflow NumPy's integers."""
        while True:
            expr = self.expr(self.random.randint(1, depth))
            if len(str(expr)) < 300 and np.abs(self.values(expr)).max() < 2**40:
                return expr

    def condition(self, depth=2):
        left = self.small_expr(depth)
        values = self.values(left)
        edge = int(self.pick(values.min(), values.max())) + self.pick(-1, 0, 0, 1)
        right = self.pick(edge, edge, 0, self._divisor(), self.extent(), self.small_expr(1))
        return self.pick(at_least, at_least, below, below, equal, differ)(left, right)
