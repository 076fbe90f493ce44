"""Reads from a scheduled kernel what its launch will do, for the cost model to price."""

from __future__ import annotations

import math
from collections.abc import Iterable

from xdsl.ir import SSAValue

from fusermlir.analysis.cost import Work
from fusermlir.analysis.iter_domain.arithmetic import Arithmetic
from fusermlir.analysis.iter_domain.geometry import is_collective, kept_axes
from fusermlir.analysis.iter_domain.structure import depths
from fusermlir.analysis.iter_domain.traffic import Traffic
from fusermlir.analysis.iter_domain.vector_widths import VectorWidths
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.host import program_of
from fusermlir.dialects.iter_domain import binding_of
from fusermlir.dialects.target import WARP
from fusermlir.dialects.types import dtype_of
from fusermlir.scalars.dtypes import Kind
from fusermlir.scalars.effort import merge_instructions

_WORD = 4  # bytes of a register
_FIXED_REGISTERS = 18  # addresses, ids and counters
_FIXED_INSTRUCTIONS = 20
_ACCESS, _CHUNK, _BRANCH = 2, 5, 8  # instructions; a window's chunk is tested against its bounds


def work_of(kernel: fiter.KernelOp) -> Work:
    """At the example sizes. Inline positions need not be set: a load's `limit` stands in."""
    return _Counter(kernel).count()


def _position(load: fiter.LoadOp) -> int:
    return max(len(load.loops) - 1, 0) if load.limit is None else load.limit.data


class _Counter:
    def __init__(self, kernel: fiter.KernelOp) -> None:
        program = program_of(kernel)
        self._kernel, self._stages, self._target = kernel, kernel.stages(), program.target.data
        self._widths, example = VectorWidths(kernel, program.facts()), program.example()
        self._geometry = self._widths.geometry
        axes = dict.fromkeys(axis for stage in self._stages for axis in stage.axes)
        self._extents = {a: int(self._geometry.extent(a).evaluate(example)) for a in axes}
        self._launch: dict[Binding, int] = {}
        for axis, extent in self._extents.items():
            if (binding := binding_of(axis)).is_hardware:
                self._launch[binding] = max(self._launch.get(binding, 0), extent)
        self._traffic = Traffic(self._widths, self._launch, example)
        threads = math.prod(self._launch.get(dimension, 1) for dimension in BLOCK)
        self._work = Work(
            math.prod(self._launch.values()) // max(threads, 1),
            max(threads, 1),
            self._launch.get(Binding.CLUSTER_X, 1),
            _FIXED_REGISTERS,
            instructions=_FIXED_INSTRUCTIONS,
        )
        self._steps, self._loaded = self._traffic.steps, 0.0  # the latter in registers
        self._arithmetic = Arithmetic(kernel, self._geometry, self._extents, example, self._work)

    def _points(self, axes: Iterable[SSAValue]) -> int:
        return math.prod(self._extents[a] for a in axes if not binding_of(a).is_hardware)

    def count(self) -> Work:
        work = self._work
        if not work.blocks:
            return work
        windowed: dict[fiter.Stage, int] = {}
        for window in self._widths.windows(_position):
            windowed.update(dict.fromkeys(window.picks, window.width))
            count = self._traffic.add_window(window, work)
            work.instructions += _CHUNK * count * self._steps(next(iter(window.picks)))
            words = max(window.width * dtype_of(window.buffer).itemsize / _WORD, 1)
            work.registers += count * words / 2  # the assembler uses some before it loads others
            self._loaded += count * words / 2
        shares = self._shares()
        for stage in self._stages:
            wide = self._widths.widest(stage).lanes if isinstance(stage, fiter.AccessStage) else 1
            self._arithmetic.add(
                stage, shares[stage] * self._steps(stage), windowed.get(stage, wide)
            )
            if isinstance(stage, fiter.AccessStage):
                if stage not in windowed:
                    self._count_access(stage)
            elif isinstance(stage, fiter.CombiningStage):
                before = work.instructions
                self._count_merges(stage)
                work.logic += (work.instructions - before) * (
                    dtype_of(stage.results[0]).kind < Kind.FLOAT
                )
        work.registers += max(self._kept_words() - self._loaded, 0)
        self._count_waits()
        self._traffic.finish(work, self._target.l2)
        if (occupancy := self._kernel.occupancy) is not None:
            allowed = self._target.registers_per_sm // (occupancy.data * work.threads)
            work.registers = min(work.registers, allowed)
        return work

    def _shares(self) -> dict[object, float]:
        """At how many of its points each stage is needed."""
        shares: dict[object, float] = {}
        for stage in reversed(self._stages):
            if isinstance(stage, fiter.StoreOp) and stage.guard.data:
                shares[stage] = self._traffic.stored_share(stage)
            own = shares.setdefault(stage, 1)
            for source in (value.owner for value in stage.reads):
                alike = isinstance(source, fiter.Stage) and source.axes == stage.axes
                passed = own if alike and not isinstance(stage, fiter.CombiningStage) else 1
                shares[source] = max(shares.get(source, 0), passed)
        return shares

    def _kept_words(self) -> float:
        """Of the values that wait for a reduction, or that a later pass uses at each point.

        They take over the registers of the loads.
        """
        depth, words = depths(self._stages), 0.0
        first: dict[object, int] = {}  # the earliest pass that needs a stage
        for stage in reversed(self._stages):
            uses = (use.operation for result in stage.results for use in result.uses)
            readers = [each for each in uses if isinstance(each, fiter.Stage) and each in first]
            passes = {first[reader] for reader in readers}
            is_sink = isinstance(stage, fiter.ReduceOp) or not passes
            first[stage] = depth[stage] if is_sink else min(passes)
            if is_sink or stage.space.data is not Space.REGISTER:
                continue
            held = self._unrolled(stage)
            if len(passes) > 1 or (first[stage] and held < max(map(self._unrolled, readers))):
                words += held * dtype_of(stage.results[0]).itemsize / _WORD
        return words

    def _unrolled(self, stage: fiter.Stage) -> int:
        return self._points(axis for axis in stage.loops if binding_of(axis).is_unrolled)

    def _count_access(self, stage: fiter.AccessStage) -> None:
        work, itemsize = self._work, dtype_of(stage.operands[0]).itemsize
        count, (width, ragged, _) = self._traffic.add(stage, work), self._widths.widest(stage)
        work.instructions += (
            count * self._steps(stage) * (_ACCESS + ragged * (_BRANCH + _ACCESS * width))
        )
        if isinstance(stage, fiter.LoadOp):
            held = self._points(
                a for a in stage.loops[_position(stage) :] if binding_of(a).is_unrolled
            )
            words = max(itemsize / _WORD, 1 / (self._widths.skewed(stage) or width))
            work.registers += held * words * (1 + (stage.prefetch is not None))
            self._loaded += held * words
        if stage.space.data is Space.SHARED:
            axes = self._geometry.buffer_axes(stage)
            work.shared += itemsize * math.prod(map(self._traffic.extent, axes))

    def _count_merges(self, stage: fiter.CombiningStage) -> None:
        work, dtype = self._work, dtype_of(stage.results[0])
        merge = merge_instructions(stage.combiner.data, dtype)
        words = sum(-(-dtype_of(result).itemsize // _WORD) for result in stage.results)
        points, kept = self._points(stage.loops), self._points(kept_axes(stage))
        # What enters as constants folds: a top-k takes in one key, and does not merge two lists.
        entering = sum(not isinstance(v.owner, fiter.ConstantOp) for v in stage.inputs)
        each = merge * (entering / len(stage.inputs)) ** 0.5
        work.instructions += each * points * (kept < points or isinstance(stage, fiter.ScanOp))
        if isinstance(stage, fiter.SortOp):
            bits = math.log2(math.prod(self._extents[axis] for axis in stage.combined))
            across = bits - math.log2(points)
            work.instructions += (
                points * (merge * bits * (bits + 1) + 2 * words * across * (across + 1)) / 2
            )
            work.passes += points * words * across * (across + 1) / 2
            work.registers += words * points
            return
        carried = any(not binding_of(axis).is_unrolled for axis in stage.combined)
        unrolled = (axis for axis in kept_axes(stage) if binding_of(axis).is_unrolled)
        work.registers += words * self._points(unrolled) * carried * (not is_collective(stage))
        if is_collective(stage):
            joined = math.prod(self._extents[a] for a in stage.combined) // (points // kept)
            levels = math.log2(joined)
            work.gathered += words * kept * self._gathered(stage)
            work.instructions += kept * levels * (merge + words)
            work.passes += kept * levels * words
            work.registers += (
                words
                * self._points(a for a in stage.loops if a not in stage.combined)
                / self._steps(stage)
            )

    def _gathered(self, stage: fiter.CombiningStage) -> int:
        """How many results of other blocks a block reads, for each point of a thread."""
        blocks = math.prod(self._extents[a] for a in stage.combined if binding_of(a) in GRID)
        groups = math.prod(self._extents[a] for a in kept_axes(stage) if binding_of(a) in BLOCK)
        return blocks * groups * (blocks > 1)

    def _count_waits(self) -> None:
        """Along the longest chain of stages: those side by side wait together."""
        chains: dict[object, tuple[float, ...]] = {}
        for stage in self._stages:
            before = [chains[value.owner] for value in stage.reads if value.owner in chains]
            longest = (max(waits) for waits in zip((0,) * 5, *before, strict=True))
            own = (wait * self._steps(stage) for wait in self._own_waits(stage))
            chains[stage] = tuple(map(sum, zip(longest, own, strict=True)))
        work = self._work
        (
            work.round_trips,
            work.shuffles,
            work.barriers,
            work.cluster_barriers,
            work.grid_barriers,
        ) = (max(waits) for waits in zip(*chains.values(), strict=True))

    def _own_waits(self, stage: fiter.Stage) -> tuple[float, ...]:
        if isinstance(stage, fiter.LoadOp):
            return 1 if stage.prefetch is None else 0.5, 0, 0, 0, 0
        if not is_collective(stage):
            return 0, 0, stage.space.data is Space.SHARED, 0, 0
        assert isinstance(stage, fiter.CombiningStage)
        bound = {binding_of(axis): self._extents[axis] for axis in stage.combined}
        threads = math.prod(bound.get(dimension, 1) for dimension in BLOCK)
        spread = threads * (1 if Binding.BLOCK_X in bound else self._launch.get(Binding.BLOCK_X, 1))
        in_grid = any(dimension in bound for dimension in GRID)
        return 0, math.log2(threads), spread > WARP, Binding.CLUSTER_X in bound, in_grid
