"""`FusionDefinition`: record a fusion, then run it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import (
    DataType,
    data_type_of,
    element_type,
    optional_element_type,
)
from fusermlir.frontend.descriptors import declaration, memory_order
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.handles import Extent, Scalar, Tensor, Vector
from fusermlir.frontend.ops import Operators
from fusermlir.frontend.recording import Recorder, identifier, recorded
from fusermlir.index import const
from fusermlir.scalars.dtypes import DType, Kind, Number

if TYPE_CHECKING:
    from fusermlir.runtime import Executor, Program


class _Incomplete(FusionError, NotImplementedError):
    """nvFuser raises the second."""


class FusionDefinition:
    def __init__(self, *, name: str = "fusion") -> None:
        self._name = identifier(name)
        self._start()

    def _start(self) -> None:
        self._graph = Graph(self._name)
        self._recorder = Recorder(self._graph)
        self._executor: Executor | None = None
        self.ops = Operators(self._recorder)

    def __enter__(self) -> Self:
        if self._recorder.closed:
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.closed = True

    @recorded
    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: Sequence[bool | None] | bool = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> Tensor:
        """The next input. An extent of -1 is bound on each call.

        Code is compiled for the strides that really arrive, so `contiguity` and `stride_order` are
        never relied on. With `is_cpu` the input is a 0-d host tensor, passed by value.
        """
        graph, sizes = self._graph, [operator.index(size) for size in shape]
        rank = len(sizes)
        if any(size < -1 for size in sizes):
            raise FusionError(f"an extent must be -1 or more, got {sizes}")
        if is_cpu and sizes:
            raise FusionError(f"only a 0-d tensor may be is_cpu, got shape {sizes}")
        order = memory_order(stride_order, rank) if len(stride_order) else range(rank)
        flags = [contiguity] * rank if isinstance(contiguity, bool) else list(contiguity)
        if len(flags) != rank:
            raise FusionError(f"shape {sizes} needs {rank} contiguity flags, got {flags}")
        element = element_type(dtype)
        extents = tuple(graph.symbol() if size == -1 else const(size) for size in sizes)
        value = graph.input(element, extents, scalar=True if is_cpu else None)
        graph.expanded_axes[value] = [a for a, f in zip(order, flags, strict=True) if f is None]
        return Tensor(self.ops, value)

    def from_pytorch(self, tensor: Any, static_sizes: bool = False, **naming: str) -> Tensor:
        """The next input, declared like `tensor`. Extents other than 1 become -1 unless static."""
        return self.define_tensor(
            **declaration(tensor.shape, tensor.stride(), static_sizes),
            dtype=data_type_of(tensor.dtype),
            is_cpu=tensor.is_cpu and tensor.ndim == 0,
            **naming,
        )

    @recorded
    def define_scalar(self, value: Number | None = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or without `value` the next input: a number, by default a Double."""
        element = optional_element_type(dtype)
        if value is None:
            return self._scalar_input(element or DType.F64)
        given = self.ops._scalar(value)
        if given._constant is None:
            raise TypeError(f"expected a number, got {value!r}")
        return self.ops._constant(given._constant, element or given._dtype)

    def _scalar_input(self, dtype: DType) -> Scalar:
        expr = self._graph.symbol(signed=True) if dtype.kind is Kind.INTEGER else None
        value = self._graph.input(dtype, (), scalar=True, equals=expr)
        return Scalar(self.ops, dtype, value=value, expr=expr)

    @recorded
    def define_vector(self, size: int | Sequence[Extent], dtype: DataType = DataType.Int) -> Vector:
        """The next `size` inputs, all integers; or a vector of the given integers."""
        if element_type(dtype) is not DType.I64:
            raise FusionError(f"a vector holds Int, not {dtype}")
        if isinstance(size, Sequence):
            return Vector(map(self.ops._size, self.ops._exprs(size)))
        if size < 0:
            raise FusionError(f"a vector cannot have size {size}")
        return Vector(self._scalar_input(DType.I64) for _ in range(size))

    @recorded
    def add_output(
        self,
        output: Tensor,
        alias_input: Tensor | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Returns `output`; or, with `alias_input`, writes it into that input instead."""
        if isinstance(output, Scalar):
            raise FusionError(f"only a Tensor can be an output, got {output}; use ops.full")
        x = self.ops._tensor(output)
        if alias_input is not None:
            if stride_order is not None:
                raise FusionError("an output that replaces an input keeps that input's layout")
            self._graph.update(self.ops._tensor(alias_input)._value, x._value)
            return
        order = memory_order(stride_order, x.ndim) if stride_order else x._order
        self._graph.emit(ft.OutputOp, (x._value,), order=order)
        self._graph.outputs.append(x._value)

    def module(self) -> ModuleOp:
        """The fusion in the tensor dialect, before anything is known of its arguments."""
        return self._graph.module()

    def _ready(self) -> Executor:
        if self._executor is None:
            from fusermlir.runtime import Executor

            if not self._graph.outputs and not self._graph.updated:
                raise _Incomplete("the fusion has no outputs: call add_output in its definition")
            self._recorder.closed = True
            self._executor = Executor(self.module())
        return self._executor

    def execute(self, inputs: Sequence[Any], *, device: Any = None) -> list[Any]:
        return (self._executor or self._ready()).execute(inputs, device=device)

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        target: Any = None,
        passes: Sequence[ModulePass] | None = None,
    ) -> Program:
        return self._ready().compile(inputs, target=target, passes=passes)

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        return self._ready().evaluate(inputs)
