"""Spells matrix products as `ftensor.contract`, where they are to be generated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from xdsl.ir import OpResult, SSAValue

from fusermlir.analysis.products import MAKERS
from fusermlir.analysis.products.gain import Facts, Nature, judge
from fusermlir.analysis.products.tilings import FEW_ROWS, Extents
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.layouts import Layouts
from fusermlir.analysis.tensor.matching import arguments_of
from fusermlir.dialects import tensor
from fusermlir.dialects.atoms import best_atom
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tensor.contraction import summed_in
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of, tensor_type
from fusermlir.index import ONE, product
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.editing.rules import Replacement, Rules, is_segmented, sweep, view_base
from fusermlir.passes.remarks import remark
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.effort import instructions_of


def _facts(sizes: Sizes, value: SSAValue) -> Facts[SSAValue]:
    assert isinstance(value, OpResult)
    op, nature, effort, function = value.op, Nature.OTHER, 1.0, ""
    if isinstance(op, tensor.ViewOp | tensor.CatOp) or arguments_of(value, "cast"):
        nature = Nature.MOVES
    elif isinstance(op, tensor.MapOp):
        nature, function = Nature.COMPUTES, op.function.data
        effort = instructions_of(function, dtype_of(op.operands[-1]), dtype_of(value))
    elif isinstance(op, tensor.ReduceOp | tensor.GatherOp):
        nature = Nature.REDUCES
    readers = [use.operation for use in value.uses]
    users: list[SSAValue] = [result for reader in readers for result in reader.results]
    count, leaves = sizes.peek(tensor_of(value).numel), not all(r.results for r in readers)
    work = effort, function, sizes.peek(product(shape_of(value)[-1:]))
    return Facts(nature, count, dtype_of(value).itemsize, list(op.operands), users, leaves, *work)


def _spread(build: Builder, scale: SSAValue, axis: int) -> SSAValue | None:
    """A scale for the whole or for each row (`axis` 0) or column, as the product's sees it."""
    shape = shape_of(scale)
    if len(shape) == 2 and shape[1 - axis] is not ONE:
        return None
    wide = build.cast(scale, DType.F32)
    if len(shape) != 1:
        return wide
    return build.broadcast(wide, [axis], (shape[0], ONE)[:: 1 - 2 * axis])


def _is_widened(op: tensor.LibraryOp) -> bool:
    """Whether both factors were one kind of 16-bit float, whose products are exact in float32."""
    sources = [arguments_of(view_base(factor), "cast") for factor in op.inputs[:2]]
    narrow = {dtype_of(each[0]) if each else None for each in sources}
    return dtype_of(op.inputs[0]) is DType.F32 and narrow in ({DType.F16}, {DType.BF16})


def _before_widening(value: SSAValue, build: Builder) -> SSAValue:
    assert isinstance(value, OpResult)
    if not isinstance(op := value.op, tensor.ViewOp):
        return op.operands[0]
    source = _before_widening(op.source, build)
    types = [tensor_type(dtype_of(source), shape_of(value))]
    view = op.create(operands=[source], result_types=types, properties=op.properties)
    return build.insert(view).result


def generated(op: tensor.LibraryOp, build: Builder, *, narrows: bool = False) -> SSAValue | None:
    """If it `narrows`, widened factors are taken as they were."""
    a, b, *more = op.inputs
    if narrows and _is_widened(op):
        a, b = (_before_widening(factor, build) for factor in (a, b))
    dtype, shape = tensor_of(op.results[0])
    sums, function = summed_in(dtype_of(a), dtype_of(b)), op.function.data
    if function == "scaled_mm":
        scales = [_spread(build, scale, axis) for axis, scale in enumerate(more)]
        if scales[0] is None or scales[1] is None or dtype_of(a).itemsize != dtype_of(b).itemsize:
            return None
        scaled = build("mul", build.cast(build.matmul(a, b, sums), DType.F32), scales[0])
        return build("mul", scaled, scales[1])
    b = build.permute(b, (1, 0)) if function == "linear" else b
    if not more:
        return build.cast(build.matmul(a, b, dtype if dtype.is_narrow else sums), dtype)
    rank, bias = len(shape), build.cast(more[0], sums)
    bias = build.broadcast(bias, range(rank - len(shape_of(bias)), rank), shape)
    return build.cast(build("add", build.matmul(a, b, sums), bias), dtype)


class _Finder:
    def __init__(self, program: ProgramOp, choice: str) -> None:
        self._program, self._choice, self._sizes = program, choice, Sizes(program)
        self._target = program.target.data

    def _is_worth_it(self, op: tensor.LibraryOp) -> bool:
        (a, b), result, peek = op.inputs[:2], op.results[0], self._sizes.peek
        if min(len(shape_of(a)), len(shape_of(b))) > 1 and _is_widened(op):
            remark(op, "generated: a library would multiply its 16-bit floats as float32")
            return True
        atom = best_atom(dtype_of(a), dtype_of(b), self._target)
        if len(shape_of(b)) < 2 or atom is None:
            return False
        summed = len(shape_of(b)) - 1 - (op.function.data != "linear")
        batch, columns = peek(product(shape_of(b)[:-2])), peek(shape_of(result)[-1])
        rows = peek(tensor_of(result).numel) // max(batch * columns, 1)
        ops = self._program.block.ops  # their layouts matter only with few rows
        along = rows <= FEW_ROWS and Layouts(ops, self._sizes).order(b)[-1] == summed
        extents = Extents(batch, rows, columns, peek(shape_of(b)[summed]))
        graph = partial(_facts, self._sizes)
        verdict = judge(result, (a, b), along, graph, extents, atom, self._target)
        remark(op, f"{'generated' if verdict.generates else 'left to a library'}: {verdict.reason}")
        return verdict.generates

    def library_call(self, op: tensor.LibraryOp, build: Builder) -> Replacement:
        if op.function.data not in ("matmul", "linear", "scaled_mm"):
            return None
        return (
            generated(op, build, narrows=True)
            if self._choice == "generate" or self._is_worth_it(op)
            else None
        )

    def summed_product(self, op: tensor.ReduceOp, build: Builder) -> Replacement:
        if not (sources := narrow_factors(op)):
            return None
        (_, a_axes), (_, b_axes), domain = *sources, op.domain
        sides = (set(own) - set(other) for own, other in ((a_axes, b_axes), (b_axes, a_axes)))
        lengths = [self._sizes.peek(product(domain[axis] for axis in side)) for side in sides]
        deep = self._sizes.peek(product(domain[axis] for axis in op.axes.data)) > FEW_ROWS
        return contracted(op, build) if deep and min(lengths) >= 8 else None


def narrow_factors(op: tensor.ReduceOp) -> list[tuple[SSAValue, list[int]]]:
    """Of a matrix product of widened 16-bit floats, whose products are exact either way."""
    factors = arguments_of(op.operands[0], "mul") if op.combiner.data == "sum" else ()
    if len(factors) != 2 or dtype_of(op.results[0]) is not DType.F32:
        return []
    if not (sources := [each for factor in factors if (each := _narrow_source(factor))])[1:]:
        return []
    (a, a_axes), (b, b_axes) = sources
    shared = set(op.axes.data) <= set(a_axes) & set(b_axes)
    whole = len({*a_axes, *b_axes}) == sum(extent is not ONE for extent in op.domain)
    return sources if dtype_of(a) is dtype_of(b) and shared and whole else []


def contracted(op: tensor.ReduceOp, build: Builder) -> SSAValue:
    operands = []
    for value, axes in narrow_factors(op):
        flat = build.squeeze(value, [n for n, e in enumerate(shape_of(value)) if e is ONE])
        shape = tuple(extent if n in axes else ONE for n, extent in enumerate(op.domain))
        operands.append(build.broadcast(flat, axes, shape))
    return build.contract(operands[0], operands[1], op.axes.data, DType.F32)


def _narrow_source(value: SSAValue) -> tuple[SSAValue, list[int]] | None:
    """The 16-bit floats that `value` widens and stretches, and the axes along which they vary."""
    axes = list(range(len(shape_of(value))))
    while dtype_of(value) not in (DType.F16, DType.BF16) or isinstance(
        value.owner, tensor.BroadcastOp
    ):
        if isinstance(op := value.owner, tensor.BroadcastOp):
            value, axes = op.source, [axes[axis] for axis in op.axes.data]
        elif dtype_of(value) is DType.F32 and (sources := arguments_of(value, "cast")):
            value = sources[0]
        else:
            return None
    return value, [axis for axis, n in zip(axes, shape_of(value), strict=True) if n is not ONE]


@dataclass(frozen=True)
class FindContractions(ProgramPass):
    """Turn a library's matrix product, or a sum over a broadcast product, into `ftensor.contract`.

    `products` is the setting of that name: `auto` takes a library's only if the cost model expects
    a gain, `generate` always, and `library` never.
    """

    name = "find-contractions"
    level = "tensor"
    products: str = MAKERS[0]

    def __post_init__(self) -> None:
        self.expect_among("products", MAKERS)

    def run(self, program: ProgramOp) -> None:
        if self.products != "library" and not is_segmented(program):
            finder = _Finder(program, self.products)
            rules = Rules(
                program,
                {tensor.LibraryOp: [finder.library_call], tensor.ReduceOp: [finder.summed_product]},
            )
            sweep(program, rules, revisit=False)
