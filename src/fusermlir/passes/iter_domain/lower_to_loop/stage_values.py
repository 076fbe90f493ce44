"""Where each stage's value lives while a kernel is lowered, and how another stage reads it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from fusermlir.analysis.iter_domain.geometry import Geometry, kept_axes, refuse
from fusermlir.analysis.iter_domain.windows import Pick
from fusermlir.analysis.names import Names
from fusermlir.dialects import host, loop
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import BLOCK, HARDWARE_IDS, Binding, Space
from fusermlir.dialects.iter_domain import Stage, binding_of, name_of
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of, buffer_type, dtype_of
from fusermlir.index import (
    ZERO,
    Expr,
    Guard,
    Index,
    below,
    ceil_div,
    conjoin,
    dot,
    equal,
    maximum,
    product,
    var,
)
from fusermlir.passes.iter_domain.lower_to_loop.loop_stack import LoopStack
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import DType

_MOST_REGISTERS = 1 << 16  # elements; far more than fit, but local memory takes the rest


def _role(stage: Stage, result: int) -> str:
    """A name for a value that the user left unnamed."""
    if isinstance(stage, fiter.CombiningStage):
        return COMBINERS[stage.combiner.data].state[result]
    return f"{stage.function.data}_val" if isinstance(stage, fiter.MapOp) else "held"


class Fragment(NamedTuple):
    """Registers from `start` on: so many `lines`, each `depth` along the summed axes."""

    buffer: SSAValue
    start: Expr
    lines: int
    depth: int


class StageValues:
    def __init__(
        self, kernel: fiter.KernelOp, geometry: Geometry, block: Block, program: host.ProgramOp
    ) -> None:
        self.geometry = geometry
        self._kernel, self._program = kernel, program
        self._scalars: dict[SSAValue, SSAValue] = {}
        self._buffers: dict[SSAValue, SSAValue] = {}
        self._picks: dict[SSAValue, Pick] = {}
        self._launch: dict[Binding, Expr] = {}
        self._ids: dict[Binding, Expr] = {}
        self.stack = LoopStack(self._bind_hardware(Builder(block, kernel.location)))

    def _bind_hardware(self, build: Builder) -> Block:
        """A loop for each dimension, around everything. Axes bound to the same one are aliases."""
        used = list(dict.fromkeys(axis for stage in self._kernel.stages() for axis in stage.axes))
        for dimension in HARDWARE_IDS:
            axes = [axis for axis in used if binding_of(axis) is dimension]
            if axes:
                extent = self.geometry.facts.simplify(
                    reduce(maximum, map(self.geometry.extent, axes))
                )
                self._launch[dimension], self._ids[dimension] = extent, var(name_of(axes[0]))
                build.block = build.add(
                    loop.ForOp, variable=name_of(axes[0]), extent=extent, binding=dimension
                ).block
                for alias in axes[1:]:
                    build.add(loop.LetOp, variable=name_of(alias), value=self._ids[dimension])
        return build.block

    def overhang(self, stage: Stage, axes: Sequence[SSAValue] | None = None) -> Guard:
        """Keeps out the threads that a longer axis on the same dimension brought in."""
        extent = self.geometry.extent
        return tuple(
            below(var(name_of(axis)), extent(axis))
            for axis in (stage.axes if axes is None else axes)
            if self._launch.get(binding_of(axis), extent(axis)) is not extent(axis)
        )

    def one_writer(self, stage: Stage, space: Space) -> Guard:
        """Of the threads that compute the same element and share `space`, picks the first."""
        bound = set(map(binding_of, kept_axes(stage)))
        sharing = HARDWARE_IDS if isinstance(stage, fiter.StoreOp) else BLOCK
        idle = (d for d in sharing if space is not Space.REGISTER and d in self._ids)
        return tuple(equal(self._ids[dimension], 0) for dimension in idle if dimension not in bound)

    def guard(self, stage: Stage, writes: Space = Space.REGISTER) -> Guard:
        """Where a stage may touch memory."""
        own = self.geometry.frame(stage).guard(stage)
        return conjoin(own, self.overhang(stage), self.one_writer(stage, writes))

    def loop_of(self, axis: SSAValue) -> tuple[str, Expr, Binding]:
        return name_of(axis), self.geometry.extent(axis), binding_of(axis)

    def open(self, stage: Stage, loops: Sequence[SSAValue]) -> None:
        for axis in loops[self.stack.depth :]:
            self.stack.open(axis, *self.loop_of(axis), stage.location)

    def define(self, value: SSAValue, scalar: SSAValue) -> None:
        self._scalars[value] = named(scalar, scalar.name_hint or value.name_hint)

    def keep_in(self, value: SSAValue, window: SSAValue, pick: Pick) -> None:
        self._buffers[value], self._picks[value] = window, pick

    def fresh(self, stem: str) -> str:
        """A name for a loop that is no axis."""
        return Names([*self._program.example(), *self.geometry.axes]).fresh(stem)

    def allocate(self, name: str | None, dtype: DType, axes: Sequence[SSAValue]) -> SSAValue:
        """Registers."""
        shape = [self.geometry.extent(axis) for axis in axes]
        return self.stack.build.alloc(name, dtype, shape, Space.REGISTER)

    def _blocks(self, space: Space) -> list[Binding]:
        """In global memory each block has a part of its own, since none can wait for another."""
        return [d for d in self._ids if d not in BLOCK] if space is Space.GLOBAL else []

    def _workspace(self, name: str, dtype: DType, shape: list[Expr]) -> SSAValue:
        # Each block's part starts where a wide access may.
        unit = WIDEST_ACCESS // dtype.itemsize
        if shape:
            step = unit // math.gcd(self.geometry.facts.divisor(product(shape[1:])), unit)
            shape = [ceil_div(shape[0], step) * step, *shape[1:]]
        blocks = [self._launch[dimension] for dimension in self._blocks(Space.GLOBAL)]
        kind = buffer_type(dtype, [*blocks, *shape])
        workspace = host.AllocOp.make((), [kind], location=self.stack.build.location)
        self._program.block.insert_op_before(workspace, self._kernel)
        return named(workspace.result, name)

    def slot(self, stage: Stage, axes: Sequence[SSAValue]) -> Index:
        frame = self.geometry.frame(stage)
        return tuple(frame.derive(axis, frame.values, stage) for axis in axes)

    def check_room(self, stage: Stage, axes: Sequence[SSAValue], space: Space) -> None:
        extents, example = [self.geometry.extent(axis) for axis in axes], self._program.example()
        count = product(extents)
        if space is Space.REGISTER:
            fits = not count.terms and count.offset <= _MOST_REGISTERS
        else:
            size = count.evaluate(example) * max(dtype_of(r).itemsize for r in stage.results)
            fits = space is Space.GLOBAL or size <= self._program.target.data.shared_per_block
        if not fits:
            lengths = [(bool(extent.terms), extent.evaluate(example)) for extent in extents]
            longest = name_of(axes[lengths.index(max(lengths))])
            where = "registers" if space is Space.REGISTER else "shared memory"
            complaint = f"{where} cannot hold {count} elements: inline it past axis {longest}"
            raise refuse(stage, complaint)

    def buffers(self, stage: Stage) -> tuple[list[SSAValue], Index]:
        """Allocate a stage's buffers just inside the loops that it shares. Gives its slot too."""
        axes, space = self.geometry.buffer_axes(stage), stage.space.data
        shape = [self.geometry.extent(axis) for axis in axes]
        self.check_room(stage, axes, space)
        if stage.layout is not None:
            self.geometry.check_layout(stage)
        with self.stack.ahead_of(stage.position.data):
            for result in stage.results:
                name, dtype = result.name_hint or _role(stage, result.index), dtype_of(result)
                self._buffers[result] = (
                    self._workspace(name, dtype, shape)
                    if space is Space.GLOBAL
                    else self.stack.build.alloc(name, dtype, shape, space)
                )
        slot = (*map(self._ids.__getitem__, self._blocks(space)), *self.slot(stage, axes))
        return [self._buffers[result] for result in stage.results], slot

    def write(self, stage: Stage, *scalars: SSAValue) -> None:
        """Keep what a stage computed at the current point."""
        space = stage.space.data
        if space is Space.REGISTER and not self.geometry.buffer_axes(stage):
            for result, scalar in zip(stage.results, scalars, strict=True):
                self.define(result, scalar)
            return
        buffers, slot = self.buffers(stage)
        direct = space is Space.REGISTER and stage.layout is None
        valid = conjoin(self.geometry.frame(stage).validity, self.overhang(stage))
        guard = () if direct else conjoin(valid, self.one_writer(stage, space))
        for scalar, buffer in zip(scalars, buffers, strict=True):
            self.stack.build.store(scalar, buffer, slot, guard)

    def defer(self, stage: Stage, collective: Operation) -> None:
        """`collective` runs once the stage's own loops have closed, when it is first needed."""
        position, levels = stage.position.data, self.stack.levels
        own_loop = levels[position + 1] if position < self.stack.depth else None
        levels[position].collectives.append((collective, own_loop))

    def held(self, value: SSAValue, reader: Stage) -> tuple[SSAValue, Index, Guard] | None:
        """The buffer, slot and guard with which `reader` reads `value`; None for an SSA value."""
        producer = value.owner
        if not isinstance(producer, Stage):
            return None
        self._check_ownership(producer, reader)
        if value not in self._buffers:
            return None
        position, levels = producer.position.data, self.stack.levels
        for op, own_loop in levels[position].collectives:
            if self._buffers[value] in op.operands:
                if own_loop and own_loop.is_open:
                    raise refuse(
                        reader, "it reads a reduction across threads before that is complete"
                    )
                levels[position].flush()
                break
        axes = self.geometry.buffer_axes(producer)
        slot = self.geometry.locate(reader, axes)
        direct = producer.space.data is Space.REGISTER and (
            slot == self.slot(producer, axes) or self._only_renames(producer, reader, slot)
        )
        valid = conjoin(self.geometry.frame(reader).validity, self.overhang(reader))
        if producer.space.data is Space.REGISTER and not direct:
            self._check_uniform(producer, reader, dict(zip(axes, slot, strict=True)))
        if (pick := self._picks.get(value)) is not None:
            own = dict(zip(map(name_of, axes), slot, strict=True))
            guard = conjoin((c.substitute(own) for c in pick.guard), () if direct else valid)
            return self._buffers[value], tuple(i.substitute(own) for i in pick.slot), guard
        blocks = map(self._ids.__getitem__, self._blocks(producer.space.data))
        return self._buffers[value], (*blocks, *slot), () if direct else valid

    def fragment(self, value: SSAValue, kept: set[SSAValue], reader: Stage) -> Fragment:
        """All that a thread has of an operand at this point of the open loops."""
        producer = value.owner
        if not isinstance(producer, Stage) or producer.space.data is not Space.REGISTER:
            raise refuse(reader, "the operands of a streamed product are in registers")
        axes = [axis for axis in producer.loops if axis not in self.stack.axes]
        depth = math.prod(self._summed_part(axis, kept) for axis in axes)
        lines = math.prod(self.geometry.extent(axis).offset for axis in axes) // depth
        held = self.geometry.buffer_axes(producer)
        if value not in self._picks and held[len(held) - len(axes) :] == axes:
            buffer = self._buffers[value]
            first = [ZERO if axis in axes else var(name_of(axis)) for axis in held]
            return Fragment(buffer, dot(first, buffer_of(buffer).strides), lines, depth)
        gathered = self.allocate("fragment", dtype_of(value), axes)
        with self.stack.loops([self.loop_of(axis) for axis in axes]):
            index = tuple(var(name_of(axis)) for axis in axes)
            self.stack.build.store(self.read(value, producer), gathered, index)
        return Fragment(gathered, ZERO, lines, depth)

    def _summed_part(self, axis: SSAValue, kept: set[SSAValue]) -> int:
        """Of an extent. One axis may have been merged from rows and their depth."""
        if kept.isdisjoint(fiter.roots_of(axis)):
            return self.geometry.extent(axis).offset
        if isinstance(op := axis.owner, fiter.ParallelizeOp | fiter.MergeOp):
            return math.prod(self._summed_part(part, kept) for part in op.operands)
        return 1

    def whole(self, value: SSAValue, reader: Stage) -> SSAValue:
        """The registers in which a thread has all of a value."""
        producer = value.owner
        held = isinstance(producer, Stage) and producer.space.data is Space.REGISTER
        if not held or value not in self._buffers or value in self._picks:
            raise refuse(reader, "its first operand is neither a tile nor a buffer of registers")
        return self._buffers[value]

    def _only_renames(self, producer: Stage, reader: Stage, slot: Index) -> bool:
        """Whether the slot is of the reader's own loops, which are as long as the producer's."""
        extents = {var(name_of(axis)): self.geometry.extent(axis) for axis in reader.loops}
        wanted = map(self.geometry.extent, self.geometry.buffer_axes(producer))
        return producer.layout is None and list(map(extents.get, slot)) == list(wanted)

    def _check_uniform(self, producer: Stage, reader: Stage, slot: dict[SSAValue, Expr]) -> None:
        ids = {name_of(axis) for axis in reader.axes if binding_of(axis).is_hardware}
        for axis, index in slot.items():
            if varying := sorted(ids & index.variables):
                complaint = (
                    f"its loop {name_of(axis)} is read at an index that depends on {varying[0]}, "
                    "but registers cannot be indexed so: bind both alike or use shared memory"
                )
                raise refuse(producer, complaint)

    def _check_ownership(self, producer: Stage, reader: Stage) -> None:
        moved = isinstance(reader, fiter.CopyOp) and reader.substitutions.data
        if not moved and set(kept_axes(producer)) <= set(reader.axes):
            return
        in_registers = producer.space.data is Space.REGISTER
        private = [
            a
            for a in kept_axes(producer)
            if binding_of(a).is_hardware and (in_registers or binding_of(a) not in BLOCK)
        ]
        shared_loops = producer.loops[: producer.position.data]
        aliases = {
            name_of(a): self._ids[binding_of(a)] for a in reader.axes if binding_of(a).is_hardware
        }
        wanted = self.geometry.locate(reader, [*private, *shared_loops])
        for axis, index in zip([*private, *shared_loops], wanted, strict=True):
            mine = self._ids.get(binding_of(axis), var(name_of(axis)))
            if not self.geometry.facts.same(index.substitute(aliases), mine):
                remedy = "a thread reads only its own registers: put it in shared memory"
                if binding_of(axis) not in BLOCK:
                    remedy = "blocks cannot exchange values within one kernel"
                if axis in shared_loops:
                    remedy = "it shares that loop with its readers: lower its position"
                raise refuse(
                    producer,
                    f"it is read at another index along axis {name_of(axis)}, but {remedy}",
                )

    def read(self, value: SSAValue, reader: Stage) -> SSAValue:
        held = self.held(value, reader)
        if held is None:
            return self._scalars[value]
        found = self.stack.find(held)
        if found is None:
            found = self.stack.levels[-1].known[held] = self.stack.build.load(*held)
        return found

    def bind_lookups(self, stage: Stage) -> None:
        for lookup in getattr(stage, "lookups", ()):
            if self.stack.find(lookup) is None:
                source = self.stack.levels[-1].known[lookup] = self.read(lookup, stage)
                extent = lookup.owner.extent.data
                self.stack.build.add(loop.BindOp, [source], variable=name_of(lookup), extent=extent)
