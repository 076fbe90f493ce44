"""Decides how each contraction is computed: in tiles, streamed, or by scalar arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import SSAValue

from fusermlir.analysis.products.tilings import FEW_ROWS, Extents, best_split
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.dialects.atoms import MatrixAtom, best_atom
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    BroadcastOp,
    ContractOp,
    CutOp,
    InputOp,
    PermuteOp,
    ReshapeOp,
    SqueezeOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tensor.contraction import summed_in
from fusermlir.dialects.types import dtype_of, shape_of, with_axis
from fusermlir.index import ONE, Expr, const, equal, product
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.editing.rules import Replacement, Rules, is_segmented, sweep, view_base
from fusermlir.passes.remarks import remark
from fusermlir.passes.tensor.choose_atoms.chunks import split_chunked_products
from fusermlir.passes.tensor.choose_atoms.picks import pick_by_masks

_SHALLOWEST = 8  # a shorter sum is cheaper unrolled
_USUAL_MULTIPLE = 256  # of a run-time extent that is worth cutting in parts


def in_memory(value: SSAValue, build: Builder) -> SSAValue:
    """`value` as a view of memory. What only renames axes stays after the cut, to share that."""
    if isinstance(op := value.owner, BroadcastOp | PermuteOp | SqueezeOp):
        return build.insert(op.clone({op.source: in_memory(op.source, build)})).result
    if isinstance(view_base(value).owner, InputOp | CutOp):
        return value
    return build.make(CutOp, [value], shape_of(value))


class _Chooser:
    def __init__(self, program: ProgramOp, portable: bool) -> None:
        self._program, self._sizes, self._portable = program, Sizes(program), portable
        self._target = program.target.data
        self._runs_along = {
            operand: self._layouts.order(operand)
            for op in program.block.ops
            if isinstance(op, ContractOp)
            for operand in op.operands
        }

    @cached_property
    def _layouts(self) -> Layouts:
        return Layouts(self._program.block.ops, self._sizes)

    def _extent(self, op: ContractOp, varies: tuple[bool, bool], *, summed: bool = False) -> Expr:
        """Of the axes along which just these operands vary."""
        shapes = zip(op.domain, *map(shape_of, op.operands), strict=True)
        return product(
            extent
            for axis, (extent, a, b) in enumerate(shapes)
            if (a is not ONE, b is not ONE) == varies and (axis in op.axes.data) == summed
        )

    def rule(self, op: ContractOp, build: Builder) -> Replacement:
        if op.atom is not None:
            return None
        (a, b), sizes = op.operands, self._sizes
        rows, columns = self._extent(op, (True, False)), self._extent(op, (False, True))
        depth = self._extent(op, (True, True), summed=True)
        if self._atom(op, a, b, tiles=False) is None or not self._is_plain(op, depth):
            return self._by_scalars(op, build, rows, columns)
        if sizes.at_least(rows, FEW_ROWS + 1) and not sizes.at_least(columns, FEW_ROWS + 1):
            a, b, rows, columns = b, a, columns, rows
        if columns is ONE:
            return self._by_scalars(op, build, rows, columns)
        order = self._runs_along.get(b) or self._layouts.order(b)
        along = [axis for axis in order if shape_of(b)[axis] is not ONE][-1] in op.axes.data
        is_stored = isinstance(view_base(b).owner, InputOp)
        streams = (along or not is_stored) and not sizes.at_least(rows, FEW_ROWS + 1)
        if rows is ONE and is_stored:
            return self._by_scalars(op, build, rows, columns)
        if not streams:
            return self._in_tiles(op, build, depth)
        atom = self._atom(op, a, b, tiles=False)
        assert atom is not None
        remark(op, f"streamed through {atom.name}: it has few rows")
        dtype, few = dtype_of(op.results[0]), in_memory(a, build)
        return build.contract(few, b, op.axes.data, dtype, atom=atom.name, streamed=True)

    def _is_plain(self, op: ContractOp, depth: Expr) -> bool:
        """Whether both operands vary along all that is summed, and none is empty."""
        summed = product(op.domain[axis] for axis in op.axes.data)
        filled = self._sizes.at_least(product(op.domain), 1)
        return filled and depth is summed and self._sizes.at_least(depth, _SHALLOWEST)

    def _atom(self, op: ContractOp, a: SSAValue, b: SSAValue, *, tiles: bool) -> MatrixAtom | None:
        return best_atom(dtype_of(a), dtype_of(b), self._target, rough=op.rough.data, tiles=tiles)

    def _by_scalars(self, op: ContractOp, build: Builder, rows: Expr, columns: Expr) -> SSAValue:
        remark(op, "summed by scalar arithmetic")
        sums, factors = summed_in(*map(dtype_of, op.operands)), []
        for operand, uses in zip(op.operands, (columns, rows), strict=True):
            often = self._sizes.peek(uses) > FEW_ROWS
            factors.append(build.cast(in_memory(operand, build) if often else operand, sums))
        total = build.reduce("sum", [build("mul", *factors)], op.axes.data)[0]
        return build.cast(total, dtype_of(op.results[0]))

    def _in_tiles(self, op: ContractOp, build: Builder, depth: Expr) -> SSAValue:
        atom, sizes = self._atom(op, *op.operands, tiles=not self._portable), self._sizes
        assert atom is not None
        first, second = (in_memory(operand, build) for operand in op.operands)
        sides = (self._extent(op, side) for side in ((True, True), (True, False), (False, True)))
        extents = Extents.of(sizes, *sides, depth)
        axis = min(a for a in op.axes.data if op.domain[a] is not ONE)
        length, inside = op.domain[axis], sizes.facts.simplify(depth // op.domain[axis])
        multiple = depth.constant or _USUAL_MULTIPLE
        parts = best_split(extents, multiple, atom, self._target)[1] if inside is ONE else 1
        if parts == 1 or not sizes.holds(equal(length % multiple, 0)):
            remark(op, f"in tiles, by {atom.name}")
            dtype = dtype_of(op.results[0])
            return build.contract(first, second, op.axes.data, dtype, atom=atom.name)
        remark(op, f"in tiles, by {atom.name}, and in {parts} parts: it has too few tiles")
        cut = const(parts), sizes.facts.simplify(length // parts)
        # The parts go outermost, so that a tile's rows are stored whole.
        order = sorted(range(len(op.domain) + 1), key=lambda a: a != axis)
        first, second = (
            build.permute(build.make(ReshapeOp, [x], with_axis(shape_of(x), axis, *cut)), order)
            for x in (first, second)
        )
        summed = [a + 1 for a in op.axes.data]
        partial = build.contract(first, second, summed, atom.sums, atom=atom.name)
        stored = build.make(CutOp, [partial], shape_of(partial))
        total = build.reduce("sum", [stored], [0])[0]
        return build.cast(total, dtype_of(op.results[0]))


@dataclass(frozen=True)
class ChooseAtoms(ProgramPass):
    """Give each `ftensor.contract` the fastest atom that takes it, or spell it as a plain sum.

    Operands of tiles go through memory. With few rows the other operand is streamed, and may be
    computed on its way. With few tiles the summed axis is cut in parts, which are added in order.
    A product that is read in chunks of its columns becomes several, if those fuse better.
    `portable` keeps to `mma.sync`, which every GPU has.
    """

    name = "choose-atoms"
    level = "tensor"
    portable: bool = False

    def run(self, program: ProgramOp) -> None:
        if any(isinstance(op, ContractOp) for op in program.block.ops) and not is_segmented(
            program
        ):
            chooser = _Chooser(program, self.portable)
            sweep(program, Rules(program, {ContractOp: [chooser.rule]}), revisit=False)
            split_chunked_products(program)
            pick_by_masks(program)
