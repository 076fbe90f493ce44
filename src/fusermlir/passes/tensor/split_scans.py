"""Spreads a long scan over the whole GPU, where its rows alone would leave most of it idle."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from xdsl.ir import SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.target import SECTOR, WARP
from fusermlir.dialects.tensor import PadOp, ReshapeOp, ScanOp, coordinate
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, with_axis
from fusermlir.index import ONE, ZERO, Expr, Index, ceil_div, const, equal, product
from fusermlir.passes.editing.rules import Replacement, Rules, TensorPass, sweep
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.effort import is_dear

_LEAST_CHUNKS = 6  # a block does this many in less time than two more launches take
_LONG_AT_RUN_TIME = 1 << 24  # elements


def _in_chunks(op: ScanOp, chunk: int, sizes: Sizes, build: Builder) -> list[SSAValue]:
    axis, domain, combiner = op.axes.data[0], op.domain, COMBINERS[op.combiner.data]
    identity, origin = combiner.identity(dtype_of(op.operands[0])), (ZERO,) * len(domain)
    whole = sizes.holds(equal(domain[axis] % chunk, 0))
    count = sizes.facts.simplify(ceil_div(domain[axis], chunk))
    padded = domain if whole else with_axis(domain, axis, count * chunk)

    def moved(state: Sequence[SSAValue], shift: Expr, shape: Index) -> list[SSAValue]:
        before = with_axis(origin, axis, shift)
        return [
            build.make(PadOp, [value, build.constant(fill, value)], shape, before=before)
            for value, fill in zip(state, identity, strict=True)
        ]

    state = [build.stretch(value, domain) for value in op.operands]
    state = state if whole else moved(state, ZERO, padded)
    state = [
        build.make(ReshapeOp, [v], with_axis(domain, axis, count, const(chunk))) for v in state
    ]
    totals = build.scan(op.combiner.data, build.reduce(op.combiner.data, state, [axis + 1]), axis)
    earlier = [
        build.make(ReshapeOp, [value], with_axis(domain, axis, count, ONE))
        for value in moved(totals, ONE, with_axis(domain, axis, count))
    ]
    # What came before goes into each chunk's first element, so no kernel scans before it is known.
    place = build.index(
        coordinate(axis + 1), with_axis((ONE,) * len(domain), axis, ONE, const(chunk))
    )
    is_first = build("eq", place, build.constant(0, place))
    pairs = zip(combiner.merge(build, earlier, state), state, strict=True)
    merged = build.scan(
        op.combiner.data, [build("where", is_first, *pair) for pair in pairs], axis + 1
    )
    flat = [build.make(ReshapeOp, [value], padded) for value in merged]
    return flat if whole else [build.slice(value, origin, domain) for value in flat]


def _suits_grid(op: ScanOp, layouts: Layouts, sizes: Sizes) -> bool:
    """A grid has few warps, and one that is cut for a range of lengths leaves blocks idle."""
    (axis,), result = op.axes.data, op.results[0]
    if layouts.innermost(result) != axis or is_dear(op.combiner.data, dtype_of(result)):
        return False
    return not op.domain[axis].terms or sizes.at_least(op.domain[axis], _LONG_AT_RUN_TIME)


@dataclass(frozen=True)
class SplitScans(TensorPass):
    """Scan a few long lines in chunks: each chunk's total, a scan of those, and then each chunk.

    That reads the data twice, so a scan with enough rows to fill the GPU is left alone. Without
    `innermost`, so is one along memory that a cooperative grid scans faster, reading it once.
    """

    name = "split-scans"
    chunk: int = 8192
    innermost: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self.expect(self.chunk >= 2, "chunk", "at least 2")

    def run_on(self, program: ProgramOp) -> None:
        if any(isinstance(op, ScanOp) for op in program.block.ops):
            sizes, ops = Sizes(program), list(program.block.ops)
            layouts, scans = Layouts(ops, sizes), (op for op in ops if isinstance(op, ScanOp))
            spared = {op for op in scans if not self.innermost and _suits_grid(op, layouts, sizes)}
            rule = partial(self._split, sizes, program.target.data.sms, spared)
            sweep(program, Rules(program, {ScanOp: [rule]}), revisit=False)

    def _split(
        self, sizes: Sizes, sms: int, spared: set[ScanOp], op: ScanOp, build: Builder
    ) -> Replacement:
        axis = op.axes.data[0]
        rows, chunk = product(with_axis(op.domain, axis)), self.chunk
        if (beside := product(op.domain[axis + 1 :])) is not ONE:  # a block takes several columns
            columns = 1 << max(sizes.capped(beside, WARP), 1).bit_length() - 1
            chunk = max(chunk // columns, 2)
            rows = rows // min(columns, max(SECTOR // dtype_of(op.operands[0]).itemsize, 1))
        if op in spared or not sizes.at_least(op.domain[axis], _LEAST_CHUNKS * chunk):
            return None
        return None if sizes.at_least(rows, sms // 2) else _in_chunks(op, chunk, sizes, build)
