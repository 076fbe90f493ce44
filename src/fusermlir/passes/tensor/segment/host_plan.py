"""Builds the host side of a segmented program: buffers, views, library calls and segments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import host, tensor
from fusermlir.dialects.base import named
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.tensor.compute import AlongOp, CombiningOp
from fusermlir.dialects.types import buffer_of, buffer_type, dtype_of, shape_of, tensor_of
from fusermlir.graphs import reachable
from fusermlir.index import ONE, Expr, Guard, Index, const, dense_strides, dot
from fusermlir.passes.tensor.segment.anchors import Anchor, Group
from fusermlir.passes.tensor.segment.roots import refine
from fusermlir.scalars.dtypes import DType, Kind


def _part_of(buffer: SSAValue, part: int) -> SSAValue:
    """The real or the imaginary parts of a complex buffer."""
    dtype, shape, strides, space, _ = buffer_of(buffer)
    real = DType.F32 if dtype is DType.C64 else DType.F64
    kind = buffer_type(real, shape, space, tuple(stride * 2 for stride in strides), real.itemsize)
    view = host.ViewOp.make([buffer], [kind], offset=const(part))
    return named(view.result, ("real", "imag")[part])


class HostPlan:
    """Makes buffer ops on demand, and lists each just before its first use."""

    def __init__(self, order: Mapping[Operation, int], sizes: Sizes) -> None:
        self._order, self._sizes = order, sizes
        self.ops: list[Operation] = []
        self._listed: set[Operation] = set()

    def add(self, op: Operation) -> None:
        for inner in op.walk():
            for operand in inner.operands:
                owner = operand.owner
                if isinstance(owner, host.AllocOp | host.ViewOp) and owner not in self._listed:
                    self.add(owner)
        self._listed.add(op)
        self.ops.append(op)

    def input(self, op: tensor.InputOp) -> SSAValue:
        equals = None if op.equals is None else op.equals.data
        made = host.InputOp.make(
            (), [op.buffer_type()], location=op.location, position=op.position.data, equals=equals
        )
        self.add(made)
        return named(made.result, op.result.name_hint or f"in{op.position.data}")

    def allocate(
        self, value: SSAValue, order: list[int], name: str, spelled: Index | None = None
    ) -> SSAValue:
        """`spelled` is the shape as the strides are to spell it."""
        assert isinstance(value, OpResult)
        dtype, shape = tensor_of(value)
        kind = buffer_type(dtype, shape, strides=dense_strides(spelled or shape, order))
        made = host.AllocOp.make((), [kind], location=value.op.location)
        return named(made.result, value.name_hint or name)

    def view(self, value: SSAValue, base: SSAValue, offset: Expr, strides: Index) -> SSAValue:
        dtype, shape = tensor_of(value)
        step = self._sizes.facts.divisor(offset) * dtype.itemsize
        align = math.gcd(buffer_of(base).align, step, WIDEST_ACCESS)
        kind = buffer_type(dtype, shape, buffer_of(base).space, strides=strides, align=align)
        return named(host.ViewOp.make([base], [kind], offset=offset).result, value.name_hint)

    def reinterpret(self, op: tensor.ReinterpretOp, base: SSAValue) -> SSAValue:
        strides = buffer_of(base).strides
        if len(shape_of(op.result)) > len(strides):
            strides = (*(stride * 2 for stride in strides), ONE)
        else:
            strides = tuple(self._sizes.facts.simplify(stride // 2) for stride in strides[:-1])
        return self.view(op.result, base, const(0), strides)

    def segment(
        self,
        group: Group,
        anchors: Mapping[Anchor, SSAValue | None],
        sources: Mapping[SSAValue, SSAValue],
    ) -> tensor.SegmentOp:
        """`anchors` gives the buffer that each writes, and `sources` the one behind each read."""
        roots, values = self._roots(group, sources)
        facts = self._sizes.facts.with_ranges(roots.items())
        segment = tensor.SegmentOp.make(title="kernel", roots=tuple(roots.items()), cut=group.cut)
        block = segment.block

        def placed(anchor: Anchor) -> Index:
            return tuple(facts.simplify(i.substitute(values)) for i in anchor.placement.at)

        combining = {anchor.combines: anchor for anchor in anchors if anchor.combines}
        clones: dict[SSAValue, SSAValue] = {}
        for value in self.needed(group, [a for a in anchors if not a.combines]):
            op = value.op
            if dtype_of(value).kind is Kind.COMPLEX:
                continue
            if value in group.reads:
                block.add_op(read := tensor.ReadOp.make([sources[value]], location=op.location))
                clones[value] = named(read.result, value.name_hint)
            elif value not in group.has:  # a piece of a cat or pad that no point asks for
                zero = tensor.ConstantOp.make((), [value.type], location=op.location, value=0)
                block.add_op(zero)
                clones[value] = zero.result
            elif value not in clones:
                block.add_op(clone := op.clone(clones))
                if isinstance(clone, CombiningOp):
                    clone.set(at=placed(combining[op]))  # type: ignore[index]
                if isinstance(clone, tensor.ContractOp) and group.span > 1:
                    clone.set(span=group.span)
        for anchor, target in anchors.items():
            if target is not None:
                guard = facts.simplify_guard(c.substitute(values) for c in anchor.placement.guard)
                if dtype_of(target).kind is Kind.COMPLEX:
                    block.add_ops(self._copy(anchor.value, sources, target, placed(anchor), guard))
                    continue
                operands = [clones[sink.value] for sink in anchor.sinks(anchor.placement)]
                write = tensor.WriteOp.make(
                    [operands[0], target, *operands[1:]],
                    location=(anchor.op or anchor.value.owner).location,  # type: ignore[union-attr]
                    at=placed(anchor),
                    guard=guard,
                )
                if anchor.scatters and isinstance(anchor.op, tensor.ScatterOp):
                    write.set(axes=anchor.op.axes.data, accumulate=anchor.op.accumulate.data)
                    write.set(by=anchor.op.by and anchor.op.by.data)
                block.add_op(write)
        return segment

    def _copy(
        self,
        value: SSAValue,
        sources: Mapping[SSAValue, SSAValue],
        target: SSAValue,
        at: Index,
        guard: Guard | None,
    ) -> Iterator[Operation]:
        """Complex numbers are only ever copied here. No kernel knows them, so it goes by parts."""
        assert isinstance(value, OpResult)
        location = value.op.location
        while value not in sources:
            assert isinstance(value, OpResult)
            value = value.op.operands[0]  # a cast that only asks for a copy
        for part in (0, 1):
            read = tensor.ReadOp.make([_part_of(sources[value], part)], location=location)
            yield read
            operands = [read.result, _part_of(target, part)]
            yield tensor.WriteOp.make(operands, location=location, at=at, guard=guard)

    def needed(self, group: Group, writes: list[Anchor]) -> list[OpResult]:
        """The values that a kernel computes or reads for these writes, producers first."""
        sinks: Any = (sink.value for anchor in writes for sink in anchor.sinks(anchor.placement))
        computed = group.has.keys() - group.reads
        found = reachable(sinks, lambda value: value.op.operands if value in computed else ())
        return sorted(found, key=lambda value: (self._order[value.op], value.index))

    def _roots(
        self, group: Group, sources: Mapping[SSAValue, SSAValue]
    ) -> tuple[dict[str, Expr], dict[str, Expr]]:
        tiled = any(not op.streamed.data for op in group.products)
        fixed = tiled or any(isinstance(op, AlongOp) for op in group.combining)
        heaviest = sorted(
            sources, key=lambda v: -self._sizes.peek(tensor_of(v).numel) * dtype_of(v).itemsize
        )
        offsets = [
            dot(at, buffer_of(sources[value]).strides)
            for value in ([] if fixed else heaviest[:8])
            for at in list(group.has.get(value, ()))[:2]
        ]
        # A chain skips what a mask hides only where its indices are linear in the roots.
        indices = (v for v in group.has if group.chains and isinstance(v.owner, tensor.IndexOp))
        offsets += (i for value in indices for at in group.has[value] for i in at)
        return refine(group.roots, offsets, self._sizes)
