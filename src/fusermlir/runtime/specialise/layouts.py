"""From a call's arguments to the facts about layout that a program is compiled for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects import tensor
from fusermlir.dialects.host import ProgramOp, programs
from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError
from fusermlir.index import ONE, ZERO, Expr, Index, at_least, const, dense_strides, var
from fusermlir.runtime.arrays.base import Layout, row_major
from fusermlir.runtime.specialise.signature import Signature


class InputLayout(NamedTuple):
    strides: Index | None  # None: dense and row-major
    align: int


Layouts: TypeAlias = tuple[InputLayout | None, ...]  # by position; a scalar has none


class Observation(NamedTuple):
    layouts: Layouts
    sizes: dict[str, int]  # with the symbols that the strides added


def only_program(module: ModuleOp) -> ProgramOp:
    found = list(programs(module))
    if len(found) != 1:
        raise FusionError(f"expected a module with one fuser.program, got {len(found)}")
    return found[0]


def observe(signature: Signature, arguments: Sequence[Any]) -> Observation:
    sizes = signature.bind(arguments, layouts=False)
    unused = (name for number in count() if (name := f"p{number}") not in sizes)
    layouts = tuple(
        None
        if parameter.scalar
        else InputLayout(_strides(parameter.shape, argument.layout, sizes, unused), argument.align)
        for parameter, argument in zip(signature.parameters, arguments, strict=True)
    )
    return Observation(layouts, sizes)


def _strides(
    extents: Index, layout: Layout, sizes: dict[str, int], unused: Iterator[str]
) -> Index | None:
    """The strides in terms of the extents, so that other sizes of this layout share the code."""
    _, shape, strides = layout
    if layout.has_strides(row_major(shape)):
        return None
    static = not any(extent.terms for extent in extents)
    found: dict[int, Expr] = {}
    step, step_value = ONE, 1  # the stride that would leave no gap after the axes so far
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis)):
        stride = strides[axis]
        if shape[axis] == 1:
            continue
        if stride == 0:
            found[axis] = ZERO
            continue
        if abs(stride) == step_value:
            found[axis] = step if stride > 0 else -step
        elif static or abs(stride) == 1:
            found[axis] = const(stride)
        else:
            name = next(unused)
            sizes[name] = stride
            found[axis] = var(name)
        step = found[axis] * extents[axis] * (1 if stride > 0 else -1)
        step_value = abs(stride) * shape[axis]
    # Any stride serves an axis of extent 1. This one lets it merge with the axis after it.
    for axis in reversed(range(len(shape))):
        if axis not in found:
            found[axis] = found[axis + 1] * extents[axis + 1] if axis + 1 < len(shape) else ONE
    described = tuple(found[axis] for axis in range(len(shape)))
    return None if described == dense_strides(extents) else described


def specialize(generic: ModuleOp, observation: Observation, target: Target) -> ModuleOp:
    module = generic.clone()
    program = only_program(module)
    declared = program.example()
    signs = tuple(
        at_least(var(name), 1) if value > 0 else at_least(-1, var(name))
        for name, value in observation.sizes.items()
        if name not in declared
    )
    program.set(
        sizes=tuple((name, const(value)) for name, value in observation.sizes.items()),
        assumed=program.assumed.data + signs,
        target=target,
    )
    for op in program.block.ops:
        if isinstance(op, tensor.InputOp) and (layout := observation.layouts[op.position.data]):
            op.set(strides=layout.strides, align=layout.align)
    return module
