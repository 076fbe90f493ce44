"""The ops of `linalg`. Those with a region are all converted as the `linalg.generic` they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from fusermlir.dialects.types import dtype_of
from fusermlir.dialects.upstream.linalg_names import NAMED
from fusermlir.dialects.upstream.structure import Structure, structure_of
from fusermlir.index import ONE, Expr, Index, equal
from fusermlir.scalars.dtypes import DType
from fusermlir.upstream import arithmetic
from fusermlir.upstream.folds import folded
from fusermlir.upstream.outputs import Output
from fusermlir.upstream.reading import affine, read
from fusermlir.upstream.scope import Converter, Scope, Value
from fusermlir.upstream.searches import searched
from fusermlir.upstream.types import Unsupported


def _structured(scope: Scope, op: Operation) -> list[Value | None]:
    try:
        structure = structure_of(op)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    inputs, _, maps, block = structure
    if len(op.results) != len(structure.outputs):
        raise Unsupported("needs a result for each output")
    *body, end = block.ops
    with scope.inside(_loop_extents(scope, op.operands, maps)):
        operands = [_conformed(scope, *pair) for pair in zip(op.operands, maps, strict=True)]
        outputs = _outputs(scope, structure, operands[len(inputs) :], end.operands)
        # These differ from one iteration to the next, so they have no value as a tensor.
        running: set[SSAValue] = {o.carried for o in outputs if o.carried and o.accumulates}
        coordinates = [scope.coordinate(loop) for loop in range(maps[0].num_dims)]
        for argument, operand, indexing in zip(block.args, operands, maps, strict=False):
            if argument.first_use is not None and argument not in running:
                index = [affine(scope, each, coordinates) for each in indexing.results]
                element = Value(read(scope, operand.tensor, index)) if index else operand
                scope.define(argument, element)
        for inner in body:
            if not any(v in running for each in inner.walk() for v in each.operands):
                scope.convert([inner])
            elif inner.name in arithmetic.NAMES:
                running.update(inner.results)
            else:
                with scope.at(inner):
                    raise Unsupported("cannot take a value that is still being reduced")
        return [
            Value(_result(scope, output, outputs, running)) if result.first_use else None
            for result, output in zip(op.results, outputs, strict=True)
        ]


def _loop_extents(scope: Scope, operands: Sequence[SSAValue], maps: Sequence[AffineMap]) -> Index:
    """Each is that of an axis that the loop alone indexes: a static one, if there is one."""
    extents: dict[int, Expr] = {}
    for operand, indexing in zip(operands, maps, strict=True):
        for extent, index in zip(scope[operand].shape, indexing.results, strict=True):
            if isinstance(index, AffineDimExpr):
                found = extents.setdefault(index.position, extent)
                extents[index.position] = extent if found.terms and not extent.terms else found
    return tuple(extents[loop] for loop in range(maps[0].num_dims))


def _conformed(scope: Scope, operand: SSAValue, indexing: AffineMap) -> Value:
    """An extent of 1 does not stretch here: it must equal its loop's, as any other must."""
    value, loops, shape = scope[operand], scope.loops or (), []
    if not isinstance(operand.type, TensorType):
        return value
    for axis, (extent, index) in enumerate(zip(value.shape, indexing.results, strict=True)):
        wanted = loops[index.position] if isinstance(index, AffineDimExpr) else extent
        complaint = f"an operand has extent {{}} on axis {axis}, where another has {{}}"
        scope.require(equal(extent, wanted), complaint, extent, wanted)
        shape.append(wanted)
    return Value(scope.build.stretch(value.tensor, tuple(shape)))


def _outputs(
    scope: Scope, structure: Structure, initial: Sequence[Value], yielded: Sequence[SSAValue]
) -> list[Output]:
    count = len(structure.inputs)
    carried = structure.block.args[count:] or [None]
    rows = zip(initial, structure.maps[count:], carried, yielded, strict=True)
    return [Output(scope, value.tensor, indexing, arg, end) for value, indexing, arg, end in rows]


def _result(
    scope: Scope, output: Output, outputs: Sequence[Output], running: set[SSAValue]
) -> SSAValue:
    if output.yielded not in running:
        result = output.last(scope[output.yielded].tensor)
    elif found := output.accumulates and (
        folded(scope, output, running) or searched(scope, output, outputs, running)
    ):
        result = found
    else:
        raise Unsupported(
            f"output {outputs.index(output)} is reduced in a way that is not supported: only sums, "
            "products, extrema, the logic of i1, and the place of an extremum run in parallel"
        )
    build, checks = scope.build, []
    for check in scope.checks:
        if output.accumulates:
            (least,) = output.reduce("min", build.cast(check, DType.I32))
            checks.append(output.placed(build.cast(least, DType.BOOL)))
        else:
            checks.append(output.last(check))
    return scope.checked(result, checks)


def _index(scope: Scope, op: Operation) -> list[Value]:
    loop: Any = op.properties["dim"]
    return [scope.coordinate(loop.value.data)]


def _softmax(scope: Scope, op: Operation) -> list[Value]:
    attribute: Any = op.properties["dimension"]
    build, source, axis = scope.build, scope[op.operands[0]], attribute.value.data
    if not 0 <= axis < len(source.shape):
        raise Unsupported(f"there is no axis {axis}")
    scope.respelled(scope[op.operands[1]].tensor, source.shape, "the input")
    others = [each for each in range(len(source.shape)) if each != axis]
    thin = tuple(ONE if each == axis else n for each, n in enumerate(source.shape))

    def merged(combiner: str, value: SSAValue) -> SSAValue:
        return build.broadcast(build.reduce(combiner, [value], [axis])[0], others, thin)

    x = arithmetic.as_float(build, source.tensor)
    powers = build("exp", build("sub", x, merged("max", x)))
    return [Value(build.cast(build("div", powers, merged("sum", powers)), dtype_of(source.tensor)))]


_WITH_REGIONS = ("generic", "map", "reduce", "broadcast", "transpose", *NAMED)
CONVERTERS: dict[str, Converter] = {
    **{f"linalg.{name}": _structured for name in _WITH_REGIONS},
    "linalg.index": _index,
    "linalg.softmax": _softmax,
}
