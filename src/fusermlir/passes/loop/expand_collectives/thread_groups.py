"""How the threads that a collective joins fall into warps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from itertools import dropwhile
from typing import NamedTuple

from fusermlir.analysis.loop.consumers import only_needed_where
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding
from fusermlir.dialects.loop import Collective, KernelOp
from fusermlir.dialects.target import WARP
from fusermlir.index import ONE, ZERO, Expr, Facts, const, equal, var


class Digit(NamedTuple):
    """A thread's index among `extent`."""

    at: Expr
    extent: Expr


def joined(digits: Iterable[Digit]) -> Digit:
    """One index for several, the first fastest."""
    at, count = ZERO, ONE
    for digit in digits:
        at, count = at + digit.at * count, count * digit.extent
    return Digit(at, count)


def hardware_digit(kernel: KernelOp, dimension: Binding) -> Digit:
    extent = kernel.extent(dimension)
    return Digit(ZERO if extent is ONE else var(HARDWARE_IDS[dimension]), extent)


class ThreadGroups(NamedTuple):
    lane: Digit  # among the joined threads that shuffles reach
    stride: int  # between those, in lanes of the warp
    warp: Digit  # among the sets of such threads that are joined, in this block
    group: Digit  # among those that are not joined

    @staticmethod
    def of(kernel: KernelOp, dimensions: Collection[Binding], facts: Facts) -> ThreadGroups:
        lanes: list[Digit] = []
        warps: list[Digit] = []
        groups: list[Digit] = []
        stride, room = 1, WARP
        for dimension in BLOCK:
            at, extent = digit = hardware_digit(kernel, dimension)
            if extent is ONE:
                continue
            inside = math.gcd(facts.divisor(extent), room)
            if dimension in dimensions:
                lanes.append(Digit(facts.simplify(at % inside), const(inside)))
                warps.append(Digit(facts.simplify(at // inside), facts.simplify(extent // inside)))
            else:
                groups.append(digit)
                stride *= 1 if lanes else inside
            # Shuffles reach the next dimension only if this one fits whole, and leaves no gap.
            whole = extent.constant == inside and (dimension in dimensions or not lanes)
            room = room // inside if whole else 1
        return ThreadGroups(joined(lanes), stride, joined(warps), joined(groups))


def only_first_thread_uses(collective: Collective) -> bool:
    """Whether the result reaches memory only from the block's first thread of those joined."""
    kernel = collective.parent_op()
    if not isinstance(kernel, KernelOp):
        return False
    digits = (hardware_digit(kernel, d) for d in collective.dimensions.data if d in BLOCK)
    first = {equal(digit.at, 0) for digit in digits if digit.extent is not ONE}
    later = set(dropwhile(lambda op: op is not collective, kernel.body.walk())) - {collective}
    return len(only_needed_where(first, collective.state, later.__contains__)) == len(first)
