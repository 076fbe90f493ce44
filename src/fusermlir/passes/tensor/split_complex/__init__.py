"""Turns each complex tensor into two real ones, so that no later level knows complex numbers.

While the pass works, `complex(re, im)` holds a value's parts together for readers still to come.
Afterwards a complex value is only ever memory, on one side of an `ftensor.reinterpret`.
"""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.matching import arguments_of, constant_of
from fusermlir.dialects.base import describe
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    BroadcastOp,
    CatOp,
    ConstantOp,
    CutOp,
    GatherOp,
    InputOp,
    LibraryOp,
    MapOp,
    OutputOp,
    PadOp,
    PermuteOp,
    ReduceOp,
    ReinterpretOp,
    RemapOp,
    ReshapeOp,
    ScanOp,
    ScatterOp,
    SliceOp,
    SqueezeOp,
    UpdateOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of, tensor_type
from fusermlir.errors import FusionError
from fusermlir.index import ONE, ZERO, const
from fusermlir.passes.editing.rules import Replacement, Rule, Rules, TensorPass, erase_unused, sweep
from fusermlir.passes.tensor.split_complex.functions import COMPLEX_FUNCTIONS, Complex, Real
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.functions import FUNCTIONS

_PART = {DType.C64: DType.F32, DType.C128: DType.F64}
_TWO = const(2)


def _is_complex(value: SSAValue) -> bool:
    return dtype_of(value).kind is Kind.COMPLEX


def _parts(value: SSAValue, build: Builder) -> list[SSAValue]:
    """The real and the imaginary part, each of the full shape."""
    dtype, shape = tensor_of(value)
    if given := arguments_of(value, "complex"):
        return [build.stretch(part, shape) for part in given]
    if isinstance(value.owner, ReinterpretOp):
        pairs = value.owner.source
    else:
        pairs = build.make(ReinterpretOp, [value], (*shape, _TWO), _PART[dtype])
    columns = (build.slice(pairs, [*(ZERO for _ in shape), i], (*shape, ONE)) for i in (ZERO, ONE))
    parts = [build.squeeze(column, [len(shape)]) for column in columns]
    if isinstance(value.owner, InputOp) and value.owner.scalar.data:
        # A parameter cannot be indexed, so each part becomes a parameter of its own.
        return [build.make(CutOp, [part], shape) for part in parts]
    return parts


def _whole(parts: Sequence[SSAValue], like: SSAValue, build: Builder) -> SSAValue:
    dtype, shape = tensor_of(like)
    return build.make(MapOp, parts, shape, dtype, function="complex")


def _interleaved(value: SSAValue, build: Builder) -> SSAValue:
    shape = shape_of(value)
    columns = [build.broadcast(p, range(len(shape)), (*shape, ONE)) for p in _parts(value, build)]
    return build.make(CatOp, columns, (*shape, _TWO), axis=len(shape))


def _split_constant(op: ConstantOp, build: Builder) -> Replacement:
    if not _is_complex(op.result):
        return None
    element, part = op.value.data, _PART[dtype_of(op.result)]
    return _whole([build.full(x, part) for x in (element.real, element.imag)], op.result, build)


def _cast_part(part: SSAValue, dtype: DType, build: Builder) -> SSAValue:
    """Small constants stay constants, for `pow` to see."""
    element = constant_of(part)
    if element is not None and abs(element) <= 4 and element.real * 2 % 1 == 0:
        return build.full(element, dtype)
    return build.cast(part, dtype)


def _split_cast(source: SSAValue, result: SSAValue, build: Builder) -> SSAValue:
    dtype, shape = tensor_of(result)
    parts = _parts(source, build) if _is_complex(source) else [source]
    if dtype in _PART:
        parts = [_cast_part(part, _PART[dtype], build) for part in parts]
        return _whole([*parts, build.full(0, _PART[dtype])][:2], result, build)
    if dtype is DType.BOOL:
        return build.stretch(build("bitwise_or", *(build.cast(p, dtype) for p in parts)), shape)
    return build.stretch(build.cast(parts[0], dtype), shape)


def _split_map(op: MapOp, build: Builder) -> Replacement:
    function, result = op.function.data, op.results[0]
    if function == "complex" or not any(map(_is_complex, (*op.operands, result))):
        return None
    if function == "cast":
        return _split_cast(op.operands[0], result, build)
    if (expand := FUNCTIONS[function].expand) is not None:
        return build.stretch(expand(build, *op.operands), shape_of(result))
    operands = [
        Complex(*(Real(part, build) for part in _parts(value, build)))
        if _is_complex(value)
        else Real(value, build)
        for value in op.operands
    ]
    found = COMPLEX_FUNCTIONS[function](*operands)
    if isinstance(found, Real):
        return build.stretch(found.value, shape_of(result))
    return _whole([part.value for part in found], result, build)


def _like(op: Operation, operands: Sequence[SSAValue], build: Builder) -> Sequence[SSAValue]:
    """`op` again, on real operands and with real results."""
    types = [tensor_type(_PART[dtype_of(value)], shape_of(value)) for value in op.results]
    twin = op.create(operands=operands, result_types=types, properties=dict(op.properties))
    return build.insert(twin).results


def _split_linear(op: Operation, build: Builder) -> Replacement:
    """Ops that move or add elements treat the two parts alike."""
    if not _is_complex(op.results[0]):
        return None
    pairs = [_parts(v, build) if _is_complex(v) else [v, v] for v in op.operands]
    parts = [_like(op, operands, build)[0] for operands in zip(*pairs, strict=True)]
    return _whole(parts, op.results[0], build)


def _split_combining(op: ReduceOp | ScanOp, build: Builder) -> Replacement:
    combiner, result = op.combiner.data, op.results[0]
    if combiner == "sum" or not _is_complex(result):
        return _split_linear(op, build)
    if combiner == "prod":
        types = [tensor_type(_PART[dtype_of(result)], shape_of(result))] * 2
        state = _parts(op.operands[0], build)
        product = op.make(state, types, combiner="complex_prod", axes=op.axes.data)
        return _whole(build.insert(product).results, result, build)
    if combiner == "welford":
        (re, im), (m2, _), (count, _) = (_parts(value, build) for value in op.operands)
        zero = build.constant(0, re)
        across, up = _like(op, [re, m2, count], build), _like(op, [im, zero, count], build)
        parts = (across[0], up[0]), (build("add", across[1], up[1]), zero), (across[2], zero)
        return [_whole(pair, result, build) for pair in parts]
    raise FusionError(describe(op, f"{combiner}: complex numbers have no order"))


def _split_reinterpret(op: ReinterpretOp, build: Builder) -> Replacement:
    return _interleaved(op.source, build) if arguments_of(op.source, "complex") else None


def _store_operands(op: Operation, build: Builder) -> Replacement:
    """Outputs, updates and library calls take complex operands as memory."""
    stored = {
        value: build.make(ReinterpretOp, [_interleaved(value, build)], shape, dtype)
        for value in dict.fromkeys(op.operands)
        if arguments_of(value, "complex")
        for dtype, shape in [tensor_of(value)]
    }
    return build.insert(op.clone(stored)).results if stored else None


_VIEWS = (BroadcastOp, SqueezeOp, ReshapeOp, PermuteOp, SliceOp, RemapOp)
_RULES: dict[type[Operation], tuple[Rule, ...]] = {
    ConstantOp: (_split_constant,),
    MapOp: (_split_map,),
    ReinterpretOp: (_split_reinterpret,),
    **dict.fromkeys((ReduceOp, ScanOp), (_split_combining,)),
    **dict.fromkeys((*_VIEWS, PadOp, CatOp, GatherOp, ScatterOp, CutOp), (_split_linear,)),
    **dict.fromkeys((OutputOp, UpdateOp, LibraryOp), (_store_operands,)),
}


class SplitComplex(TensorPass):
    """Compute with complex tensors as pairs of real ones."""

    name = "split-complex"

    def run_on(self, program: ProgramOp) -> None:
        if any(_is_complex(result) for op in program.block.ops for result in op.results):
            sweep(program, Rules(program, _RULES))
            erase_unused(program.block.ops)
