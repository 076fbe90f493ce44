"""Every op of `linalg` with a region, seen as a `linalg.generic`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ShapedType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.utils.type import get_element_type_or_self


class Structure(NamedTuple):
    """A loop that an output's map leaves out is one that it is reduced over."""

    inputs: Sequence[SSAValue]
    outputs: Sequence[SSAValue]
    maps: Sequence[AffineMap]
    block: Block


def rank_of(value: SSAValue) -> int:
    return value.type.get_num_dims() if isinstance(value.type, ShapedType) else 0


def structure_of(op: Operation) -> Structure:
    """A `ValueError` says what is wrong with the op."""
    count = len(op.operands) // 2 if op.name == "linalg.reduce" else 1
    if isinstance(op, LinalgStructuredOperation):
        count, maps = len(op.outputs), [each.data for each in op.get_indexing_maps()]
    if not 0 < count <= len(op.operands):
        raise ValueError("needs an output")
    inputs, outputs = op.operands[:-count], op.operands[-count:]
    if not isinstance(op, LinalgStructuredOperation):
        maps = _implied_maps(op, inputs, outputs)
    structure = Structure(inputs, outputs, maps, op.regions[0].block)
    _verify(op, structure)
    return structure


def _implied_maps(
    op: Operation, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]
) -> list[AffineMap]:
    rank = rank_of(op.operands[0] if op.name == "linalg.reduce" else outputs[0])
    listed: Any = op.properties.get("dimensions") or op.properties.get("permutation")
    axes = list(listed.get_values()) if listed else []
    if len(set(axes)) != len(axes) or not set(axes) <= set(range(rank)):
        raise ValueError(f"expected distinct axes below {rank}, got {axes}")
    read = written = list(range(rank))
    others = [axis for axis in range(rank) if axis not in axes]
    if op.name == "linalg.transpose":
        read = [axes.index(axis) for axis in sorted(axes)]
    elif op.name == "linalg.broadcast":
        read = others
    elif op.name == "linalg.reduce":
        written = others
    each = [read] * len(inputs) + [written] * len(outputs)
    return [AffineMap(rank, 0, tuple(map(AffineDimExpr, loops))) for loops in each]


def _verify(op: Operation, structure: Structure) -> None:
    inputs, outputs, maps, block = structure
    if len(maps) != len(op.operands):
        raise ValueError(f"expected {len(op.operands)} indexing maps, got {len(maps)}")
    for number, (operand, each) in enumerate(zip(op.operands, maps, strict=True)):
        if each.num_symbols or each.num_dims != maps[0].num_dims:
            raise ValueError(f"map {number} must have {maps[0].num_dims} loops and no symbols")
        if len(each.results) != rank_of(operand):
            wanted, found = len(each.results), operand.type
            raise ValueError(f"operand {number} must have rank {wanted}, got {found}")
    bare = {e.position for each in maps for e in each.results if isinstance(e, AffineDimExpr)}
    if missing := set(range(maps[0].num_dims)) - bare:
        raise ValueError(f"no operand gives the extent of loop {min(missing)}")
    elements = [get_element_type_or_self(operand.type) for operand in op.operands]
    # In older MLIR, the region of a map has no argument for the output.
    brief = op.name == "linalg.map" and len(block.args) == len(inputs)
    if list(block.arg_types) != (wanted_types := elements[:-1] if brief else elements):
        raise ValueError(f"the region must take ({', '.join(map(str, wanted_types))})")
    end, yielded = block.last_op, elements[len(inputs) :]
    if end is None or end.name != "linalg.yield" or list(end.operand_types) != yielded:
        raise ValueError(f"the region must yield ({', '.join(map(str, yielded))})")
    if op.results and list(op.result_types) != [output.type for output in outputs]:
        raise ValueError("the results must have the types of the outputs")
