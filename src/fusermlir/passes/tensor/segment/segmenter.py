"""Finds what each kernel must do, has that grouped, and builds the segmented program."""

from __future__ import annotations

from collections import defaultdict

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts, as_view, is_dense
from fusermlir.analysis.tensor.matching import scatters_in_place
from fusermlir.dialects import host, tensor
from fusermlir.dialects.base import describe, named
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.schedule import required_matches
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import buffer_of, buffer_type, shape_of, tensor_of
from fusermlir.errors import FusionError
from fusermlir.index import ONE, ZERO, Index, equal
from fusermlir.passes.tensor.segment.anchors import Anchor, Group
from fusermlir.passes.tensor.segment.groups import Grouper
from fusermlir.passes.tensor.segment.heavy_cats import HeavyCats
from fusermlir.passes.tensor.segment.host_plan import HostPlan
from fusermlir.passes.tensor.segment.long_cats import bundle_pieces, shortened
from fusermlir.passes.tensor.segment.narrow_cats import stack_narrow_pieces
from fusermlir.passes.tensor.segment.origins import SMALL_BYTES, Origins
from fusermlir.passes.tensor.segment.repeats import most_repeated

# Their operands must be in memory before they run, and their results are in memory.
_THROUGH_MEMORY = (tensor.LibraryOp, tensor.CutOp, tensor.ReinterpretOp)
_STORE_OPERANDS = (tensor.OutputOp, tensor.LibraryOp)
_LONGEST_TRIED = 1000  # ops; each trial schedules the whole program


def _refuse_unless_concrete(op: Operation, sizes: Sizes) -> None:
    assert isinstance(op, tensor.TensorOp)
    if isinstance(op, tensor.SizeOp):
        raise FusionError(
            describe(op, f"segment cannot take {op.name}: run concretize-broadcasts first")
        )
    for have, need in op.stretches():
        if have is not ONE and not sizes.same(have, need):
            raise FusionError(
                describe(
                    op,
                    f"{op.name}: extents {sizes.peek(have)} and {sizes.peek(need)} differ; an axis "
                    "that arrives with size 1 stretches only after concretize-broadcasts",
                )
            )
    for condition, complaint, figures in op.requirements():
        if not sizes.holds(condition):
            message = complaint.format(*map(sizes.peek, figures))
            raise FusionError(describe(op, f"{op.name}: {message}"))


def _stretch_first_factors(program: host.ProgramOp) -> None:
    """An anchor's value has the shape of its whole domain."""
    for op in program.block.ops:
        if isinstance(op, tensor.ContractOp | tensor.ChainOp):
            if op.atom is None:
                complaint = f"segment cannot take {op.name} with no atom: run choose-atoms first"
                raise FusionError(describe(op, complaint))
            axes = tuple(range(len(op.domain)))
            op.operands[0] = Builder(op).make(
                tensor.BroadcastOp, op.operands[:1], op.domain, axes=axes
            )


def prepare(program: host.ProgramOp) -> set[SSAValue]:
    """Gives the cats whose pieces are to be written one by one."""
    sizes, assembled = Sizes(program), set[Operation]()
    for op in program.block.ops:
        _refuse_unless_concrete(op, sizes)
    _stretch_first_factors(program)
    if not list(required_matches(program)):
        stack_narrow_pieces(list(program.block.ops), sizes)
        assembled.update(HeavyCats(program, sizes).take_apart())
    whole = [op for op in program.block.ops if op not in assembled]
    return {op.results[0] for op in (*assembled, *filter(bundle_pieces, whole))}


class Segmenter:
    """Works in rounds: first the library calls whose operands are ready, then kernels.

    The program stays as it is until `finish`.
    """

    def __init__(self, program: host.ProgramOp, assembled: set[SSAValue]) -> None:
        self._program, self._sizes = program, Sizes(program)
        self._scheduled = {match.tensor.data for match in required_matches(program)}
        self._assembled = {value.owner for value in assembled}
        self._ops = list(program.block.ops)
        order = {op: number for number, op in enumerate(self._ops)}
        self._layouts = Layouts(self._ops, self._sizes)
        self._origins = Origins(order, self._sizes, program.target.data)
        self._grouper = Grouper(
            order, self._sizes, self._layouts, self._origins, program.target.data
        )
        self._plan = HostPlan(order, self._sizes)
        self._updated = {op.input for op in self._ops if isinstance(op, tensor.UpdateOp)}
        self._buffers: dict[SSAValue, SSAValue] = {}
        self._ready: dict[SSAValue, int] = {}  # the first round whose kernels can compute it
        self._stored: dict[SSAValue, int] = {}  # the first round that finds its buffer filled
        self._anchors: defaultdict[int, list[Anchor]] = defaultdict(list)
        self._calls: defaultdict[int, list[Operation]] = defaultdict(list)
        self._targets: dict[Anchor, SSAValue] = {}
        self._group()

    def _group(self) -> None:
        outputs = [op for op in self._ops if isinstance(op, tensor.OutputOp)]
        self._orders = {op.value: op.order.data for op in reversed(outputs) if op.order is not None}
        self._returned = {op.value: f"out{n}" for n, op in enumerate(outputs)}
        live = self._live()
        for op in self._ops:
            if op in live:
                self._note(op)
        self._results = [self._output(op) for op in outputs]
        rounds = range(max([*self._anchors, *self._calls], default=0) + 1)
        self._steps: list[Operation | Group] = []
        for number in rounds:
            self._steps += [*self._calls[number], *self._grouper.group(self._anchors[number])]

    def repeated(self) -> dict[SSAValue, int]:
        """Values that may be better stored than computed as often as they are, and their bytes."""
        if self._scheduled or len(self._ops) > _LONGEST_TRIED:
            return {}
        target = self._program.target.data
        found = most_repeated(self._grouper.groups, self._origins, self._sizes, target)
        return {value: self._origins.bytes_of(value) for value in found}

    def finish(self) -> None:
        self._build(self._steps)
        self._plan.add(host.ReturnOp.make(self._results))
        for op in reversed(self._ops):
            self._program.block.erase_op(op)
        self._program.block.add_ops(self._plan.ops)

    def _live(self) -> set[Operation]:
        live: set[Operation] = set()
        for op in reversed(self._ops):
            used = any(use.operation in live for result in op.results for use in result.uses)
            if used or not op.results or isinstance(op, tensor.InputOp):
                live.add(op)
        return live

    def _note(self, op: Operation) -> None:
        number = max((self._ready[operand] for operand in op.operands), default=0)
        buffers: list[SSAValue] = []
        if isinstance(op, tensor.InputOp):
            buffers = [self._plan.input(op)]
        elif isinstance(op, _THROUGH_MEMORY):
            number, buffers = self._through_memory(op)
        elif isinstance(op, tensor.ScatterOp) and scatters_in_place(op.result):
            buffers = [self._buffers[op.base]]
            self._write(Anchor(op.updates, op, scatters=True), buffers[0], number)
            number += 1
        elif isinstance(op, tensor.ScatterOp):
            buffers = [self._allocate(op.result)]
            self._write(Anchor(op.base, op), buffers[0], self._ready[op.base])
            number = max(number, self._ready[op.base] + 1)
            self._write(Anchor(op.updates, op, scatters=True), buffers[0], number)
            number += 1
        elif op in self._assembled or self._joins_normalised_rows(op):
            number, buffers = number + 1, [self._assemble(op)]
        elif isinstance(op, CombiningOp):
            self._anchors[number].append(Anchor(op.operands[0], op))
        elif isinstance(op, tensor.UpdateOp):
            target = self._buffers[op.input]
            if self._buffers.get(op.value) is not target:
                self._write(Anchor(op.value, op), target, number)
        for result, buffer in zip(op.results, buffers, strict=False):
            self._buffers[result], self._stored[result] = buffer, number
            self._grouper.in_memory.add(result)
        self._ready.update(dict.fromkeys(op.results, number))
        self._origins.note(op, in_memory=bool(buffers))

    def _joins_normalised_rows(self, op: Operation) -> bool:
        """Whether `op` is a cat that must be stored, and whose pieces reducing kernels can write.

        One kernel for the whole would have to read their inputs a second time.
        """
        if not isinstance(op, tensor.CatOp):
            return False
        if not all(isinstance(use.operation, _STORE_OPERANDS) for use in op.result.uses):
            return False
        origins, saved = self._origins, 0
        for piece in op.pieces:
            if isinstance(reduction := origins[piece].reduction, tensor.ReduceOp):
                reduced = reduction.operands[0]
                outgrows = origins.count(op.result) > origins.count(reduced)
                moves_rows = shape_of(op.result) == reduction.domain
                if outgrows or (moves_rows and op.axis.data not in reduction.axes.data):
                    whole_rows = origins.count(piece) > origins.count(reduction.results[0])
                    saved += origins.bytes_of(piece) * whole_rows
        return saved > max(SMALL_BYTES, origins.bytes_of(op.result) // 4)

    def _assemble(self, op: Operation) -> SSAValue:
        """The buffer of a cat whose pieces are each written to their own part of it."""
        assert isinstance(op, tensor.CatOp)
        axis, start, facts = op.axis.data, ZERO, self._sizes.facts
        whole = self._allocate(op.result, tuple(shortened(n, facts) for n in shape_of(op.result)))
        strides = buffer_of(whole).strides
        for piece in op.pieces:
            part = self._plan.view(piece, whole, shortened(start, facts) * strides[axis], strides)
            self._write(Anchor(piece, op), part, self._ready[piece])
            start += shape_of(piece)[axis]
        return whole

    def _through_memory(self, op: Operation) -> tuple[int, list[SSAValue]]:
        if isinstance(op, tensor.ReinterpretOp) and len(shape_of(op.result)) < len(
            shape_of(op.source)
        ):
            # The two parts of each number must be neighbours.
            order = self._orders.get(op.result) or range(len(shape_of(op.result)))
            parts = self._plan.allocate(op.source, [*order, len(order)], "parts")
            self._write(Anchor(op.source, op), parts, self._ready[op.source])
            return self._ready[op.source] + 1, [self._plan.reinterpret(op, parts)]
        buffers = [self._buffer(operand) for operand in op.operands]
        number = max((self._stored[operand] for operand in op.operands), default=0)
        if isinstance(op, tensor.ReinterpretOp):
            buffers = [self._plan.reinterpret(op, buffers[0])]
        elif isinstance(op, tensor.LibraryOp):
            types = [buffer_type(*tensor_of(result)) for result in op.results]
            call = host.CallOp.make(
                buffers,
                types,
                location=op.location,
                function=op.function.data,
                options=op.options.data,
            )
            self._calls[number].append(call)
            buffers = [
                named(new, old.name_hint) for new, old in zip(call.results, op.results, strict=True)
            ]
        return number, buffers

    def _allocate(self, value: SSAValue, spelled: Index | None = None) -> SSAValue:
        order = self._orders.get(value) or self._grouper.orders.get(value)
        order = order or self._layouts.order(value)
        return self._plan.allocate(value, list(order), self._returned.get(value, "temp"), spelled)

    def _write(self, anchor: Anchor, target: SSAValue, number: int) -> None:
        if not self._sizes.holds(equal(tensor_of(anchor.value).numel, 0)):
            _, shape, strides, _, _ = buffer_of(target)
            units = (a for a, n in enumerate(shape) if n is not ONE and strides[a] is ONE)
            anchor.innermost = None if anchor.scatters else next(units, None)
            self._targets[anchor] = target
            self._anchors[number].append(anchor)

    def _buffer(self, value: SSAValue) -> SSAValue:
        """Memory that holds `value`: a view where that will do, else a write of its own."""
        if value in self._buffers:
            return self._buffers[value]
        base = value
        while isinstance(base.owner, tensor.ViewOp) and base.name_hint not in self._scheduled:
            base = base.owner.source
        if base is not value and (base in self._buffers or base in self._returned):
            whole = self._buffer(base)
            view = as_view(value, base, buffer_of(whole).strides, self._sizes)
            is_part = isinstance(base.owner, tensor.ReinterpretOp) and not shape_of(value)
            if view is not None and (buffer_of(whole).space is Space.GLOBAL or is_part):
                self._buffers[value] = self._plan.view(value, whole, *view)
                self._stored[value] = self._stored[base]
                return self._buffers[value]
        self._buffers[value], self._stored[value] = self._allocate(value), self._ready[value] + 1
        self._grouper.wanted[value] = Anchor(value)
        self._write(self._grouper.wanted[value], self._buffers[value], self._ready[value])
        return self._buffers[value]

    def _output(self, op: tensor.OutputOp) -> SSAValue:
        value, shape = op.value, shape_of(op.value)
        buffer = self._buffer(value)
        overwritten = host.storage_of(buffer) in map(self._buffers.get, self._updated)
        fits = buffer_of(buffer).space is Space.GLOBAL and not overwritten
        if fits and op.order is not None:
            fits = is_dense(shape, buffer_of(buffer).strides, op.order.data, self._sizes)
        if not fits:
            order = self._layouts.order(value) if op.order is None else list(op.order.data)
            buffer = self._plan.allocate(value, order, self._returned[value])
            self._write(Anchor(value, op), buffer, self._ready[value])
        return buffer

    def _build(self, steps: list[Operation | Group]) -> None:
        """Readers first, so that a write which ended up with no reader is left out."""
        built: list[Operation] = []
        passed: dict[SSAValue, SSAValue] = {}
        for step in reversed(steps):
            if not isinstance(step, Group):
                built.append(step)
                continue
            anchors = {
                a: self._targets.get(a, passed.get(a.value) if a.op is None else None)
                for a in step.anchors
            }
            writes = [anchor for anchor, target in anchors.items() if target is not None]
            sources: dict[SSAValue, SSAValue] = {}
            for value in self._plan.needed(step, writes):
                if value in step.reads:
                    known = value in self._grouper.in_memory or value in self._grouper.wanted
                    if not known and value not in passed:
                        passed[value] = self._allocate(value)
                    sources[value] = self._buffers[value] if known else passed[value]
            if writes:
                kept = {
                    a: target for a, target in anchors.items() if a.combines or target is not None
                }
                built.append(self._plan.segment(step, kept, sources))
        for op in reversed(built):
            if isinstance(op, tensor.SegmentOp):
                op.set(title=self._program.title.data)
            self._plan.add(op)
