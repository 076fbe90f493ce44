"""Sums scores that chains compute, as a bias's gradient does, without storing them.

Each sum becomes a chain whose values are one column of ones.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.products.chains import Links, steppings
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.matching import behind
from fusermlir.dialects import tensor
from fusermlir.dialects.atoms import ATOMS
from fusermlir.dialects.target import Target
from fusermlir.dialects.tensor import coordinate
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tensor.movement import regroup
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import ONE, ZERO, Expr, Index, ceil_div, const, product
from fusermlir.passes.tensor.chain_contractions.scores import (
    Cuts,
    Place,
    Scores,
    Unchained,
    is_pointwise,
    own_index,
)
from fusermlir.scalars.dtypes import DType

_TILE = 64  # rows, and keys
_BLOCKS = 4  # for each multiprocessor, that even out its work


class Dots(NamedTuple):
    """A chain, what stands for each first product in it, and their axis that it steps along."""

    op: Operation
    of: dict[SSAValue, SSAValue]
    keys: int  # from the end


def _sums_diagonals(op: Operation) -> bool:
    """Whether it adds the element at `[..., i, j]` to the one at `[..., j - i + rows - 1]`."""
    if not isinstance(op, tensor.ScatterOp) or not op.accumulate.data or op.by or op.indices[1:]:
        return False
    shape, index = shape_of(op.updates), op.indices[0].owner
    if len(shape) < 2 or not isinstance(index, tensor.IndexOp) or op.axes.data[-1] != -1:
        return False
    *batch, i, j = map(coordinate, range(len(shape)))
    kept = list(op.axes.data[:-1])
    fits = shape_of(op.base) == (*(shape[a] for a in kept), shape[-2] + shape[-1] - 1)
    in_order = kept == [a for a in range(len(batch)) if a in kept]
    return fits and in_order and index.value.data is j - i + shape[-2] - 1


def is_sum(op: Operation) -> bool:
    is_reduced = isinstance(op, tensor.ReduceOp) and op.combiner.data == "sum"
    return (is_reduced or _sums_diagonals(op)) and dtype_of(op.results[0]) is DType.F32


class Summer:
    """Of one op for which `is_sum` holds."""

    def __init__(self, op: Operation, sizes: Sizes, target: Target, cuts: Cuts) -> None:
        self._op, self._sizes, self._target, self._cuts = op, sizes, target, cuts
        self._terms, self._shape = op.operands[0], shape_of(op.operands[0])

    def run(self, chains: Sequence[Dots]) -> None:
        """Two dots at least, as any softmax's backward has. One alone is an ordinary product."""
        op, known = self._op, {value for each in chains for value in each.of}
        products = {r for each in behind(self._terms, is_pointwise) for r in each.results} & known
        first = next((each for each in chains if not products.isdisjoint(each.of)), chains[0])
        chains = [each for each in chains if products <= each.of.keys()]
        if len(products) < 2 or not chains:
            return
        self._sides = self._find_sides(products)
        # What a chain waits for goes ahead of them all, so that twins can still share a kernel.
        self._is_awaited = any(op in behind(each.op.operands[0], is_pointwise) for each in chains)
        self._build = Builder(first.op if self._is_awaited else op)
        self._dots = {value: dot for value, dot in chains[0].of.items() if value in products}
        if isinstance(op, tensor.ScatterOp):
            made = self._build("add", op.base, self._diagonals(op))
        else:
            assert isinstance(op, tensor.ReduceOp)
            made = self._reduced(op.axes.data, chains)
        op.results[0].replace_all_uses_with(made)

    def _find_sides(self, products: Collection[SSAValue]) -> Sequence[int]:
        """The axes of the terms along which the products' rows and columns run."""
        own, count = own_index(self._shape), product(self._shape)
        ranges = ((str(i), n) for i, n in zip(own, self._shape, strict=True) if i is not ZERO)
        sources = Place(self._terms, own).sources(self._sizes.facts.with_ranges(ranges))
        places = [place for place in sources if place.value in products]
        (sides, *others) = {place.at[-2:] for place in places}
        whole = all(tensor_of(value).numel is count for value in products)
        if others or not whole or len(places) > len(products) or not {*own} - {ZERO} >= {*sides}:
            raise Unchained("its terms do not lie as the scores do")
        return [own.index(i) for i in sides]

    def _reduced(self, axes: Sequence[int], chains: list[Dots]) -> SSAValue:
        build, shape = self._build, self._shape
        stepped = [each for each in chains if self._sides[each.keys] in axes]
        if not stepped and set(axes).isdisjoint(self._sides):
            kept = [a for a in range(len(shape)) if a not in (*axes, *self._sides)]
            order = [*kept, *sorted(self._sides)]
            sums = self._over_batch(axes, order)
            return build.permute(sums, [order.index(a) for a in sorted(order)])
        along = self._sides[stepped[0].keys] if stepped else max({*axes} & {*self._sides})
        others = [a for a in range(len(shape)) if a != along]
        self._dots = {value: (stepped or chains)[0].of[value] for value in self._dots}
        terms = build.permute(self._copy(self._dots), [*others, along])
        sums = self._last_axis(terms, is_final=self._is_awaited)
        return self._sum(sums, [n for n, a in enumerate(others) if a in axes])

    def _copy(self, dots: dict[SSAValue, SSAValue]) -> SSAValue:
        return Scores(dots, self._build, self._sizes, self._cuts).copy(self._terms)

    def _sum(self, value: SSAValue, axes: Sequence[int]) -> SSAValue:
        return self._build.reduce("sum", [value], axes)[0] if axes else value

    def _last_axis(self, terms: SSAValue, *, is_final: bool = False) -> SSAValue:
        """What follows a final sum may join its kernel."""
        build, (*kept, summed) = self._build, shape_of(terms)
        atom = ATOMS[self._dot.atom.data]
        terms = build.make(tensor.ReshapeOp, [terms], (*kept, ONE, summed))
        state = [terms, build.full(1, atom.b, (ONE,) * (len(kept) + 2))]
        options = {"combiner": "sum", "axes": (len(kept) + 1,), "atom": atom.name}
        sums = build.make(tensor.ChainOp, state, (*kept, ONE), DType.F32, **options)
        return build.make(
            tensor.ReshapeOp, [sums if is_final else self._cuts.of(sums, build)], kept
        )

    @property
    def _dot(self) -> tensor.DotOp:
        dot = next(iter(self._dots.values())).owner
        assert isinstance(dot, tensor.DotOp)
        return dot

    def _check_room(self) -> None:
        dots = (dot.owner for dot in self._dots.values())
        depths = tuple(self._sizes.peek(dot.depth) for dot in dots if isinstance(dot, tensor.DotOp))
        links = Links(1, 1, depths, depths, (_TILE,), keeps_rows=False)
        if not any(steppings(links, ATOMS[self._dot.atom.data], self._target)):
            raise Unchained("shared memory cannot hold the tiles")

    def _parts(self, count: Expr, kept: Index) -> Expr:
        """Of the `count` matrices that are summed, so that there are blocks enough."""
        blocks = product((*kept[:-2], *(ceil_div(n, _TILE) for n in kept[-2:])))
        whole = self._sizes.facts.divisor(count)
        most = min(_BLOCKS * self._target.sms // self._sizes.peek(blocks), whole // 2)
        return const(max((n for n in range(1, most + 1) if not whole % n), default=1))

    def _over_batch(self, axes: Sequence[int], kept: Sequence[int]) -> SSAValue:
        summed, shape = (tuple(self._shape[a] for a in each) for each in (axes, kept))
        if (count := product(summed)) is ONE:
            raise Unchained("nothing is summed")
        self._check_room()
        parts = self._parts(count, shape)
        domain = (parts, *shape, self._sizes.facts.simplify(count // parts))
        part, *at, step = own_index(domain)
        picked = regroup((step * parts + part,), (count,), summed)
        index = dict(zip((*axes, *kept), (*picked, *at), strict=True))
        terms = self._remap(self._copy(self._dots), domain, [index[a] for a in sorted(index)])
        return self._sum(self._last_axis(terms, is_final=parts is ONE), [0])

    def _remap(self, value: SSAValue, shape: Index, index: Sequence[Expr]) -> SSAValue:
        return self._build.make(tensor.RemapOp, [value], shape, index=tuple(index))

    def _padded(self, value: SSAValue, axis: int, before: Expr, extent: Expr) -> SSAValue:
        shape, fill = list(shape_of(value)), self._build.constant(0, value)
        offsets, shape[axis] = [ZERO] * len(shape), extent
        offsets[axis] = before
        return self._build.make(tensor.PadOp, [value, fill], shape, before=tuple(offsets))

    def _diagonals(self, op: tensor.ScatterOp) -> SSAValue:
        """First into a band of rows, which is all of them if that is no larger than an operand."""
        *batch, rows, keys = self._shape
        kept, peek = op.axes.data[:-1], self._sizes.peek
        summed = [axis for axis in range(len(batch)) if axis not in kept]
        if list(self._sides) != [len(batch), len(batch) + 1]:
            raise Unchained("its terms are turned")
        count = product(batch[a] for a in summed)
        if count is not ONE and 2 * peek(rows) <= peek(count * self._dot.depth):
            band = self._over_batch(summed, [*kept, *self._sides])
        elif self._sizes.at_least(rows, _TILE + 1):
            band = self._sum(self._band(), summed)
        else:
            raise Unchained("they are no more than a band")
        *heads, height, width = shape_of(band)
        domain = (*heads, height, rows + keys - 1)
        *at, row, diagonal = own_index(domain)
        wider = self._padded(band, -1, height, width + 2 * height)
        first = height + (width - keys) - (rows - 1)
        return self._sum(self._remap(wider, domain, [*at, row, first + diagonal + row]), [len(at)])

    def _band(self) -> SSAValue:
        """The sum of all tiles of rows, each moved left by as much as it is down."""
        build, (*batch, rows, keys) = self._build, self._shape
        self._check_room()
        tiles = self._sizes.facts.simplify(ceil_div(rows, _TILE))
        lead = (tiles - 1) * _TILE
        spans = (ZERO, tiles * _TILE), (lead, keys + 2 * lead)
        terms = self._copy({old: self._widened(dot, spans) for old, dot in self._dots.items()})
        for axis, span in zip((-2, -1), spans, strict=True):
            terms = self._padded(terms, axis, *span)
        domain = (product(batch), const(_TILE), lead + keys, tiles)
        head, row, key, tile = own_index(domain)
        at = *regroup((head,), domain[:1], tuple(batch)), tile * _TILE + row, tile * _TILE + key
        band = self._last_axis(self._remap(terms, domain, at))
        return build.make(tensor.ReshapeOp, [band], (*batch, *domain[1:3]))

    def _widened(self, value: SSAValue, spans: Sequence[tuple[Expr, Expr]]) -> SSAValue:
        """A dot as part of a larger one, whose tiles can be read where a band reaches outside."""
        build, dot, (*batch, _, _) = self._build, value.owner, shape_of(value)
        assert isinstance(dot, tensor.DotOp)
        operands = []
        for operand in dot.operands:
            side = int(shape_of(operand)[-3] is ONE)
            wider = self._padded(operand, side - 3, *spans[side])
            operands.append(self._cuts.of(wider, build))
        shape = (*batch, *(extent for _, extent in spans))
        options = {"atom": dot.atom.data, "along": dot.along.data}
        whole = build.make(tensor.DotOp, operands, shape, DType.F32, **options)
        return build.slice(whole, [*[ZERO] * len(batch), *(n for n, _ in spans)], shape_of(value))
