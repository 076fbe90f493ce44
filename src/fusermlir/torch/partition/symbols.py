"""Torch's symbolic sizes as `Expr`s. Nothing here makes torch add a guard."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from fusermlir.index import Expr, ceil_div, const, maximum, minimum, product, total, var
from fusermlir.torch.graph import Layout

_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "FloorDiv": Expr.__floordiv__,
    "CleanDiv": Expr.__floordiv__,
    "CeilDiv": ceil_div,
    "Mod": Expr.__mod__,
    "PythonMod": Expr.__mod__,
    "Max": lambda *values: reduce(maximum, values),
    "Min": lambda *values: reduce(minimum, values),
    "Identity": lambda value: value,
}


class UnknownSize(Exception):
    """It depends on data."""


def hint(number: Any) -> Any:
    """Its value in the call being compiled."""
    if isinstance(number, int | float):
        return number
    value = None if number.node.is_nested_int() else number.node.hint
    if not isinstance(value, int | float):
        raise UnknownSize
    return value


class Symbols:
    """The symbols that a graph's inputs give a value. Any other size depends on data."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.sources: dict[str, tuple[int, int | None]] = {}
        self.example: dict[str, int] = {}
        self._exprs: dict[Any, Expr | None] = {}
        for position, value in enumerate(inputs):
            if isinstance(value, torch.SymInt):
                self._bind(value, position, None)
        for position, value in enumerate(inputs):
            if _is_strided(value):
                for axis, size in enumerate(value.shape):
                    self._bind(size, position, axis)

    def _bind(self, size: Any, position: int, axis: int | None) -> None:
        if isinstance(size, torch.SymInt) and _is_known(size):
            symbol = size.node.expr
            if symbol.is_Symbol and symbol not in self._exprs:
                name = f"n{len(self.sources)}"
                self._exprs[symbol] = var(name)
                self.sources[name] = (position, axis)
                self.example[name] = hint(size)

    def expr(self, size: Any) -> Expr | None:
        if isinstance(size, int):
            return const(size)
        return None if size.node.is_nested_int() else self._convert(size.node.expr)

    def _convert(self, expr: Any) -> Expr | None:
        if expr not in self._exprs:
            self._exprs[expr] = self._convert_afresh(expr)
        return self._exprs[expr]

    def _convert_afresh(self, expr: Any) -> Expr | None:
        if expr.is_Integer:
            return const(int(expr))
        if type(expr).__name__ in ("TruncToInt", "FloorToInt"):
            return self._whole_multiple(expr.args[0])
        name, operands = type(expr).__name__, [self._convert(arg) for arg in expr.args]
        known = [operand for operand in operands if operand is not None]
        if len(known) < len(operands):
            return None
        if name in ("Pow", "PowByNatural") and (known[1].constant or 0) > 0:
            return product([known[0]] * known[1].offset)
        return _FUNCTIONS[name](*known) if name in _FUNCTIONS else None

    def _whole_multiple(self, real: Any) -> Expr | None:
        """Upsampling multiplies a size by a float, such as 2.0."""
        factor, rest = real.as_coeff_Mul()
        size = self._convert(rest.args[0]) if type(rest).__name__ == "ToFloat" else None
        return size * int(factor) if size is not None and float(factor).is_integer() else None

    def layout(self, value: Any) -> Layout | None:
        if not _is_strided(value):
            return None
        shape = tuple(extent for size in value.shape if (extent := self.expr(size)) is not None)
        if len(shape) < value.ndim or not all(map(_is_known, value.stride())):
            return None
        sizes = tuple(extent.evaluate(self.example) for extent in shape)
        return Layout(value.dtype, value.device, shape, sizes, tuple(map(hint, value.stride())))


def _is_known(size: Any) -> bool:
    """Neither one that depends on data is, nor the ragged extent of a nested tensor."""
    try:
        hint(size)
    except UnknownSize:
        return False
    return True


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
