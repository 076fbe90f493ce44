"""Unpacks quantised weights two at a time, in the 16-bit arithmetic that a register's halves have.

Under a constant exponent, a bit field is already a float: the field plus a power of two.
"""

from __future__ import annotations

from contextlib import suppress

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.loop.scopes import scoped
from fusermlir.analysis.loop.terms import Opaque, Terms, writers_of
from fusermlir.dialects import loop, tiles
from fusermlir.dialects.atoms import ATOMS
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.types import buffer_of, buffer_type, dtype_of
from fusermlir.index import Facts, const, var
from fusermlir.passes.base import LoopPass
from fusermlir.passes.loop.pair_operands.pairs import Pairs
from fusermlir.passes.remarks import remark
from fusermlir.scalars.dtypes import DType


def _rounded_to(operand: SSAValue) -> DType | None:
    """The 16-bit type in which atoms take it, if nothing else reads it."""
    atoms = [use.operation for use in operand.uses if isinstance(use.operation, tiles.MmaOp)]
    own = all(op.a is operand and op.b is not operand for op in atoms)
    if not atoms or not own or len(list(operand.uses)) > len(atoms) + 1:
        return None
    dtype = ATOMS[atoms[0].atom.data].a
    return dtype if dtype.itemsize == 2 and dtype_of(operand) is DType.F32 else None


def _in_pairs(store: loop.StoreOp, dtype: DType, facts: Facts) -> None:
    """Replaces the loop of lanes around `store`, or raises `Opaque`."""
    lanes, buffer = store.parent_op(), store.buffer
    assert isinstance(lanes, loop.ForOp)
    lane, count = var(lanes.variable.data), lanes.extent.data.offset
    start = store.index.data[0] - lane
    if count % 2 or facts.divisor(start) % 2 or lane.name in start.variables:
        raise Opaque
    build, terms = Builder(Block(), store.location), Terms(lanes)
    pairs = Pairs(dtype, build)
    elements = (terms.of(store.value, {str(lane): const(at)}, facts) for at in range(count))
    words = list(map(pairs.rounded, elements, elements))
    if not pairs.has_fields:
        raise Opaque
    kind = buffer_type(DType.I32, [buffer_of(buffer).numel // 2], Space.REGISTER)
    buffer = Rewriter.replace_value_with_new_type(buffer, kind)
    for at, word in enumerate(words):
        build.store(word, buffer, (facts.simplify(start // 2) + at,), flat=True)
    build.insert_before(lanes)
    Rewriter.erase_op(store)
    for atom in (use.operation for use in buffer.uses):
        if isinstance(atom, tiles.MmaOp):
            atom.set(a_place=tuple(Facts().simplify(at // 2) for at in atom.a_place.data))
    remark(lanes, f"bit fields become {dtype} in pairs")


class PairOperands(LoopPass):
    """Compute an atom's operand two elements at a time, where it is made of bit fields.

    All steps but the last must be exact in 16 bits, as with a whole zero point and a scale.
    """

    name = "pair-operands"

    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None:
        operands = {op.a for op in kernel.body.walk() if isinstance(op, tiles.MmaOp)}
        dtypes = {operand: dtype for operand in operands if (dtype := _rounded_to(operand))}
        stores = {op for operand in dtypes for op in writers_of(operand)}
        for store, known in list(scoped(kernel, facts)) if stores else ():
            if store not in stores or not isinstance(store, loop.StoreOp) or store.guard.data:
                continue
            lanes = store.parent_op()
            if (
                isinstance(lanes, loop.ForOp)
                and lanes.binding.data is Binding.LANES
                and store.is_flat
            ):
                with suppress(Opaque):
                    _in_pairs(store, dtypes[store.buffer], known)
