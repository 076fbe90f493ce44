"""The types of values: scalars, tensors and buffers. Each wraps a plain record, its `data`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from xdsl.ir import SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from fusermlir.dialects.attributes import Int, Plain, SpaceAttr, Values, listed
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.index import ONE, Expr, Facts, Index, dense_strides, product
from fusermlir.scalars.dtypes import DTYPES, DType

_MAX_RANK = 64


@irdl_attr_definition
class ScalarType(Plain[DType], TypeAttribute):
    """One element: `f32`."""

    name = "fuser.scalar"

    def text(self) -> str:
        return self.data.text

    @classmethod
    def read(cls, parser: AttrParser) -> DType:
        return DTYPES[parser.parse_keyword_in(DTYPES)]


@cache
def scalar_type(dtype: DType) -> ScalarType:
    return ScalarType(dtype)


class Tensor(NamedTuple):
    dtype: DType
    shape: Index

    @property
    def numel(self) -> Expr:
        return product(self.shape)


@irdl_attr_definition
class TensorType(Plain[Tensor], TypeAttribute):
    """A whole tensor, with no layout: `bf16[m, 4096]`."""

    name = "ftensor.tensor"

    def text(self) -> str:
        return f"{self.data.dtype}{listed(self.data.shape)}"

    @classmethod
    def read(cls, parser: AttrParser) -> Tensor:
        dtype, shape = ScalarType.read(parser), Values.read(parser)
        if len(shape) > _MAX_RANK:
            parser.raise_error(f"rank {len(shape)} is above the limit of {_MAX_RANK}")
        return Tensor(dtype, shape)

    def mentions(self) -> Iterable[Expr]:
        return self.data.shape

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Tensor:
        return Tensor(self.data.dtype, tuple(map(rewrite, self.data.shape)))


def tensor_type(dtype: DType, shape: Iterable[Expr]) -> TensorType:
    return TensorType(Tensor(dtype, tuple(shape)))


class Buffer(NamedTuple):
    dtype: DType
    shape: Index
    strides: Index  # in elements
    space: Space
    align: int  # of the first element's address, in bytes

    @property
    def numel(self) -> Expr:
        return product(self.shape)

    @property
    def is_single_register(self) -> bool:
        return self.space is Space.REGISTER and self.numel is ONE

    def is_dense(self, facts: Facts) -> bool:
        """Whether its offsets are just those from 0 up to `numel`."""
        axes, step = list(zip(self.shape, self.strides, strict=True)), ONE
        axes = [axis for axis in axes if not facts.same(axis[0], ONE)]
        while following := next((axis for axis in axes if facts.same(axis[1], step)), None):
            axes.remove(following)
            step *= following[0]
        return not axes


@irdl_attr_definition
class BufferType(Plain[Buffer], TypeAttribute):
    """Memory: `bf16[m, 64] global strides [pitch, 1] align 2`.

    Strides default to dense row-major, and the alignment to 16 bytes.
    """

    name = "fuser.buffer"

    def text(self) -> str:
        dtype, shape, strides, space, align = self.data
        text = f"{dtype}{listed(shape)} {space}"
        if strides != dense_strides(shape):
            text += f" strides {listed(strides)}"
        return text if align == WIDEST_ACCESS else f"{text} align {align}"

    @classmethod
    def read(cls, parser: AttrParser) -> Buffer:
        start = parser.pos
        dtype, shape = TensorType.read(parser)
        space = SpaceAttr.read(parser)
        strided = parser.parse_optional_keyword("strides")
        strides = Values.read(parser) if strided else dense_strides(shape)
        if len(strides) != len(shape):
            parser.raise_error(f"expected {len(shape)} strides, got {len(strides)}", start)
        align = Int.read(parser) if parser.parse_optional_keyword("align") else WIDEST_ACCESS
        if align < 1 or align & (align - 1):
            parser.raise_error(f"an alignment is a power of two, got {align}", start)
        return Buffer(dtype, shape, strides, space, align)

    def mentions(self) -> Iterable[Expr]:
        return self.data.shape + self.data.strides

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Buffer:
        shape, strides = (tuple(map(rewrite, part)) for part in self.data[1:3])
        return self.data._replace(shape=shape, strides=strides)


def buffer_type(
    dtype: DType,
    shape: Iterable[Expr],
    space: Space = Space.GLOBAL,
    strides: Index | None = None,
    align: int = WIDEST_ACCESS,
) -> BufferType:
    shape = tuple(shape)
    strides = dense_strides(shape) if strides is None else strides
    return BufferType(Buffer(dtype, shape, strides, space, align))


def tensor_of(value: SSAValue) -> Tensor:
    assert isinstance(value.type, TensorType)
    return value.type.data


def shape_of(value: SSAValue) -> Index:
    """Of a tensor or a buffer."""
    assert isinstance(value.type, TensorType | BufferType)
    return value.type.data.shape


def buffer_of(value: SSAValue) -> Buffer:
    assert isinstance(value.type, BufferType)
    return value.type.data


def dtype_of(value: SSAValue) -> DType:
    """Of a scalar, a tensor or a buffer."""
    if isinstance(value.type, ScalarType):
        return value.type.data
    assert isinstance(value.type, TensorType | BufferType)
    return value.type.data.dtype


def with_axis(shape: Index, axis: int, *extents: Expr) -> Index:
    """`shape` with these in place of one axis."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])
