"""Makes a plan's axes in a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import BLOCK, GRID, Binding
from fusermlir.dialects.iter_domain import name_of, roots_of
from fusermlir.dialects.target import WARP, Target
from fusermlir.errors import ScheduleRefused
from fusermlir.index import ONE, ZERO, Expr, at_least, const, dense_strides, dot
from fusermlir.passes.iter_domain.apply_hand_schedule.marks import Sighting
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Axis, Merged, Root, Step
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

_MOST = {Binding.BLOCK_Z: 64, **dict.fromkeys(GRID, 2**31 - 1)}  # a tall grid is folded later
_LONGEST_UNROLL = 1024
_NAMES = {Binding.LANES: "lane", Binding.UNROLL: "unrolled"}


class Loop(NamedTuple):
    """A step's leaf of this `number`, in the kernel."""

    number: int
    axis: SSAValue
    reduced: bool


def refusal(step: Step, number: int | None, complaint: str) -> ScheduleRefused:
    where = "" if number is None else f", axis {number}"
    return ScheduleRefused(f"cannot schedule {step.name}{where}: {complaint}")


def covers(leaves: Sequence[SSAValue], roots: Iterable[SSAValue]) -> bool:
    """Whether the indices of `roots` follow from `leaves`, none of which overlaps another."""
    users: dict[SSAValue, Operation | None] = dict.fromkeys(leaves)
    waiting = list(leaves)
    while waiting:
        axis = waiting.pop()
        assert isinstance(axis, OpResult)
        for source in axis.op.operands:
            if source not in users:
                waiting.append(source)
            if users.setdefault(source, axis.op) is not axis.op:
                return False

    def is_known(axis: SSAValue) -> bool:
        return axis in users and ((op := users[axis]) is None or all(map(is_known, op.results)))

    return len(set(leaves)) == len(leaves) and all(map(is_known, roots))


class Axes:
    """An axis of extent 1 has no root in the kernel, and is None here."""

    def __init__(self, schedule: Schedule, sightings: Iterable[Sighting], target: Target) -> None:
        """Where `sightings` disagree about a root, the first has it."""
        self._schedule, self._sizes, self._target = schedule, schedule.sizes, target
        self._kernel_roots = dict(schedule.axes)
        self._roots: dict[int, SSAValue] = {}
        for sighting in dict.fromkeys(sightings):
            self._roots = self._roots_of(sighting) | self._roots
        self._pads_warps = False

    def _roots_of(self, sighting: Sighting) -> dict[int, SSAValue]:
        """Where a reshape lies between, the kernel's roots are merged and split to give these."""
        runs: list[tuple[set[str], list[int]]] = []
        for number, index in enumerate(sighting.at):
            names, numbers = set(index.variables & self._kernel_roots.keys()), [number]
            for run in [run for run in runs if run[0] & names]:
                runs.remove(run)
                names, numbers = names | run[0], sorted(numbers + run[1])
            runs += [(names, numbers)] if names else []
        offset = dot(sighting.at, dense_strides(sighting.shape))
        found = {}
        for names, (outermost, *inner) in runs:
            ordered = sorted(names, key=lambda name: (-self._stride(offset, name), name))
            rest = self._schedule.merge(map(self._kernel_roots.get, ordered))
            assert rest is not None
            for number in reversed(inner):
                rest, found[number] = self._schedule.split(rest, sighting.shape[number])
            found[outermost] = rest
        return {sighting.roots[number]: axis for number, axis in found.items()}

    def _stride(self, offset: Expr, name: str) -> int:
        origin = dict.fromkeys(offset.variables - self._sizes.symbols, ZERO)
        step = offset.substitute(origin | {name: ONE}) - offset.substitute(origin)
        return abs(self._sizes.peek(step))

    def _make(self, axis: Axis, roots: Mapping[int, SSAValue]) -> SSAValue | None:
        if isinstance(axis, Root):
            return roots.get(axis.number)
        if isinstance(axis, Merged):
            # Two roots of the plan may be one in the kernel, as for a diagonal.
            return self._schedule.merge(dict.fromkeys(self._make(part, roots) for part in axis))
        source = self._make(axis.source, roots)
        if source is None:
            return None
        stem, *others = map(name_of, roots_of(source))
        names = ("outer", "inner") if others else (f"{stem}_outer", f"{stem}_inner")
        halves = self._schedule.split(source, axis.factor, names, outer=not axis.inner_split)
        return halves[axis.is_inner]

    def unbound(self, step: Step, own: Sighting | None = None) -> list[Loop]:
        """The step's leaves. A tensor's `own` place in the kernel overrules all others."""
        roots = self._roots if own is None else self._roots | self._roots_of(own)
        made = ((self._make(leaf.axis, roots), leaf.reduced) for leaf in step.leaves)
        return [
            Loop(n, axis, reduced) for n, (axis, reduced) in enumerate(made) if axis is not None
        ]

    def check_launch(self, steps: Iterable[tuple[Step, list[Loop]]]) -> None:
        """Refuse bindings that the GPU cannot launch. This comes before any `bound`."""
        threads = self._target.threads_per_block
        longest: dict[Binding, tuple[int, Step, int]] = {}
        extents: dict[Binding, dict[Expr, None]] = {}
        for step, loops in steps:
            for number, axis, _ in loops:
                binding, extent = Binding(step.leaves[number].binding), self._schedule.extent(axis)
                count, most = self._sizes.peek(extent), _MOST.get(binding, threads)
                if binding.is_unrolled and (extent.terms or count > _LONGEST_UNROLL):
                    complaint = f"to unroll or vectorize needs a constant up to {_LONGEST_UNROLL}"
                    raise refusal(step, number, f"its extent is {extent}, but {complaint}")
                if binding.is_hardware and not self._sizes.holds(at_least(most, extent)):
                    raise refusal(
                        step, number, f"its extent is {count}, but {binding} ends at {most}"
                    )
                if binding in BLOCK:
                    extents.setdefault(binding, {})[extent] = None
                    if count >= longest.get(binding, (0,))[0]:
                        longest[binding] = count, step, number
        counts = [longest[dimension][0] if dimension in longest else 1 for dimension in BLOCK]
        if math.prod(counts) > threads:
            _, step, number = max(longest.values(), key=lambda found: found[0])
            shape = " x ".join(map(str, counts))
            raise refusal(step, number, f"a block of {shape} has more than {threads} threads")
        padded = _whole_warps(counts[0])
        self._pads_warps = padded * counts[1] * counts[2] <= threads
        counts[0] = padded if self._pads_warps else counts[0]
        for dimension, count in zip(BLOCK, counts, strict=True):
            for extent in extents.get(dimension, ()):
                self._sizes.holds(at_least(count, extent))  # so that larger sizes are checked anew

    def bound(self, step: Step, loops: Iterable[Loop]) -> list[Loop]:
        return [
            loop._replace(axis=self._bind(loop.axis, Binding(step.leaves[loop.number].binding)))
            for loop in loops
        ]

    def _bind(self, axis: SSAValue, binding: Binding) -> SSAValue:
        if binding is Binding.SERIAL:
            return axis
        extent = self._schedule.extent(axis)
        if binding is Binding.BLOCK_X and extent.terms and self._pads_warps:
            # Shuffles need a count of threads that is known, and best a multiple of the warp.
            padded = _whole_warps(self._sizes.peek(extent))
            self._sizes.holds(at_least(padded, extent))
            self._sizes.holds(at_least(extent, max(padded - WARP, 0) + 1))
            axis = self._schedule.resize(axis, ZERO, const(padded), "padded")
        elif binding.is_unrolled and fiter.extent_of(axis).terms:
            axis = self._schedule.resize(axis, ZERO, extent, "padded")  # constant only by the facts
        made = self._schedule.bind(axis, binding, _NAMES.get(binding, binding.replace(".", "_")))
        assert made is not None
        return made


def _whole_warps(threads: int) -> int:
    return -(-threads // WARP) * WARP
