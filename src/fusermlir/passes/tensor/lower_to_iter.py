"""Lowers each segment to stages over its roots, composing all movement into the indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.names import Names
from fusermlir.analysis.tensor.index_walk import IndexWalk, Request, stretch
from fusermlir.dialects import host, iter_domain, tensor
from fusermlir.dialects.base import Op, named
from fusermlir.dialects.target import LINE
from fusermlir.dialects.tensor.compute import AlongOp, CombiningOp
from fusermlir.dialects.types import buffer_of, dtype_of, scalar_type
from fusermlir.errors import FusionError
from fusermlir.index import ONE, ZERO, Condition, Expr, Guard, Index, at_least, dot, var
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.functions import FUNCTIONS

_Key: TypeAlias = tuple[SSAValue, Index]
_COMBINING: dict[type[Op], type[Op]] = {
    tensor.ReduceOp: iter_domain.ReduceOp,
    tensor.ScanOp: iter_domain.ScanOp,
    tensor.SortOp: iter_domain.SortOp,
}


class SegmentLowering:
    def __init__(self, segment: tensor.SegmentOp, program: host.ProgramOp) -> None:
        self._segment = segment
        self.kernel = iter_domain.KernelOp.make(
            location=segment.location, disjoint=True, **segment.header()
        )
        self._roots: dict[str, SSAValue] = {}
        dots = (op for op in segment.block.ops if isinstance(op, tensor.DotOp))
        roots = dict(segment.roots.data) | {op.along.data: op.depth for op in dots}
        for name, extent in roots.items():
            self.kernel.block.add_op(axis := iter_domain.AxisOp.make(extent=extent))
            self._roots[name] = named(axis.result, name)
        self._walk = IndexWalk(
            program.facts().with_ranges(roots.items()),
            {op: number for number, op in enumerate(segment.block.ops)},
            Names([*program.example(), *self._roots]),
        )
        self._values: dict[_Key, SSAValue] = {}
        self._spans: dict[SSAValue, frozenset[str]] = {}  # the roots that each value varies along
        self._lookups: dict[str, tuple[Request, Expr, LocationAttr]] = {}
        self._made: dict[object, Op] = {}
        self._nests: dict[frozenset[str], SSAValue] = {}
        self._stages: list[Operation] = []

    def replace(self) -> iter_domain.KernelOp:
        """Lower the segment, and put the kernel in its place."""
        self.run()
        Rewriter.replace_op(self._segment, self.kernel)
        return self.kernel

    def run(self) -> None:
        writes = [op for op in self._segment.block.ops if isinstance(op, tensor.WriteOp)]
        visited: list[Request] = []
        needs: dict[_Key, list[Request]] = {}

        def enter(value: SSAValue, requests: list[Request]) -> list[Request]:
            visited.extend(reversed(requests))
            op = value.owner
            if isinstance(op, CombiningOp):
                needs.update(dict.fromkeys((request[:2] for request in requests), self._state(op)))
                return self._state(op)
            if isinstance(op, tensor.GatherOp):
                for request in requests:
                    self._note_lookups(op, request)
            needs.update((request[:2], self._walk.operands(request)) for request in requests)
            return [operand for request in requests for operand in needs[request[:2]]]

        sinks = {op: Request(op.value, op.at.data, op.guard.data) for op in writes}
        indices = [stretch(sink, index) for op, sink in sinks.items() for index in op.indices]
        self._walk.run([*sinks.values(), *indices], enter)
        for op, sink in sinks.items():
            self._note_lookups(op, sink)
        self._compute_all({request[:2]: request for request in reversed(visited)}, needs)
        for op, sink in sinks.items():
            self._stage(
                iter_domain.StoreOp,
                [self._value(sink), op.buffer],
                op.location,
                spans=frozenset().union(*(i.variables for i in sink.at)),
                index=self._walk.indexed(op, sink.at),
                guard=sink.guard,
                accumulate=op.accumulate.data,
                by=op.by and op.by.data,
            )
        self.kernel.block.add_ops(self._stages)

    def _note_lookups(self, op: tensor.GatherOp | tensor.WriteOp, request: Request) -> None:
        shape, _, axes, indices = op.pairing()
        indexed = self._walk.indexed(op, request.at)
        looked_up = [axis for axis, paired in enumerate(axes) if paired < 0]
        for axis, index in zip(looked_up, indices, strict=True):
            self._lookups[str(indexed[axis])] = (stretch(request, index), shape[axis], op.location)

    @staticmethod
    def _state(op: CombiningOp) -> list[Request]:
        if op.at is None:
            raise FusionError(f"{op.name} in a segment needs its coordinates: `at [...]`")
        return [stretch(Request(op.operands[0], op.at.data), operand) for operand in op.operands]

    def _value(self, request: Request) -> SSAValue:
        return self._values[request[:2]]

    def _compute_all(self, requests: dict[_Key, Request], needs: dict[_Key, list[Request]]) -> None:
        """In the order given, but for an index that is defined after the value it picks from."""
        waiting = list(reversed(requests))
        while waiting:
            request = requests[key := waiting[-1]]
            parts: list[Expr | Condition] = [*request.at, *request.guard]
            picks = sorted(name for p in parts for name in p.variables if name in self._lookups)
            first = [*needs[key], *(self._lookups[name][0] for name in picks)]
            if missing := [other[:2] for other in first if other[:2] not in self._values]:
                waiting += reversed(missing)
            elif waiting.pop() not in self._values:
                self._values[key] = self._compute(request)

    def _compute(self, request: Request) -> SSAValue:
        value, at, guard = request
        assert isinstance(value, OpResult)
        op, where, types = value.op, value.op.location, [scalar_type(dtype_of(value))]
        if isinstance(op, tensor.ViewOp):
            return self._value(self._walk.operands(request)[0])
        if isinstance(op, tensor.GatherOp):
            return self._gathered(op, request)
        if isinstance(op, tensor.PadOp | tensor.CatOp):
            return self._select(self._walk.pieces(request), value)
        if isinstance(op, tensor.ContractOp):
            return self._contract(op, at)
        if isinstance(op, tensor.DotOp):
            operands = [self._value(operand) for operand in self._walk.operands(request)]
            return self._product(op, operands, (*at, var(op.along.data)))
        if isinstance(op, tensor.ChainOp):
            return self._chain(op)[value.index]
        if isinstance(op, CombiningOp):
            return self._combine(op)[value.index]
        if isinstance(op, tensor.ConstantOp):
            return self._constant(op.value.data, value)
        if isinstance(op, tensor.ReadOp):
            pairs = zip(at, buffer_of(op.buffer).strides, strict=True)
            index = tuple(ZERO if stride is ZERO else i for i, stride in pairs)
            guard = self._without_neighbours(guard, index)
            made = self._stage(iter_domain.LoadOp, [op.buffer], where, index=index, guard=guard)
            return named(made.results[0], op.buffer.name_hint and f"{op.buffer.name_hint}_val")
        if isinstance(op, tensor.IndexOp):
            expr = op.value.data.substitute(dict(zip(op.own_variables, at, strict=True)))
            made = self._stage(
                iter_domain.IndexOp, [], where, types, value=self._walk.facts.simplify(expr)
            )
        elif isinstance(op, tensor.MapOp):
            operands = [self._value(operand) for operand in self._walk.operands(request)]
            made = self._stage(iter_domain.MapOp, operands, where, types, function=op.function.data)
        else:
            raise FusionError(f"a segment cannot hold {op.name}")
        return named(made.results[0], value.name_hint)

    @cached_property
    def _interleaved(self) -> dict[str, int]:
        """The roots along which each write stays within two cache lines, and their extents."""
        steps: dict[str, list[int | None]] = {}
        for op in (op for op in self._segment.block.ops if isinstance(op, tensor.WriteOp)):
            buffer = buffer_of(op.buffer)
            offset = dot(self._walk.indexed(op, op.at.data), buffer.strides) * buffer.dtype.itemsize
            for name in offset.variables:
                part = offset.split_by({name})[0]
                step = part.substitute({name: ONE})
                steps.setdefault(name, []).append(
                    step.constant if part is step * var(name) else None
                )
        return {
            name: extent.offset
            for name, extent in self._segment.roots.data
            if extent.constant
            and all(step and abs(step) * extent.offset <= 2 * LINE for step in steps.get(name, [0]))
        }

    def _without_neighbours(self, guard: Guard, index: Index) -> Guard:
        """A piece of a `stack` is loaded for all of its neighbours, and so computed once for them.

        That stays in bounds, since it is the very element that one of them needs.
        """
        used = frozenset().union(*(i.variables for i in index))
        if not guard or used & self._lookups.keys():
            return guard
        for name in self._interleaved.keys() - used:
            own = [condition for condition in guard if name in condition.variables]
            points = ({name: point} for point in range(self._interleaved[name]))
            alone = all(condition.variables == {name} for condition in own)
            if own and alone and any(all(c.evaluate(point) for c in own) for point in points):
                guard = tuple(condition for condition in guard if condition not in own)
        return guard

    def _gathered(self, op: tensor.GatherOp, request: Request) -> SSAValue:
        """An index that is out of range must fault even where the value does not depend on it."""
        source = self._walk.operands(request)[-1]
        result = self._value(source)
        for pick in source.at:
            if pick.name in self._lookups and pick.name not in self._made:
                guard = (at_least(pick, 0),)
                test = self._stage(iter_domain.TestOp, [], op.location, guard=guard).results[0]
                result = self._where(test, result, result, op.location)
        return result

    def _where(self, test: SSAValue, a: SSAValue, b: SSAValue, location: LocationAttr) -> SSAValue:
        made = self._stage(iter_domain.MapOp, [test, a, b], location, [a.type], function="where")
        return made.results[0]

    def _constant(self, number: Any, like: SSAValue) -> SSAValue:
        key = (repr(number), dtype_of(like))
        if key not in self._made:
            self._made[key] = iter_domain.ConstantOp.make((), [scalar_type(key[1])], value=number)
            self._stages.append(self._made[key])
            self._spans[self._made[key].results[0]] = frozenset()
        return self._made[key].results[0]

    def _select(self, pieces: list[tuple[Request, Guard]], value: OpResult) -> SSAValue:
        if not pieces:  # no point asks for it
            return self._constant(0, value)
        result, where = self._value(pieces[-1][0]), value.op.location
        for piece, guard in reversed(pieces[:-1]):
            test = self._stage(iter_domain.TestOp, [], where, guard=guard).results[0]
            result = self._where(test, self._value(piece), result, where)
        return result

    def _combine(self, op: CombiningOp) -> Sequence[SSAValue]:
        assert op.at is not None
        state = [self._value(request) for request in self._state(op)]
        reduced = frozenset().union(*(op.at.data[axis].variables for axis in op.axes.data))
        over = tuple(root for root in self._roots if root in reduced)
        if not over:
            return state
        scans = isinstance(op, AlongOp)
        made = self._stage(
            _COMBINING[type(op)],
            state,
            op.location,
            spans=frozenset().union(*(i.variables for i in op.at.data)),
            combiner=op.combiner.data,
            over=over,
        )
        for new, old in zip(made.results, op.results, strict=True):
            self._spans[named(new, old.name_hint)] -= frozenset(() if scans else over)
        return made.results

    def _map(self, function: str, *operands: SSAValue, location: LocationAttr) -> SSAValue:
        types = [scalar_type(FUNCTIONS[function].result_dtype(list(map(dtype_of, operands))))]
        made = self._stage(iter_domain.MapOp, list(operands), location, types, function=function)
        return made.results[0]

    def _over(self, index: Expr) -> tuple[str, ...]:
        return tuple(root for root in self._roots if root in index.variables)

    def _product(
        self, op: tensor.DotOp | tensor.ChainOp, operands: list[SSAValue], at: Index
    ) -> SSAValue:
        """Over the roots of the last of `at`."""
        spans, over = frozenset().union(*(i.variables for i in at)), self._over(at[-1])
        types, atom = [scalar_type(DType.F32)], op.atom.data
        made = self._stage(
            iter_domain.ContractOp, operands, op.location, types, spans=spans, atom=atom, over=over
        )
        self._spans[made.results[0]] -= frozenset(over)
        return named(made.results[0], "scores" if isinstance(op, tensor.DotOp) else "sums")

    def _chain(self, op: tensor.ChainOp) -> Sequence[SSAValue]:
        """In two passes over the keys. Its scheduler makes one of them."""
        assert op.at is not None
        scores, values, *weights = (self._value(request) for request in self._state(op))
        if not weights:
            return [self._product(op, [scores, values], op.at.data)]
        apply, over = partial(self._map, location=op.location), self._over(op.at.data[-1])
        one, zero, hidden = (self._constant(number, scores) for number in (1.0, 0.0, -math.inf))
        peak, total = self._stage(
            iter_domain.ReduceOp, [scores, one], op.location, combiner="softmax", over=over
        ).results
        for statistic, name in ((peak, "row_max"), (total, "row_sum")):
            self._spans[named(statistic, name)] -= frozenset(over)
        shift = apply("where", apply("eq", peak, hidden), zero, peak)
        powers = named(apply("exp_flush", apply("sub", scores, shift)), "powers")
        weighed = powers if weights[0] is one else apply("mul", powers, weights[0])
        return [self._product(op, [weighed, values], op.at.data), peak, total]

    def _contract(self, op: tensor.ContractOp, at: Index) -> SSAValue:
        assert op.at is not None and op.atom is not None
        summed = frozenset().union(*(op.at.data[axis].variables for axis in op.axes.data))
        dtype, span = dtype_of(op.results[0]), op.span.data if op.span else None
        result: SSAValue = self._stage(
            iter_domain.ContractOp,
            [self._value(request) for request in self._state(op)],
            op.location,
            [scalar_type(dtype.widened)],
            spans=frozenset().union(*(i.variables for i in op.at.data)),
            atom=op.atom.data,
            over=tuple(root for root in self._roots if root in summed),
            streamed=op.streamed.data,
            span=span,
        ).results[0]
        self._spans[named(result, op.results[0].name_hint or "sums")] -= summed
        if dtype.is_narrow:
            types = [scalar_type(dtype)]
            result = self._stage(
                iter_domain.MapOp, [result], op.location, types, function="cast"
            ).results[0]
        own = [i for axis, i in enumerate(op.at.data) if axis not in op.axes.data]
        if span is None or at[-1] is own[-1]:
            return result
        # Where a reader asks for more than the span holds, it ignores the answer.
        root = var([name for name in self._roots if name in own[-1].variables][-1])
        moved = self._walk.facts.simplify(root // span * span + (root + at[-1] - own[-1]) % span)
        substitutions = ((str(root), moved),)
        made = self._stage(iter_domain.CopyOp, [result], op.location, substitutions=substitutions)
        return named(made.results[0], "moved")

    def _lookup(self, name: str) -> SSAValue:
        if name not in self._made:
            request, extent, where = self._lookups[name]
            made = self._stage(
                iter_domain.LookupOp,
                [self._value(request)],
                where,
                unique=name,
                extent=extent,
                guard=request.guard,
            )
            self._made[name] = made
            named(made.results[0], name)
        return self._made[name].results[0]

    def _stage(
        self,
        kind: type[Op],
        operands: list[SSAValue],
        location: LocationAttr,
        types: list[Any] | None = None,
        *,
        spans: frozenset[str] = frozenset(),
        unique: str = "",
        **properties: Any,
    ) -> Op:
        """One stage for equal requests, over the roots that its operands and indices depend on."""
        key = (kind, *operands, *(types or ()), unique, *properties.items())
        if key in self._made and kind is not iter_domain.StoreOp:
            return self._made[key]
        parts = [
            properties.get("value", ZERO),
            *properties.get("index", ()),
            *properties.get("guard", ()),
        ]
        variables = frozenset().union(*(part.variables for part in parts))
        operands = operands + [
            self._lookup(name) for name in sorted(variables & self._lookups.keys())
        ]
        inherited = (self._spans.get(operand, ()) for operand in operands)
        spans = spans.union(variables, *inherited).intersection(self._roots)
        if spans not in self._nests:
            nest = iter_domain.NestOp.make(
                [axis for name, axis in self._roots.items() if name in spans]
            )
            self.kernel.block.add_op(nest)
            self._nests[spans] = named(nest.result, "nest")
        made = self._made[key] = kind.make(
            [*operands, self._nests[spans]], types, location=location, **properties
        )
        self._stages.append(made)
        self._spans.update(dict.fromkeys(made.results, spans))
        return made


@dataclass(frozen=True)
class LowerToIter(ProgramPass):
    """Turn each `ftensor.segment` into an unscheduled `fiter.kernel`.

    A value gets one stage for each index that it is needed at. Movement ops leave no stage: they
    become the indices and guards of loads, and a pad or cat also a select.
    """

    name = "lower-to-iter"
    level = "tensor"

    def run(self, program: host.ProgramOp) -> None:
        if not isinstance(program.block.last_op, host.ReturnOp):
            raise FusionError("lower-to-iter needs segments: run segment first")
        if program.schedule is not None:
            raise FusionError("lower-to-iter would ignore the schedule: run apply-hand-schedule")
        for segment in kernels(program, tensor.SegmentOp):
            SegmentLowering(segment, program).replace()
