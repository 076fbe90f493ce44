"""Cuts a softmax's keys in parts where there are too few rows to fill the GPU, as in decoding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.dialects.atoms import MatrixAtom
from fusermlir.dialects.tensor import ChainOp, CutOp, RemapOp, coordinate
from fusermlir.dialects.tensor.builder import Builder, joint_shape
from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE, ZERO, const
from fusermlir.passes.tensor.chain_contractions.scores import own_index
from fusermlir.scalars.dtypes import DType

_MOST_UNROLLED = 33  # parts, whose loads a thread's registers hold


def _chain(state: list[SSAValue], atom: MatrixAtom, build: Builder) -> Sequence[SSAValue]:
    *rows, width, _ = joint_shape(state)
    results = [(DType.F32, (*rows, last)) for last in (width, ONE, ONE)]
    axes = (len(rows) + 1,)
    return build.emit(ChainOp, state, results, combiner="softmax", axes=axes, atom=atom.name)


class Results(NamedTuple):
    """A chain's. The `statistics` have one column, and those `beside` the sums may have theirs."""

    sums: SSAValue
    statistics: Sequence[SSAValue]
    beside: Sequence[SSAValue]


def _merged(sums: SSAValue, peaks: SSAValue, totals: SSAValue, build: Builder) -> Results:
    """Pointwise, part by part. A step of decoding waits for each instruction that is fetched."""

    def parts(value: SSAValue) -> list[SSAValue]:
        count, *shape = shape_of(value)
        indices = ((const(part), *own_index(tuple(shape))) for part in range(count.offset))
        return [build.make(RemapOp, [value], shape, index=index) for index in indices]

    peak = reduce(partial(build, "maximum"), own_peaks := parts(peaks))
    is_masked = build("eq", peak, build.constant(-math.inf, peak))
    shift = build("where", is_masked, build.constant(0, peak), peak)
    shares = [build("exp_flush", build("sub", each, shift)) for each in own_peaks]
    whole, total = (
        reduce(partial(build, "add"), map(partial(build, "mul"), parts(value), shares))
        for value in (sums, totals)
    )
    return Results(whole, (peak, total), (peak, total))


def in_parts(state: list[SSAValue], parts: int, atom: MatrixAtom, build: Builder) -> Results:
    """Parts start at equal distances, so the last is longer than the others."""
    if parts == 1:
        made = _chain(state, atom, build)
        return Results(made[0], made[1:], made[1:])
    keys, rank = shape_of(state[0])[-1], len(shape_of(state[0]))
    pitch, part, key = keys // parts, coordinate(0), coordinate(rank)

    def cut(value: SSAValue) -> SSAValue:
        if not (shape := shape_of(value)):
            return value
        own = (ZERO if n is ONE else coordinate(axis + 1) for axis, n in enumerate(shape[:-1]))
        parted = (const(parts), *shape[:-1], keys - (parts - 1) * pitch)
        return build.make(RemapOp, [value], parted, index=(*own, part * pitch + key))

    scores, values, weights = map(cut, state)
    if keys % parts is not ZERO:
        beyond = build.index(key - pitch - (part + 1) // parts * parts, shape_of(scores))
        is_own = build("lt", beyond, build.constant(0, beyond))
        scores = build("where", is_own, scores, build.constant(-math.inf, scores))
    made = _chain([scores, values, weights], atom, build)
    sums, peaks, totals = (build.make(CutOp, [each], shape_of(each)) for each in made)
    if parts <= _MOST_UNROLLED:
        return _merged(sums, peaks, totals, build)
    wide = build.stretch(peaks, shape_of(sums))  # so that one kernel merges all that a row needs
    states = (wide, sums), (peaks, totals), (wide, totals)
    whole, statistics, beside = (build.reduce("softmax", state, [0]) for state in states)
    return Results(whole[1], statistics, beside)
