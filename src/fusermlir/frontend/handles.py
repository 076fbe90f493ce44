"""What a definition's calls return: tensors, scalars and vectors of scalars."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xdsl.ir import SSAValue

from fusermlir.dialects.types import tensor_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DATA_TYPES, DataType
from fusermlir.frontend.nvfuser.values import Value
from fusermlir.frontend.promotion import Tier
from fusermlir.frontend.recording import RecordedOps
from fusermlir.frontend.scheduling.methods import Schedulable
from fusermlir.index import Expr
from fusermlir.scalars.dtypes import DType, Number


def _forward(op: str) -> Callable[..., Any]:
    return lambda *operands: getattr(operands[0]._ops, op)(*operands)


def _both_ways(op: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(op), lambda self, other: getattr(self._ops, op)(other, self)


class Handle(Value):
    """A value of one fusion. Python's operators are its ops: `/` is `div`, and `%` is `mod`."""

    _truth = True
    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    def __init__(self, ops: RecordedOps, dtype: DType, tier: Tier) -> None:
        self._ops = ops
        self._dtype = dtype
        self._tier = tier

    def dtype(self) -> DataType:
        return DATA_TYPES[self._dtype]

    def _as(self, dtype: DType) -> SSAValue:
        """The value in the graph, converted."""
        raise NotImplementedError

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __neg__, __abs__, __invert__ = _forward("neg"), _forward("abs"), _forward("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")

    def __eq__(self, other: object) -> Any:
        return self._compare("eq", other, self is other)

    def __ne__(self, other: object) -> Any:
        return self._compare("ne", other, self is not other)

    def _compare(self, op: str, other: object, truth: bool) -> Any:
        """Records the op. To Python the result says whether the handles are one, so `in` works."""
        ours = other._ops is self._ops if isinstance(other, Handle) else isinstance(other, Number)
        if not ours or self._ops._recorder.closed:
            return truth
        result = getattr(self._ops, op)(self, other)
        result._truth = truth
        return result

    def __bool__(self) -> bool:
        return self._truth

    __hash__ = object.__hash__

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Ops are methods too: `x.sum([1])`."""
            if name.startswith("_") or not hasattr(self._ops, name):
                raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}")
            op = getattr(self._ops, name)
            return lambda *args, **kwargs: op(self, *args, **kwargs)


class Tensor(Handle, Schedulable):
    def __init__(self, ops: RecordedOps, value: SSAValue, *, reduced: bool = False) -> None:
        dtype, self._shape = tensor_of(value)
        # What a reduction leaves promotes as a tensor even if it has no axes.
        super().__init__(
            ops, dtype, Tier.TENSOR if self._shape or reduced else Tier.ZERO_DIMENSIONAL
        )
        self._value = value
        self._order: tuple[int, ...] | None = None  # the layout asked of it as an output

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def shape(self) -> Vector:
        shape: Vector = _forward("shape")(self)
        return shape

    def size(self, dim: int) -> Scalar:
        size: Scalar = _forward("size")(self, dim)
        return size

    def _as(self, dtype: DType) -> SSAValue:
        return self._ops._graph.cast(self._value, dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype().name}{list(self._shape)})"


class Scalar(Handle):
    """A number: a `constant`, a `value` in the graph, or a size. `expr` is it as an index.

    Constants and sizes enter the graph only when something computes with them.
    """

    def __init__(
        self,
        ops: RecordedOps,
        dtype: DType,
        *,
        constant: Number | None = None,
        value: SSAValue | None = None,
        expr: Expr | None = None,
    ) -> None:
        super().__init__(ops, dtype, Tier.SCALAR)
        self._constant = expr.constant if expr is not None else constant
        self._value = value
        self._expr = expr

    def _as(self, dtype: DType) -> SSAValue:
        graph = self._ops._graph
        if self._constant is not None:
            return graph.full(self._constant, dtype)
        if self._value is not None:
            return graph.cast(self._value, dtype)
        assert self._expr is not None
        return graph.cast(graph.index(self._expr), dtype)

    def __repr__(self) -> str:
        known = self._constant if self._expr is None else self._expr
        return f"Scalar({self.dtype().name}{'' if known is None else f' {known}'})"


class Vector(list[Scalar]):
    """A list of integer scalars, such as a shape."""

    @property
    def size(self) -> int:
        return len(self)

    def at(self, index: int) -> Scalar:
        if not -len(self) <= index < len(self):
            raise FusionError(f"index {index} is out of range for a vector of {len(self)}")
        return self[index]


Operand = Handle | Number
ScalarLike = Scalar | Number
Extent = Scalar | int
