"""Removes all work on tensors without elements, so that no kernel has to allow for them."""

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.base import describe
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.schedule import required_matches
from fusermlir.dialects.tensor import (
    FTENSOR,
    CatOp,
    ConstantOp,
    GatherOp,
    InputOp,
    LibraryOp,
    OutputOp,
    PadOp,
    ReduceOp,
    ScatterOp,
    UpdateOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.errors import FusionError
from fusermlir.index import ZERO
from fusermlir.passes.editing.rules import Replacement, Rule, Rules, TensorPass, sweep
from fusermlir.scalars.combiners import COMBINERS


def _is_empty(value: SSAValue) -> bool:
    return ZERO in shape_of(value)


def _zeros_like(value: SSAValue, build: Builder) -> SSAValue:
    return build.full(0, *tensor_of(value))


def _empty_results(op: Operation, build: Builder) -> Replacement:
    if op.results and all(map(_is_empty, op.results)):
        return [_zeros_like(result, build) for result in op.results]
    return None


def _reduce_nothing(op: ReduceOp, build: Builder) -> Replacement:
    if not _is_empty(op.operands[0]):
        return None
    identity = COMBINERS[op.combiner.data].identity(dtype_of(op.operands[0]))
    return [build.full(x, *tensor_of(r)) for x, r in zip(identity, op.results, strict=True)]


def _pad_nothing(op: PadOp, build: Builder) -> Replacement:
    return build.stretch(op.fill, shape_of(op.result)) if _is_empty(op.source) else None


def _drop_empty_pieces(op: CatOp, build: Builder) -> Replacement:
    pieces = [piece for piece in op.operands if not _is_empty(piece)]
    if len(pieces) == len(op.operands):
        return None
    if len(pieces) == 1 and pieces[0].type == op.result.type:
        return pieces[0]
    return build.make(CatOp, pieces, shape_of(op.result), axis=op.axis.data)


def _nothing_to_index(op: GatherOp | ScatterOp, build: Builder) -> Replacement:
    indexed, domain, _, _ = op.pairing()
    if ZERO in domain:
        return op.base if isinstance(op, ScatterOp) else None
    if ZERO in indexed:
        title, axis = op.name.removeprefix("ftensor."), indexed.index(ZERO)
        complaint = f"{title}: every index is out of range, because axis {axis} is empty"
        raise FusionError(describe(op, complaint))
    return None


def _empty_contraction(op: LibraryOp, build: Builder) -> Replacement:
    """A product over no terms is zero. Other calls keep their empty operands."""
    function = op.function.data
    if function not in ("matmul", "linear") or not _is_empty(op.operands[0]):
        return None
    op.results[0].name_hint = None  # a hand schedule takes that name for a tensor in memory
    if len(op.operands) == 2:
        return _zeros_like(op.results[0], build)
    bias, (dtype, shape) = op.operands[2], tensor_of(op.results[0])
    axes = range(len(shape) - len(shape_of(bias)), len(shape))
    return build.broadcast(build.cast(bias, dtype), axes, shape)


def _return_nothing(op: OutputOp, build: Builder) -> Replacement:
    if not _is_empty(op.value) or isinstance(op.value.owner, ConstantOp):
        return None
    order = None if op.order is None else op.order.data
    build.insert(OutputOp.make([_zeros_like(op.value, build)], order=order))
    return ()


def _update_nothing(op: UpdateOp, build: Builder) -> Replacement:
    return () if _is_empty(op.input) else None


_RULES: dict[type[Operation], tuple[Rule, ...]] = {
    **dict.fromkeys(FTENSOR.operations, (_empty_results,)),
    InputOp: (),
    ConstantOp: (),
    ReduceOp: (_empty_results, _reduce_nothing),
    PadOp: (_empty_results, _pad_nothing),
    CatOp: (_empty_results, _drop_empty_pieces),
    GatherOp: (_nothing_to_index, _empty_results),
    ScatterOp: (_nothing_to_index,),
    LibraryOp: (_empty_results, _empty_contraction),
    OutputOp: (_return_nothing,),
    UpdateOp: (_update_nothing,),
}


class RemoveEmpty(TensorPass):
    """Replace what is computed on or from empty tensors by constants."""

    name = "remove-empty"

    def run_on(self, program: ProgramOp) -> None:
        if any(_is_empty(result) for op in program.block.ops for result in op.results):
            sweep(program, Rules(program, _RULES))
            for match in required_matches(program):
                match.set(optional=True)  # its tensor may be gone
