"""Tensor ops that only move data. Each is a map from the result's index to its source's."""

from collections.abc import Iterable
from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from fusermlir.dialects.attributes import Int, Ints, Values
from fusermlir.dialects.tensor.base import Requirement, TensorOp
from fusermlir.dialects.tensor.compute import coordinate
from fusermlir.dialects.types import TensorType, shape_of
from fusermlir.index import (
    ONE,
    ZERO,
    Expr,
    Index,
    at_least,
    delinearize,
    dense_strides,
    dot,
    equal,
    minimum,
    product,
    total,
)


def _extents_exist(shape: Index) -> Iterable[Requirement]:
    for axis, extent in enumerate(shape):
        yield Requirement(at_least(extent, 0), f"axis {axis} would have extent {{}}", (extent,))


class ViewOp(TensorOp):
    """Every element of the result is one element of `source`."""

    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def source_index(self, index: Index) -> Index:
        raise NotImplementedError

    def verify_view(self, shape: Iterable[Expr] | None = None) -> None:
        self.verify_same_dtype(self.source, self.result)
        if shape is not None:
            self.verify_shape(self.result, tuple(shape))
        self.verify_sizes()


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Puts the source's axes at `axes` of the result, adds the others, and stretches extents of 1.

    ```mlir
    %rows = ftensor.broadcast %bias axes [1] : f32[m, n]
    ```
    """

    name = "ftensor.broadcast"
    SYNTAX: ClassVar = " $source axes $axes : $types"
    axes = prop_def(Ints)

    def source_index(self, index: Index) -> Index:
        pairs = zip(self.axes.data, shape_of(self.source), strict=True)
        return tuple(ZERO if extent is ONE else index[axis] for axis, extent in pairs)

    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        shape = shape_of(self.result)
        return zip(shape_of(self.source), (shape[axis] for axis in self.axes.data), strict=True)

    def requirements(self) -> Iterable[Requirement]:
        return _extents_exist(shape_of(self.result))

    def verify_(self) -> None:
        axes = self.axes.data
        self.verify_rank(self.source, len(axes), "the source")
        self.verify_axes(axes, len(shape_of(self.result)))
        self.expect(list(axes) == sorted(axes), f"axes must rise, got {list(axes)}")
        self.verify_view()


@irdl_op_definition
class SqueezeOp(ViewOp):
    """Drops `axes`, which have extent 1.

    ```mlir
    %flat = ftensor.squeeze %column axes [1] : f32[m]
    ```
    """

    name = "ftensor.squeeze"
    SYNTAX: ClassVar = " $source axes $axes : $types"
    axes = prop_def(Ints)

    def source_index(self, index: Index) -> Index:
        kept = iter(index)
        rank = len(shape_of(self.source))
        return tuple(ZERO if axis in self.axes.data else next(kept) for axis in range(rank))

    def requirements(self) -> Iterable[Requirement]:
        for axis in self.axes.data:
            extent = shape_of(self.source)[axis]
            yield Requirement(equal(extent, 1), f"axis {axis} has extent {{}}, not 1", (extent,))

    def verify_(self) -> None:
        shape = shape_of(self.source)
        self.verify_axes(self.axes.data, len(shape))
        self.verify_view(n for axis, n in enumerate(shape) if axis not in self.axes.data)


def regroup(index: Index, old: Index, new: Index) -> Index:
    """The coordinates in shape `new` of the element at `index` of shape `old`, in row-major order.

    Runs of axes that hold the same count are mapped apart, which keeps the expressions short.
    """
    result: list[Expr] = []
    start = 0
    for end in range(1, len(old) + 1):
        count, done = product(old[start:end]), len(result)
        stops = (s for s in range(done, len(new) + 1) if product(new[done:s]) is count)
        stop = len(new) if end == len(old) else next(stops, None)
        if stop is not None:
            offset = dot(index[start:end], dense_strides(old[start:end]))
            result += delinearize(offset, new[done:stop])
            start = end
    result += [ZERO] * (len(new) - len(result))
    return tuple(ZERO if n is ONE else i for i, n in zip(result, new, strict=True))


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The same elements in row-major order.

    ```mlir
    %heads = ftensor.reshape %x : f32[m, 8, 64]
    ```
    """

    name = "ftensor.reshape"
    SYNTAX: ClassVar = " $source : $types"

    def source_index(self, index: Index) -> Index:
        return regroup(index, shape_of(self.result), shape_of(self.source))

    def requirements(self) -> Iterable[Requirement]:
        old, new = shape_of(self.source), shape_of(self.result)
        yield from _extents_exist(new)
        old_text, new_text = (", ".join(["{}"] * len(shape)) for shape in (old, new))
        complaint = f"cannot reshape [{old_text}] ({{}} elements) to [{new_text}] ({{}} elements)"
        figures = (*old, product(old), *new, product(new))
        yield Requirement(equal(product(old), product(new)), complaint, figures)

    def verify_(self) -> None:
        self.verify_view()


@irdl_op_definition
class PermuteOp(ViewOp):
    """Axis `i` of the result is axis `axes[i]` of the source.

    ```mlir
    %transposed = ftensor.permute %x axes [1, 0] : f32[n, m]
    ```
    """

    name = "ftensor.permute"
    SYNTAX: ClassVar = " $source axes $axes : $types"
    axes = prop_def(Ints)

    def source_index(self, index: Index) -> Index:
        return tuple(index[self.axes.data.index(axis)] for axis in range(len(index)))

    def verify_(self) -> None:
        shape = shape_of(self.source)
        self.verify_rank(self.source, len(self.axes.data), "the source")
        self.verify_axes(self.axes.data, len(shape))
        self.verify_view(shape[axis] for axis in self.axes.data)


@irdl_op_definition
class SliceOp(ViewOp):
    """Element `i` of an axis is the source's `start + i*step`. A step may be negative.

    ```mlir
    %odd = ftensor.slice %x start [0, 1] step [1, 2] : f32[m, n div 2]
    ```
    """

    name = "ftensor.slice"
    SYNTAX: ClassVar = " $source start $start step $step : $types"
    start = prop_def(Values)
    step = prop_def(Values)

    def source_index(self, index: Index) -> Index:
        axes = zip(index, self.start.data, self.step.data, strict=True)
        return tuple(start + i * step for i, start, step in axes)

    def requirements(self) -> Iterable[Requirement]:
        shape = shape_of(self.result)
        yield from _extents_exist(shape)
        last = self.source_index(tuple(extent - 1 for extent in shape))
        for axis, extent in enumerate(shape_of(self.source)):
            complaint = f"element {{}} is outside axis {axis}, of extent {{}}"
            for end in dict.fromkeys((self.start.data[axis], last[axis])):
                # An empty slice may start anywhere.
                for room in (end, extent - 1 - end):
                    yield Requirement(
                        at_least(room * minimum(shape[axis], 1), 0), complaint, (end, extent)
                    )

    def verify_(self) -> None:
        rank = len(shape_of(self.source))
        counts = {len(self.start.data), len(self.step.data)}
        self.expect(counts == {rank}, f"expected {rank} starts and steps")
        self.verify_rank(self.result, rank, "the result")
        self.verify_view()


@irdl_op_definition
class RemapOp(ViewOp):
    """Each element is the source's at `index`: expressions of its own coordinates `d0`, `d1`, ...

    They must lie inside the source.

    ```mlir
    %rolled = ftensor.remap %x[d0, (d1 + 3) mod n] : f32[m, n]
    ```
    """

    name = "ftensor.remap"
    SYNTAX: ClassVar = " $source$index : $types"
    index = prop_def(Values)

    @property
    def own_variables(self) -> list[str]:
        return [str(coordinate(axis)) for axis in range(len(shape_of(self.result)))]

    def source_index(self, index: Index) -> Index:
        own = dict(zip(self.own_variables, index, strict=True))
        return tuple(i.substitute(own) for i in self.index.data)

    def verify_(self) -> None:
        self.verify_rank(self.source, len(self.index.data), "the source")
        self.verify_view()


@irdl_op_definition
class PadOp(TensorOp):
    """The source moved `before` along each axis, with `fill` around it. What sticks out is cropped.

    ```mlir
    %framed = ftensor.pad %x before [1, 1] fill %zero : f32[m + 2, n + 2]
    ```
    """

    name = "ftensor.pad"
    SYNTAX: ClassVar = " $source before $before fill $fill : $types"
    source = operand_def(TensorType)
    fill = operand_def(TensorType)
    before = prop_def(Values)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def requirements(self) -> Iterable[Requirement]:
        pairs = zip(shape_of(self.source), shape_of(self.result), strict=True)
        for axis, (old, new) in enumerate(pairs):
            complaint = f"padding axis {axis} of extent {{}} leaves the negative extent {{}}"
            yield Requirement(at_least(new, 0), complaint, (old, new))

    def verify_(self) -> None:
        self.verify_same_dtype(self.source, self.fill, self.result)
        self.verify_rank(self.fill, 0, "the fill")
        self.verify_rank(self.source, len(self.before.data), "the source")
        self.verify_rank(self.result, len(self.before.data), "the result")
        self.verify_sizes()


@irdl_op_definition
class CatOp(TensorOp):
    """The pieces one after another along `axis`.

    ```mlir
    %both = ftensor.cat (%a, %b) axis 1 : f32[m, n*2]
    ```
    """

    name = "ftensor.cat"
    SYNTAX: ClassVar = " ($pieces) axis $axis : $types"
    pieces = var_operand_def(TensorType)
    axis = prop_def(Int)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def requirements(self) -> Iterable[Requirement]:
        shape = shape_of(self.result)
        for number, piece in enumerate(self.pieces):
            for axis, (have, need) in enumerate(zip(shape_of(piece), shape, strict=True)):
                if axis != self.axis.data:
                    complaint = f"piece {number} has extent {{}} on axis {axis}, expected {{}}"
                    yield Requirement(equal(have, need), complaint, (have, need))
        length = total(shape_of(piece)[self.axis.data] for piece in self.pieces)
        figures = (length, shape[self.axis.data])
        yield Requirement(equal(*figures), "the pieces add up to {}, not {}", figures)

    def verify_(self) -> None:
        self.expect(self.pieces, "needs a piece")
        rank = len(shape_of(self.result))
        self.verify_axes([self.axis.data], rank)
        self.verify_same_dtype(*self.pieces, self.result)
        for piece in self.pieces:
            self.verify_rank(piece, rank, "each piece")
        self.verify_sizes()
