"""Combines, for each element of a result, a window of a source that lies wherever a formula says.

A small window is written out. A large one, or one whose size is not a constant, becomes extra axes
to reduce.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from fusermlir.dialects import tensor as ft
from fusermlir.index import Expr, Index, const, maximum, minimum, product
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.lower.values import Result, Value

LARGEST_WRITTEN_OUT = 49  # each element of such a window is an op of its own


class Run(NamedTuple):
    """A window along `axis`, whose bounds are expressions of the result's coordinate there."""

    axis: int
    extent: Expr  # the source's; what lies outside is no part of a window
    first: Expr
    longest: Expr
    step: int = 1
    end: Expr | None = None  # if some windows are shorter


def total_of(terms: Iterable[Value]) -> Value:
    """From +0.0, as eager adds."""
    first, *rest = terms
    return sum(rest, first + 0)


class Tap:
    """One element of every window; or all, if the offsets are coordinates of extra axes."""

    def __init__(self, domain: Result, runs: Sequence[Run], offsets: Index) -> None:
        self.domain, self.offsets, self._runs = domain, offsets, runs
        pairs = zip(runs, offsets, strict=True)
        self.places = tuple(run.first + offset * run.step for run, offset in pairs)

    def read(self, x: Value) -> Value:
        """Outside a window, this is some element of `x`."""
        indices = {
            run.axis: self.domain.evaluated(maximum(minimum(place, run.extent - 1), 0))
            for run, place in zip(self._runs, self.places, strict=True)
        }
        return x.gather(indices, self.domain.shape)

    @property
    def inside(self) -> Value:
        margins = (
            minimum(place, (run.extent if run.end is None else run.end) - 1 - place)
            for run, place in zip(self._runs, self.places, strict=True)
        )
        return reduce(operator.and_, (self.domain.evaluated(margin) >= 0 for margin in margins))


class Windows:
    def __init__(self, out: Result, runs: Sequence[Run], most: int = LARGEST_WRITTEN_OUT) -> None:
        """Windows of up to `most` elements are written out."""
        extents = tuple(run.longest for run in runs)
        self._axes: list[int] = []
        if 0 < (product(extents).constant or 0) <= most:
            offsets = itertools.product(*(map(const, range(n.offset)) for n in extents))
            self._taps = [Tap(out, runs, each) for each in offsets]
        else:
            self._axes += range(out.rank, out.rank + len(runs))
            domain = out.shaped((*out.shape, *extents))
            self._taps = [Tap(domain, runs, tuple(map(ft.coordinate, self._axes)))]

    def total(self, term: Callable[[Tap], Value]) -> Value:
        terms = [tap.inside.select(term(tap), 0) for tap in self._taps]
        return terms[0].reduce("sum", self._axes)[0] if self._axes else total_of(terms)

    def best(self, x: Value, label: Callable[[Tap], Expr]) -> tuple[Value, Value]:
        """Each maximum with its label, which must rise through a window and not be negative.

        As in torch, the last NaN wins, else the first best.
        """
        found = [
            (
                inside,
                inside.select(tap.read(x).widened(), -math.inf),
                tap.domain.evaluated(label(tap)),
            )
            for tap in self._taps
            for inside in [tap.inside]
        ]
        inside, best, place = found[0]
        if self._axes:
            rank = best.apply("isnan").select(0 - place, inside.select(place, DType.I64.limits[1]))
            best, rank = best.reduce("argmax", self._axes, rank)
            return best, rank.apply("abs")
        place = inside.select(place, -1)
        for inside, value, own in found[1:]:
            wins = (value > best) | value.apply("isnan") | (inside & (place < 0))
            best, place = wins.select(value, best), wins.select(own, place)
        return best, place
