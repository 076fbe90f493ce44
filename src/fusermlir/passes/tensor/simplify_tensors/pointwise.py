"""Rules for maps. Their normal form stretches operands implicitly, and is as small as can be."""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.matching import (
    arguments_of,
    constant_of,
    only_adds_unit_axes,
    unbroadcast,
)
from fusermlir.dialects.tensor import BroadcastOp, ConstantOp, IndexOp, MapOp
from fusermlir.dialects.tensor.builder import Builder, joint_shape
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import ONE, Expr, const
from fusermlir.index.condition import COMPARISONS
from fusermlir.passes.editing.rules import Replacement, Rule, RuleBuilder
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS

# The bits of significand, and the narrow formats whose every value each float can hold.
_DIGITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}
_HOLDS = {
    DType.F16: (DType.F8E4M3, DType.F8E5M2),
    DType.BF16: (DType.F8E4M3, DType.F8E5M2),
}


def project(value: SSAValue, kept: Sequence[int], build: Builder) -> SSAValue:
    """`value` with only the axes `kept` and nothing expanded. It does not vary along the others."""
    if (element := constant_of(value)) is not None:
        return build.constant(element, value) if shape_of(value) else value
    source, axes = unbroadcast(value)
    extents = dict(zip(axes, shape_of(source), strict=True))
    source = build.squeeze(source, [i for i, axis in enumerate(axes) if axis not in kept])
    if not shape_of(source):
        return source
    places = [i for i, axis in enumerate(kept) if axis in axes]
    return build.broadcast(source, places, tuple(extents.get(axis, ONE) for axis in kept))


def _is_inflated(value: SSAValue) -> bool:
    owner = value.owner
    if isinstance(owner, BroadcastOp):
        return not owner.axes.data or not only_adds_unit_axes(owner)
    return isinstance(owner, ConstantOp) and bool(shape_of(value))


def _compute_before_broadcast(op: MapOp, build: Builder) -> Replacement:
    dtype, shape = tensor_of(op.results[0])
    operands = tuple(op.operands)
    present = {axis for value in operands for axis in unbroadcast(value)[1]}
    tight = len(present) == len(shape) and joint_shape(operands) == shape
    if tight and not any(map(_is_inflated, operands)):
        return None
    if any(have is not need and have is not ONE for have, need in op.stretches()):
        return None  # not concretized
    shaped = [value for value in operands if constant_of(value) is None]
    kept = sorted({axis for value in shaped for axis in unbroadcast(value)[1]})
    small = [project(value, kept, build) for value in operands]
    result = build.make(MapOp, small, joint_shape(small), dtype, function=op.function.data)
    return build.broadcast(result, kept, shape)


def _fold_constants(op: MapOp, build: Builder) -> Replacement:
    elements = [constant_of(value) for value in op.operands]
    # A user's function is what its CUDA says, and no cache knows of its NumPy.
    if None in elements or FUNCTIONS[op.function.data].template:
        return None
    dtypes = [dtype_of(value) for value in op.operands]
    dtype, shape = tensor_of(op.results[0])
    if any(each.kind is Kind.COMPLEX for each in (*dtypes, dtype)):
        return None
    with np.errstate(all="ignore"):
        arrays = [
            numpy_types.decode(numpy_types.encode(np.array([element]), each), each)
            for element, each in zip(elements, dtypes, strict=True)
        ]
        if op.function.data == "cast":
            folded = numpy_types.convert(arrays[0], dtypes[0], dtype)
        else:
            folded = FUNCTIONS[op.function.data].evaluate(*arrays)
    return build.full(folded.item(), dtype, shape)


def _is_exact(source: DType, target: DType) -> bool:
    """Whether `target` holds every value of `source`."""
    if source.kind is Kind.BOOL:
        return target.kind is Kind.INTEGER or target in _DIGITS
    if source.kind is Kind.INTEGER and target.kind is Kind.INTEGER:
        return target.limits[0] <= source.limits[0] and source.limits[1] <= target.limits[1]
    if source.kind is Kind.INTEGER:
        return 8 * source.itemsize <= _DIGITS.get(target, 0)
    if source.kind is not target.kind:
        return False
    return source in _HOLDS.get(target, ()) or (
        not target.is_narrow and source.itemsize < target.itemsize
    )


def _shorten_cast(value: SSAValue, target: DType, build: Builder) -> SSAValue | None:
    middle = dtype_of(value)
    if middle is target:
        return value
    for origin in arguments_of(value, "cast"):
        source = dtype_of(origin)
        # Out of range, a float converts to an integer otherwise than an integer does.
        alike = source.kind in (middle.kind, Kind.BOOL) or target in (source, DType.F32, DType.F64)
        if alike and _is_exact(source, middle):
            return build.cast(origin, target)
    return None


def _is_neutral(element: object, function: str, dtype: DType) -> bool:
    """Whether `x function element` is `x` for every `x`, zeros of either sign included."""
    if function in ("mul", "div", "pow"):
        return element == 1
    if function not in ("add", "sub") or element != 0:
        return False
    if dtype.kind is not Kind.FLOAT:
        return True
    assert isinstance(element, int | float)
    return (math.copysign(1, element) < 0) == (function == "add")


def _with_constant(op: MapOp, build: Builder) -> SSAValue | None:
    function, (x, y) = op.function.data, op.operands
    if function in ("add", "mul") and constant_of(x) is not None:
        x, y = y, x
    element, dtype = constant_of(y), dtype_of(x)
    if element is None or dtype.kind is Kind.COMPLEX:
        return None
    if _is_neutral(element, function, dtype):
        return x
    if function == "pow" and element == 2:
        return build("mul", x, x)
    if function == "div" and dtype.kind is Kind.FLOAT:
        fraction, exponent = math.frexp(element.real)
        if abs(fraction) == 0.5 and abs(exponent) < 126:
            return build("mul", x, build.constant(1 / element, x))
    return None


def _apply_identity(op: MapOp, build: Builder) -> Replacement:
    function, operands = op.function.data, op.operands
    found = None
    if function == "cast":
        found = _shorten_cast(operands[0], dtype_of(op.results[0]), build)
    elif function in ("add", "sub", "mul", "div", "pow"):
        found = _with_constant(op, build)
    elif function == "neg":
        found = next(iter(arguments_of(operands[0], "neg")), None)
    elif function == "where":
        choice = True if operands[1] is operands[2] else constant_of(operands[0])
        found = None if choice is None else operands[1 if choice else 2]
    return None if found is None else build.stretch(found, shape_of(op.results[0]))


def _size_of(value: SSAValue) -> Expr | None:
    owner = value.owner
    if isinstance(owner, IndexOp) and not shape_of(value):
        return owner.value.data
    element = constant_of(value)
    return None if element is None else const(int(element.real))


def _compare_sizes(op: MapOp, build: RuleBuilder) -> Replacement:
    """What the program assumes may settle a test such as `n == 0`."""
    compare = COMPARISONS.get(op.function.data)
    if compare is None or dtype_of(op.operands[0]) is not DType.I64:
        return None
    a, b = map(_size_of, op.operands)
    if a is not None and b is not None:
        for verdict, condition in ((True, compare(a, b)), (False, compare(a, b).negated())):
            if build.proves(condition):
                return build.full(verdict, *tensor_of(op.results[0]))
    return None


def _fold_index(op: IndexOp, build: Builder) -> Replacement:
    value = op.value.data.constant
    return None if value is None else build.full(value, *tensor_of(op.result))


RULES: dict[type[Operation], tuple[Rule, ...]] = {
    MapOp: (_fold_constants, _apply_identity, _compare_sizes, _compute_before_broadcast),
    IndexOp: (_fold_index,),
}
