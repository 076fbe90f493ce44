"""Checks a tensor program against the call being compiled, and decides what to specialise on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from fusermlir.analysis.tensor.size_decisions import SizeDecisions
from fusermlir.dialects.base import describe
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    CatOp,
    ConstantOp,
    IndexOp,
    InputOp,
    MapOp,
    OutputOp,
    PadOp,
    PermuteOp,
    RequireOp,
    ReshapeOp,
    SizeOp,
    SliceOp,
    TensorOp,
)
from fusermlir.dialects.tensor.compute import CombiningOp, IndexingOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import Expr, Index, dense_strides, equal, product

_MOST_ELEMENTS = 2**63 - 1


def _refusal(op: TensorOp, complaint: str) -> FusionError:
    if isinstance(op, RequireOp):
        return FusionError(describe(op, complaint))
    title = op.name.removeprefix("ftensor.")
    if isinstance(op, ConstantOp):
        title = "full"
    elif isinstance(op, MapOp):
        title = op.function.data
    elif isinstance(op, CombiningOp):
        title = op.combiner.data
    return FusionError(describe(op, f"{title}: {complaint}"))


def _distinct(ops: Sequence[TensorOp]) -> Iterable[TensorOp]:
    """The first of each set of ops that ask the same of the sizes."""
    first: dict[object, TensorOp] = {}
    for op in ops:
        shapes = tuple(map(shape_of, (*op.operands, *op.results)))
        details = () if isinstance(op, MapOp | ConstantOp) else tuple(op.properties.items())
        first.setdefault((type(op), shapes, details), op)
    return first.values()


def _decide(op: TensorOp, sizes: SizeDecisions) -> None:
    """Check `op` against the example, and note what makes it right."""
    for have, need in op.stretches():
        if have is need or sizes.value(have) == 1:
            continue
        if sizes.value(have) != sizes.value(need):
            shapes = (str([sizes.value(n) for n in shape_of(value)]) for value in op.operands)
            complaint = f"cannot broadcast extent {sizes.value(have)} to {sizes.value(need)}"
            raise _refusal(op, f"{complaint}; the operands have shapes {', '.join(shapes)}")
        sizes.equate(have, need)
    requirements = list(op.requirements())
    for condition, complaint, figures in requirements:
        if not sizes.holds(condition):
            raise _refusal(op, complaint.format(*map(sizes.value, figures)))
    for result in op.results:
        for extent in shape_of(result):
            if sizes.value(extent) < 0:
                raise _refusal(op, f"an extent would be {sizes.value(extent)}")
            sizes.classify(extent)
        shape = [sizes.value(extent) for extent in shape_of(result)]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise _refusal(op, f"shape {shape} has too many elements for 64-bit offsets")
    if isinstance(op, ReshapeOp):
        _divide_evenly(shape_of(op.source), shape_of(op.result), sizes)
        _equate_runs(shape_of(op.source), shape_of(op.result), sizes)
    for condition, _, figures in requirements:
        sizes.require(condition)
        if condition.variables and len(figures) == 2 and condition == equal(*figures):
            sizes.equate(*figures)
    if isinstance(op, IndexingOp):
        indexed, domain, axes, _ = op.pairing()
        for extent, axis in zip(indexed, axes, strict=True):
            if axis >= 0 and sizes.value(extent) == sizes.value(domain[axis]):
                sizes.equate(extent, domain[axis])  # the index may be smaller, but rarely is
    if isinstance(op, SliceOp):
        for step in op.step.data:
            sizes.classify(step)
    if not isinstance(op, RequireOp | InputOp):
        for expr in op.expressions():
            sizes.resolve(expr, comparisons=not isinstance(op, IndexOp))


def _divide_evenly(old: Index, new: Index, sizes: SizeDecisions) -> None:
    """Where a reshape takes a fixed factor off one end of an axis, note that it goes into that.

    Otherwise 32 groups of `[c, h, w]` would be known to divide only the product.
    """
    for way in (1, -1):
        ends = [
            [sizes.current(n) for n in shape[::way] if sizes.value(n) > 1] for shape in (old, new)
        ]
        for whole, part in zip(*ends, strict=False):
            if sizes.value(whole) != sizes.value(part):
                if whole.name and part.constant and sizes.value(whole) % part.offset == 0:
                    sizes.require(equal(whole % part, 0))
                    if way == 1:
                        sizes.note_parts(whole.name, part.offset)
                break


def _equate_runs(old: Index, new: Index, sizes: SizeDecisions) -> None:
    """Pair off the runs of axes that hold equal counts: a reshape then indexes each run apart."""
    if sizes.current(product(old)) is sizes.current(product(new)) or not sizes.value(product(old)):
        return
    sides = [[n for n in shape if sizes.value(n) != 1] for shape in (old, new)]
    while all(sides):
        runs = [side.pop() for side in sides]
        while sizes.value(runs[0]) != sizes.value(runs[1]):
            short = sizes.value(runs[1]) < sizes.value(runs[0])
            runs[short] *= sides[short].pop()
        sizes.equate(*runs)


def strides_of(op: InputOp, sizes: SizeDecisions) -> Index | None:
    """An axis of extent 1 has no stride to speak of, so it can bind no symbol."""
    if op.strides is None:
        return None
    shape = shape_of(op.result)
    axes = zip(shape, op.strides.data, dense_strides(shape), strict=True)
    return tuple(dense if sizes.value(n) == 1 and s.terms else s for n, s, dense in axes)


def _layout(shape: Index, strides: Index, sizes: SizeDecisions) -> Iterator[Expr]:
    for extent, stride in zip(shape, strides, strict=True):
        if sizes.value(extent) > 1:
            yield extent if sizes.value(stride) == 1 else stride


def _offsets(op: TensorOp, sizes: SizeDecisions) -> Iterator[Expr]:
    """The sizes in `op` whose alignment decides how wide an access may be."""
    # No input's layout speaks for the length of a row that an integer input gives.
    yield from (n for v in op.results for n in shape_of(v)[-1:] if sizes.is_from_scalars(n))
    if isinstance(op, InputOp):
        shape = shape_of(op.result)
        yield from _layout(shape, strides_of(op, sizes) or dense_strides(shape), sizes)
    elif isinstance(op, OutputOp) and op.order is not None:
        shape = shape_of(op.value)
        if sum(sizes.value(n) > 1 for n in shape) > 1:
            yield from _layout(shape, dense_strides(shape, op.order.data), sizes)
    elif isinstance(op, PermuteOp):
        if any(isinstance(use.operation, ReshapeOp) for use in op.result.uses):  # a transpose
            yield from shape_of(op.result)[-1:]
    elif isinstance(op, SliceOp):
        yield from op.start.data
    elif isinstance(op, PadOp):
        yield from op.before.data
        if op.before.data:
            yield shape_of(op.result)[-1] - shape_of(op.source)[-1]
    elif isinstance(op, CatOp):
        yield from (shape_of(piece)[op.axis.data] for piece in op.operands[:-1])


def _lanes(ops: Sequence[TensorOp]) -> int:
    """The most elements that one access may hold."""
    stored = (
        value
        for op in ops
        if isinstance(op, InputOp | OutputOp)
        for value in (*op.operands, *op.results)
        if shape_of(value)
    )
    return 16 if any(dtype_of(value).itemsize == 1 for value in stored) else 8


def concrete_sizes(program: ProgramOp) -> SizeDecisions:
    """Which sizes are 0, 1, equal or aligned. Sizes that an op cannot take are refused."""
    ops = [op for op in program.block.ops if isinstance(op, TensorOp)]
    inputs = [op for op in ops if isinstance(op, InputOp)]
    scalars = (name for op in inputs if op.equals for name in op.equals.data.variables)
    definitions = {op.defined_size: op.value.data for op in ops if isinstance(op, SizeOp)}
    sizes = SizeDecisions(program, scalars, definitions)
    for stride in (stride for op in inputs for stride in strides_of(op, sizes) or ()):
        if stride.name is not None:
            sizes.classify(stride)
    for op in _distinct(ops):
        _decide(op, sizes)
    sizes.settle()
    sizes.record_alignment((expr for op in ops for expr in _offsets(op, sizes)), _lanes(ops))
    sizes.conclude()
    return sizes
