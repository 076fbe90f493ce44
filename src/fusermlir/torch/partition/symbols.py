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
_GUESS = 1024  # for an extent that depends on data; the runtime compiles again if it is far off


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


def symbol_hint(shapes: Any, symbol: Any) -> Any:
    """As `hint`, for a bare symbol of a `ShapeEnv`. Torch 2.10 has the table by its older name."""
    is_renamed = hasattr(shapes, "backed_var_to_val")
    return (shapes.backed_var_to_val if is_renamed else shapes.var_to_val)[symbol]


class Symbols:
    """The symbols that get a value from a graph's inputs, or from the extents of a result."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.sources: dict[str, tuple[int, int | None]] = {}
        self.example: dict[str, int] = {}
        self.guessed: set[str] = set()  # those that depend on data
        self._exprs: dict[Any, Expr | None] = {}
        for position, value in enumerate(inputs):
            if isinstance(value, torch.SymInt) and _is_known(value) and (name := self._bind(value)):
                self.sources[name] = (position, None)
        for position, value in enumerate(inputs):
            self.sources |= {name: (position, axis) for name, axis in self.measure(value).items()}

    def measure(self, value: Any) -> dict[str, int]:
        """Names each extent of a tensor that is a symbol not seen before, and gives its axis."""
        shape = value.shape if _is_strided(value) else ()
        return {name: axis for axis, size in enumerate(shape) if (name := self._bind(size))}

    def _bind(self, size: Any) -> str | None:
        if isinstance(size, int) or size.node.is_nested_int():
            return None
        symbol = size.node.expr
        if not symbol.is_Symbol or self._exprs.get(symbol) is not None:
            return None
        name = f"n{len(self.example)}"
        if _is_known(size):
            self.example[name] = hint(size)
        else:
            bounds = size.node.shape_env.bound_sympy(symbol)
            self.example[name] = int(max(bounds.lower, min(bounds.upper, _GUESS)))
            self.guessed.add(name)
            self._exprs = {key: expr for key, expr in self._exprs.items() if expr is not None}
        self._exprs[symbol] = var(name)
        return name

    def expr(self, size: Any) -> Expr | None:
        if isinstance(size, int):
            return const(size)
        return None if size.node.is_nested_int() else self.convert(size.node.expr)

    def convert(self, expr: Any) -> Expr | None:
        """One of SymPy's."""
        if expr not in self._exprs:
            self._exprs[expr] = self._convert_afresh(expr)
        return self._exprs[expr]

    def _convert_afresh(self, expr: Any) -> Expr | None:
        if expr.is_Integer:
            return const(int(expr))
        if type(expr).__name__ in ("TruncToInt", "FloorToInt"):
            return self._multiple(expr.args[0])
        name, operands = type(expr).__name__, [self.convert(arg) for arg in expr.args]
        known = [operand for operand in operands if operand is not None]
        if len(known) < len(operands):
            return None
        if name in ("Pow", "PowByNatural") and (known[1].constant or 0) > 0:
            return product([known[0]] * known[1].offset)
        return _FUNCTIONS[name](*known) if name in _FUNCTIONS else None

    def _multiple(self, real: Any) -> Expr | None:
        """Upsampling multiplies a size by a float. With one as short as 1.5, that is exact."""
        factor, rest = real.as_coeff_Mul()
        size = self.convert(rest.args[0]) if type(rest).__name__ == "ToFloat" else None
        above, below = float(factor).as_integer_ratio()
        return size * above // below if size is not None and above > 0 and below <= 1024 else None

    def layout(self, value: Any) -> Layout | None:
        if not _is_strided(value):
            return None
        shape = tuple(extent for size in value.shape if (extent := self.expr(size)) is not None)
        strides = tuple(step for size in value.stride() if (step := self._value(size)) is not None)
        if len(shape) < value.ndim or len(strides) < value.ndim:
            return None
        sizes = tuple(extent.evaluate(self.example) for extent in shape)
        return Layout(value.dtype, value.device, shape, sizes, strides)

    def _value(self, size: Any) -> int | None:
        if _is_known(size):
            return int(hint(size))
        expr = self.expr(size)
        return None if expr is None else expr.evaluate(self.example)


def _is_known(size: Any) -> bool:
    """Neither one that depends on data is, nor the ragged extent of a nested tensor."""
    try:
        hint(size)
    except UnknownSize:
        return False
    return True


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
