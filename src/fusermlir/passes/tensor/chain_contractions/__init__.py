"""Joins two products, and all that lies between them, so that the first's is never stored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, cast

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.names import Names
from fusermlir.analysis.products import MAKERS
from fusermlir.analysis.products.chains import (
    FEW_ROWS,
    FEWEST_KEYS,
    LONG_CHAIN,
    WIDEST_HEAD,
    Links,
    best_parts,
    parts_to_stream,
    steppings,
)
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.matching import arguments_of, behind, constant_of
from fusermlir.dialects import tensor
from fusermlir.dialects.atoms import MatrixAtom, best_atom
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import ChainOp, ContractOp
from fusermlir.dialects.tensor.builder import Builder, joint_shape
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import ONE, ZERO, Expr, Index, at_least, dense_strides, dot, product
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.editing.ordering import put_in_order
from fusermlir.passes.editing.rules import erase_unused, is_segmented, view_base
from fusermlir.passes.remarks import remark
from fusermlir.passes.tensor.chain_contractions.parts import in_parts
from fusermlir.passes.tensor.chain_contractions.scores import (
    Cuts,
    Place,
    Scores,
    Unchained,
    is_pointwise,
    own_index,
    stored_base,
)
from fusermlir.passes.tensor.chain_contractions.softmax import ROWS_PICKED, Softmax, is_normalised
from fusermlir.passes.tensor.chain_contractions.sums import Dots, Summer, is_sum
from fusermlir.scalars.dtypes import DType

CHAINED = "chained to the product before it, whose result is never stored"
_MOST_DOTS = 3
_SCALES = 2.0**-20, 2.0**20


def _is_product(op: object) -> bool:
    """Of two tensors of 16-bit floats, and summed over their last axis."""
    if isinstance(op, tensor.LibraryOp):
        plain = op.function.data == "matmul" and all(len(shape_of(v)) > 1 for v in op.operands)
    else:
        plain = isinstance(op, ContractOp) and op.axes.data == (len(op.domain) - 1,) and not op.atom
    halves = ({DType.BF16}, {DType.F16})
    return plain and isinstance(op, Operation) and set(map(dtype_of, op.operands)) in halves


def _only_rounds(value: SSAValue) -> bool:
    sources = arguments_of(value, "round_to_bf16") or arguments_of(value, "cast") or ()
    return bool(sources) and {dtype_of(value), dtype_of(sources[0])} <= {DType.F32, DType.BF16}


def _depth(op: Operation) -> Expr:
    return shape_of(op.operands[0])[-1]


def _factors(op: Operation, build: Builder) -> list[SSAValue]:
    """As a contraction has them."""
    if isinstance(op, tensor.LibraryOp):
        op = build.matmul(op.operands[0], op.operands[1], DType.F32).owner  # type: ignore[assignment]
    return list(op.operands)


def _fills_tiles(scores: SSAValue) -> bool:
    """Whether a kernel of their own could compute them, should the chain's not write them."""
    dots = (op for op in behind(scores, lambda _: True) if isinstance(op, tensor.DotOp))
    sides = (zip(*map(shape_of, dot.operands), strict=True) for dot in dots)
    spans = ({(a is ONE, b is ONE) for a, b in axes} for axes in sides)
    return all({(True, False), (False, True)} <= each for each in spans)


class _Chainer:
    """Of one second product. Its new axes are the others, the values' columns, and the keys."""

    def __init__(self, op: Operation, whole: _Program) -> None:
        self._op, self._whole, self._sizes, self._build = op, whole, whole.sizes, Builder(op)

    def run(self, side: int) -> None:
        factors = _factors(self._op, self._build)
        given, values = factors[side], factors[1 - side]
        shapes = list(enumerate(zip(shape_of(given), shape_of(values), strict=True)))
        columns = [axis for axis, (own, other) in shapes if own is ONE and other is not ONE]
        if len(columns) != 1 or not self._is_narrow(shape_of(values)[columns[0]]):
            raise Unchained(f"the second has more than {WIDEST_HEAD} columns, or only one")
        *others, keys = (axis for axis, _ in shapes if axis != columns[0])
        order = [*others, *columns, keys]
        self._domain = tuple(shape_of(values if a in columns else given)[a] for a in order)
        if not self._sizes.at_least(self._domain[-1], FEWEST_KEYS):
            raise Unchained(f"the second sums fewer than {FEWEST_KEYS} elements")
        if not self._sizes.at_least(product(self._domain), 1):
            raise Unchained("they are empty")
        own = own_index(self._domain)
        ranges = ((str(i), n) for i, n in zip(own, self._domain, strict=True) if i is not ZERO)
        self._facts, self._keys = self._sizes.facts.with_ranges(ranges), str(own[-1])
        at = tuple(ZERO if a in columns else own[order.index(a)] for a in range(len(order)))
        result = self._chain(Place(given, at), values, order)
        result = self._build.permute(result, [order.index(axis) for axis in range(keys)])
        old = self._op.results[0]
        old.replace_all_uses_with(self._build.cast(result, dtype_of(old)))

    def _is_narrow(self, extent: Expr) -> bool:
        return not self._sizes.at_least(extent, WIDEST_HEAD + 1)

    def _chain(self, given: Place, values: SSAValue, order: list[int]) -> SSAValue:
        softmax = Softmax(self._facts, self._keys) if is_normalised(given.value) else None
        weights: list[tuple[str, Place]] = []
        scale = None
        if softmax is None:
            given, scale = self._unscaled(given)
        else:
            softmax.take_apart(given)
            given, weights = softmax.scores, softmax.weights
            self._check_statistics(softmax, [values, *(place.value for _, place in weights)])
            moved = self._moved_rows(softmax, order)
        firsts = self._first_products([given, *(place for _, place in weights)])
        atom = self._atom([*firsts], values)
        build, domain = self._build, self._domain
        dots: dict[SSAValue, SSAValue] = {op.results[0]: self._dot(op, atom) for op in firsts}
        scores = Scores(dots, build, self._sizes, self._whole.cuts)
        stored = self._whole.cuts.in_memory(build.permute(values, order), build)

        def placed(place: Place) -> SSAValue:
            return self._placed(scores.copy(place.value), place.at, (*domain[:-2], ONE, domain[-1]))

        if softmax is None:
            state = [placed(given), stored]
            self._whole.computed |= scores.copies
            properties: dict[str, Any] = {
                "combiner": "sum",
                "axes": (len(order) - 1,),
                "atom": atom.name,
            }
            (sums,) = build.emit(ChainOp, state, [(DType.F32, domain[:-1])], **properties)
            along_rows = self._keys in next(iter(firsts.values())).at[-1].variables
            self._whole.dots.append(
                Dots(cast(Operation, sums.owner), dots, -1 if along_rows else -2)
            )
            return build("mul", sums, build.constant(scale, sums)) if scale else sums
        weight = build.full(1, DType.F32)
        for function, place in reversed(weights):
            weight = self._applied(function, weight, placed(place))
        state = [placed(given), stored, weight]
        sums, statistics, beside = in_parts(state, self._parts(stored), atom, build)
        known = self._meanings(softmax, *beside)
        if softmax.masked_factors:  # a row that is hidden whole stays 0, even if these are NaN
            is_hidden = build("eq", sums, build.constant(0, sums))
            sums = build(
                "where", is_hidden, sums, self._scaled(sums, softmax.masked_factors, known)
            )
        sums = self._scaled(sums, softmax.factors, known)
        for old, new in self._meanings(softmax, *statistics).items():
            if moved:
                old.replace_all_uses_with(self._placed(new, moved, shape_of(old)))
            else:
                old.replace_all_uses_with(build.make(tensor.ReshapeOp, [new], shape_of(old)))
        return sums

    def _unscaled(self, given: Place) -> tuple[Place, float | None]:
        """A constant factor can wait for the sums, if the rounding before has range to spare."""
        place = given
        while isinstance(place.value.owner, tensor.ViewOp) or _only_rounds(place.value):
            (place,) = place.operands(self._facts)
        if arguments_of(place.value, "mul"):
            scores, factor = place.operands(self._facts)
            number = constant_of(factor.value)
            is_wide = dtype_of(given.value) is DType.BF16
            if is_wide and isinstance(number, float) and _SCALES[0] < abs(number) < _SCALES[1]:
                return scores, number
        return given, None

    def _scaled(
        self, sums: SSAValue, factors: list[tuple[str, Place]], known: dict[SSAValue, SSAValue]
    ) -> SSAValue:
        for function, factor in reversed(factors):
            sums = self._applied(function, sums, self._of_rows(factor, known))
        return sums

    def _of_rows(self, factor: Place, known: dict[SSAValue, SSAValue]) -> SSAValue:
        """A factor that is the same for all keys, from the chain's own statistics."""
        value, op = factor.value, factor.value.owner
        if value in known:
            return known[value]
        if not any(source.value in known for source in factor.sources(self._facts)):
            row = tuple(i.substitute({self._keys: ZERO}) for i in factor.at)
            return self._placed(value, row, (*self._domain[:-2], ONE))
        operands = [self._of_rows(each, known) for each in factor.operands(self._facts)]
        if not isinstance(op, tensor.MapOp):
            return operands[0]
        shape, function = joint_shape(operands), op.function.data
        return self._build.make(tensor.MapOp, operands, shape, dtype_of(value), function=function)

    def _placed(self, value: SSAValue, at: Index, shape: Index) -> SSAValue:
        return self._build.make(tensor.RemapOp, [value], shape, index=at) if at else value

    def _applied(self, function: str, value: SSAValue, factor: SSAValue) -> SSAValue:
        build = self._build
        if function in ("if", "unless"):
            choices = (value, build.constant(0, value))
            return build("where", factor, *choices[:: 1 if function == "if" else -1])
        factor = build.cast(factor, DType.F32)
        return build("mul", value, build("reciprocal", factor) if function == "div" else factor)

    def _first_products(self, places: list[Place]) -> dict[Operation, Place]:
        """Those of which one operand stays the same from key to key."""
        found: dict[Place, Operation] = {}
        for source in (each for place in places for each in place.sources(self._facts)):
            op = source.value.owner
            if isinstance(op, Operation) and _is_product(op) and self._is_narrow(_depth(op)):
                spans = (
                    zip(source.at, shape_of(v), strict=False) for v in _factors(op, self._build)
                )
                moves = [
                    any(self._keys in i.variables and n is not ONE for i, n in s) for s in spans
                ]
                if moves.count(True) == 1 and tensor_of(source.value).numel is self._points():
                    found[source] = op
        if not 0 < len(set(found.values())) == len(found) <= _MOST_DOTS:
            raise Unchained(
                f"no first product, of up to {WIDEST_HEAD} terms, lines up with the second"
            )
        return {op: place for place, op in found.items()}

    def _points(self) -> Expr:
        return product((*self._domain[:-2], self._domain[-1]))

    def _atom(self, firsts: list[Operation], values: SSAValue) -> MatrixAtom:
        peek, target, dtype = self._sizes.peek, self._whole.target, dtype_of(values)
        if any(dtype_of(op.operands[0]) is not dtype for op in firsts):
            raise Unchained("their operands differ in dtype")
        long = self._sizes.at_least(self._domain[-1], LONG_CHAIN) and not self._whole.portable
        atom = best_atom(dtype, dtype, target, tiles=long)
        depths, width = tuple(peek(_depth(op)) for op in firsts), peek(self._domain[-2])
        for extent in (*map(_depth, firsts), self._domain[-2]):  # its tiles are of a fixed width
            self._sizes.holds(at_least(-(-peek(extent) // 16) * 16, extent))
        read = {stored_base(v) for op in firsts for v in op.operands}
        own = () if len(firsts) > 1 and stored_base(values) in read else (width,)
        links = Links(1, 1, depths, (*depths, *own), (width,))
        if atom is None or not any(steppings(links, atom, target)):
            raise Unchained("shared memory cannot hold their tiles")
        return atom

    def _dot(self, op: Operation, atom: MatrixAtom) -> SSAValue:
        build = self._build
        operands = [self._whole.cuts.in_memory(factor, build) for factor in _factors(op, build)]
        along, shape = self._whole.root_for(_depth(op)), shape_of(op.results[0])
        return build.make(tensor.DotOp, operands, shape, DType.F32, atom=atom.name, along=along)

    def _parts(self, values: SSAValue) -> int:
        """Rows that share their values share a block."""
        capped, (*rows, width, keys) = self._sizes.capped, self._domain
        heads = self._sizes.peek(tensor_of(view_base(values)).numel) // self._sizes.peek(
            width * keys
        )
        target, points = self._whole.target, product(rows)
        if self._sizes.at_least(points, 128 * target.sms):
            return 1
        count = capped(points, 128 * target.sms) if points.terms else points.offset
        heads = min(max(heads, 1), count)
        length = capped(keys, 1 << 20) // 2 if keys.terms else keys.offset
        rows_each = -(-count // heads)
        if rows_each <= FEW_ROWS:
            parts = parts_to_stream(heads, length, self._sizes.peek(width), target)
        else:
            parts = best_parts(heads * -(-rows_each // 128), length, target)
        return parts if self._sizes.at_least(keys, parts * FEWEST_KEYS) else 1

    def _check_statistics(self, softmax: Softmax, operands: list[SSAValue]) -> None:
        peak, keys = softmax.maximum, self._domain[-1]
        whole = self._sizes.same(product(peak.domain), self._points())
        whole = whole and self._sizes.same(product(peak.domain[a] for a in peak.axes.data), keys)
        if not whole:
            raise Unchained(ROWS_PICKED)
        if any(peak in behind(value, lambda op: True) for value in operands):
            raise Unchained("the second product's other operand follows from the softmax")

    def _moved_rows(self, softmax: Softmax, order: list[int]) -> Index | None:
        """Where the chain has each of the softmax's statistics, unless in the same order."""
        peak, rows = softmax.maximum, self._domain[:-2]
        kept = [i for axis, i in enumerate(softmax.scores.at) if axis not in peak.axes.data]
        theirs = dot(kept, dense_strides(shape_of(peak.results[0])))
        if self._facts.same(theirs, dot(own_index(rows), dense_strides(rows))):
            return None
        start = softmax.start_of_row()
        return (*(start[axis] for axis in order[:-2]), ZERO)

    def _meanings(
        self, softmax: Softmax, peak: SSAValue, total: SSAValue
    ) -> dict[SSAValue, SSAValue]:
        """What stands for each of the softmax's reductions. A row of -inf had a sum of NaN."""
        build = self._build
        if not softmax.is_guarded:
            is_masked = build("eq", peak, build.constant(-math.inf, peak))
            total = build("where", is_masked, build.constant(math.nan, peak), total)
        return {softmax.maximum.results[0]: peak} | {op.results[0]: total for op in softmax.totals}


class _Program:
    def __init__(self, program: ProgramOp, portable: bool) -> None:
        self.sizes, self.target, self.portable = Sizes(program), program.target.data, portable
        self._block, self._names = program.block, Names(self.sizes.symbols)
        self.cuts = Cuts()
        self.computed: dict[SSAValue, SSAValue] = {}  # by chains without a softmax
        self.dots: list[Dots] = []  # of those
        self._roots: dict[Expr, str] = {}
        self.deferred: list[Operation] = []

    def root_for(self, depth: Expr) -> str:
        if depth not in self._roots:
            self._roots[depth] = self._names.fresh("head")
        return self._roots[depth]

    def sum_scores(self) -> None:
        for op in list(filter(is_sum, self._block.ops)) if self.dots else ():
            try:
                Summer(op, self.sizes, self.target, self.cuts).run(self.dots)
            except Unchained as reason:
                remark(op, f"it reads scores from memory: {reason}")
        put_in_order(self._block)

    def store_what_is_read(self) -> None:
        """A chain writes scores that have other readers, such as a whole bias's gradient."""
        chains = (op for op in self._block.ops if isinstance(op, ChainOp))
        earlier = {op for chain in chains for op in behind(chain.operands[0], lambda _: True)}
        for old, new in self.computed.items():
            readers = [use.operation for use in old.uses]
            others = [op for op in readers if not op.results or op.results[0] not in self.computed]
            if others and old.owner not in earlier and _fills_tiles(new):
                build = Builder(others[0])
                casts = others[0].results and arguments_of(others[0].results[0], "cast")
                narrows = casts and dtype_of(others[0].results[0]).is_narrow
                is_wide = not dtype_of(old).is_narrow  # or its own rounding would be lost
                wanted = others[0].results[0] if narrows and is_wide and not others[1:] else old
                stored = self.cuts.of(build.cast(new, dtype_of(wanted)), build)
                wanted.replace_all_uses_with(stored)
        put_in_order(self._block)

    def chain(self, op: Operation) -> bool:
        """Whether it was looked at, and so may have left ops that nothing uses."""

        def passes(each: Operation) -> bool:
            return is_pointwise(each) or isinstance(each, tensor.ReduceOp)

        sides = [n for n, v in enumerate(op.operands) if any(map(_is_product, behind(v, passes)))]
        reasons = []
        for side in sides:
            try:
                _Chainer(op, self).run(side)
            except Unchained as reason:
                reasons.append(reason)
                continue
            remark(op, CHAINED)
            put_in_order(self._block)  # the readers of a softmax's statistics wait for it
            return True
        if reasons and op not in self.deferred:  # a later chain may give the statistics it reads
            self.deferred.append(op)
        elif reasons:
            remark(op, f"not chained to the product before it: {reasons[0]}")
        return bool(reasons)


@dataclass(frozen=True)
class ChainContractions(ProgramPass):
    """Join a product, a pointwise function of its scores, perhaps a softmax, and a second product.

    The first becomes `ftensor.dot` and the second `ftensor.chain`. What scales whole rows, as the
    softmax's sum does, moves after them. `attention` is the setting of that name, and `portable`
    keeps to `mma.sync`.
    """

    name = "chain-contractions"
    level = "tensor"
    attention: str = MAKERS[0]
    portable: bool = False

    def __post_init__(self) -> None:
        self.expect_among("attention", MAKERS)

    def run(self, program: ProgramOp) -> None:
        products = list(filter(_is_product, program.block.ops))
        if self.attention != "library" and products[1:] and not is_segmented(program):
            whole = _Program(program, self.portable)
            if [op for op in products if whole.chain(op)]:
                for op in whole.deferred:
                    whole.chain(op)
                erase_unused(program.block.ops)
                whole.sum_scores()
                erase_unused(program.block.ops)
                whole.store_what_is_read()
                erase_unused(program.block.ops)
