"""Has a kernel before a chain find, for each tile of rows, the keys that a mask of data leaves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.analysis.products.chains import FEW_ROWS, LONG_CHAIN
from fusermlir.analysis.products.sides import varies_along
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.iter_domain import extent_of
from fusermlir.dialects.types import buffer_type, scalar_type
from fusermlir.index import Expr, ceil_div, const, minimum
from fusermlir.passes.iter_domain.schedule_chains.links import Chain
from fusermlir.passes.iter_domain.schedule_products.axes import at
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, StageEmitter, prune
from fusermlir.scalars.dtypes import DType

_MOST_KEYS = 1 << 30
_FEWEST_KEYS = 512  # with fewer, the table takes longer than what it could skip
_STREAMED = 16 << 20  # bytes; half of them take as long as the table, however short the parts
_FEWEST_USES = 2  # of each element of the mask

Test = tuple[SSAValue, bool]  # a bool, and what it is where a point counts


class Table:
    """The first key that counts, and the one after the last."""

    def __init__(
        self, structure: Structure, chain: Chain, tests: Sequence[Test], rows: int
    ) -> None:
        self._structure, self._key, self._rows = structure, chain.keys[0], rows
        self._tests = [test for test in tests if self._key in varies_along(test[:1])]
        self._spanned = varies_along(value for value, _ in self._tests)
        self._batch = [root for root in chain.batch if root in self._spanned]
        self._row = next((r for r in chain.rows if r in self._spanned and not chain.rows[1:]), None)
        self._chain = chain
        # The closer this is, the likelier an offset from a key is known to fit 32 bits.
        self._past_the_last = extent_of(self._key).constant or _MOST_KEYS

    def pays(self) -> bool:
        chain, sizes, extent = self._chain, self._structure.sizes, self._structure.extent
        others = [root for root in (*chain.batch, *chain.rows) if root not in self._spanned]
        return (
            bool(self._tests)
            and not chain.keys[1:]
            and sizes.at_least(extent(others), _FEWEST_USES)
            and (sizes.at_least(extent(chain.keys), _FEWEST_KEYS) or self._streams())
            and not sizes.at_least(extent(chain.keys), _MOST_KEYS)
        )

    def _streams(self) -> bool:
        """Whether it reads a large cache for few rows, which decoding does in short parts."""
        structure, chain = self._structure, self._chain
        rows, keys = (structure.sizes.peek(structure.extent(x)) for x in (chain.rows, chain.keys))
        return rows < FEW_ROWS and keys >= LONG_CHAIN and structure.moved_bytes() >= _STREAMED

    def make(self) -> None:
        """While the chain's kernel is still unscheduled."""
        kernel, copies = self._structure.kernel, dict[SSAValue, SSAValue]()
        assert kernel.parent is not None
        kernel.parent.insert_op_before(finder := kernel.clone(copies), kernel)
        schedule, stages = Schedule(finder, self._structure.sizes), finder.stages()
        kept = [copies[root] for root in self._batch]
        spanned = [copies[root] for root in self._structure.roots if root in self._spanned]
        if self._row is not None:
            row, count = copies[self._row], extent_of(self._row)
            tile = schedule.root(schedule.sizes.facts.simplify(ceil_div(count, self._rows)), "tile")
            inside = schedule.root(const(self._rows), "in_tile")
            nearest = minimum(at(tile) * self._rows + at(inside), count - 1)

            def tiled(axes: Sequence[SSAValue]) -> list[SSAValue]:
                return [
                    each for axis in axes for each in ((tile, inside) if axis is row else [axis])
                ]

            for stage in stages:
                stage.rewrite_expressions(lambda expr: expr.substitute({str(at(row)): nearest}))
                stage.move_to(schedule.nest(tiled(stage.axes)))
            kept, spanned = [*kept, tile], tiled(spanned)
        self._buffers = self._fill(schedule, copies, kept, spanned)
        for store in (stage for stage in stages if isinstance(stage, fiter.StoreOp)):
            Rewriter.erase_op(store)
        prune(finder)
        kernel.set(cut="a kernel before finds the keys that its mask leaves")

    def _fill(
        self,
        schedule: Schedule,
        copies: dict[SSAValue, SSAValue],
        kept: list[SSAValue],
        spanned: list[SSAValue],
    ) -> list[SSAValue]:
        finder, key, buffers = schedule.kernel, copies[self._key], []
        assert finder.parent is not None
        last = finder.stages()[-1]
        kind = [scalar_type(DType.I32)]
        index = schedule.add(fiter.IndexOp, [], spanned, last, kind, value=at(key))
        after = schedule.add(fiter.IndexOp, [], spanned, last, kind, value=at(key) + 1)
        emit = StageEmitter(schedule, after)
        tests = (copies[v] if truth else emit("bitwise_not", copies[v]) for v, truth in self._tests)
        counts = reduce(lambda a, b: emit("bitwise_and", a, b), tests)
        over = tuple(str(at(axis)) for axis in spanned if axis not in kept)
        for place, combiner, neutral in ((index, "min", self._past_the_last), (after, "max", 0)):
            operands = [counts, place.result, emit.constant(neutral, place.result)]
            chosen = schedule.add(fiter.MapOp, operands, spanned, last, kind, function="where")
            found = schedule.add(
                fiter.ReduceOp, chosen.results, spanned, last, combiner=combiner, over=over
            )
            memory = host.AllocOp.make((), [buffer_type(DType.I32, map(extent_of, kept))])
            finder.parent.insert_op_before(memory, finder)
            buffers.append(named(memory.result, f"{combiner}_key"))
            operands = [found.results[0], memory.result]
            schedule.add(fiter.StoreOp, operands, kept, last, index=tuple(map(at, kept)))
        return buffers

    def look_up(
        self, schedule: Schedule, block: SSAValue, row_tile: Expr, before: fiter.Stage
    ) -> list[SSAValue]:
        """A block's two bounds, as index variables."""
        index, found = (*map(at, self._batch), *[row_tile] * (self._row is not None)), []
        for buffer, name in zip(self._buffers, ("first_key", "end_key"), strict=True):
            load = schedule.add(fiter.LoadOp, [buffer], [block], before, index=index)
            lookup = schedule.add(
                fiter.LookupOp, load.results, [block], before, extent=const(self._past_the_last + 1)
            )
            emit = StageEmitter(schedule, lookup)  # so that it is known to be in range
            limits = (emit.constant(limit, load.result) for limit in (0, self._past_the_last))
            lookup.operands[0] = emit("clamp", load.result, *limits)
            found.append(named(lookup.result, schedule.names.fresh(name)))
        return found
