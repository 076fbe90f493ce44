"""The pointwise functions: one row defines one for every level.

A row says which dtypes the function takes, how NumPy evaluates it and how CUDA spells it; a
composite's row gives its definition instead. Operands share one dtype, save for the condition of
`where`. Only `cast` and `where` take narrow floats, and no complex value reaches a kernel.

In a spelling, `{0}` is an operand, `{T}` the operands' C type, `{U}` the unsigned type in which an
integer wraps, and `{f}` the suffix of a float32 function. Helpers are in `cuda_helpers`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusermlir.scalars import composites, numpy_math
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.numpy_math import Ufunc, elementwise, in_double, keeping_integers
from fusermlir.scalars.numpy_types import Array, storage

_DTypes = tuple[DType, ...]

_BOOL = (DType.BOOL,)
_INTEGER = tuple(dtype for dtype in DType if dtype.kind is Kind.INTEGER)
_UNSIGNED = (DType.U8, DType.U64)
_F32, _F64 = (DType.F32,), (DType.F64,)
_I32, _BYTES, _HALVES = (DType.I32,), (DType.I8, DType.U8), (DType.F16, DType.BF16)
_FLOAT = _F32 + _F64
_COMPLEX = (DType.C64, DType.C128)
_EXACT = _BOOL + _INTEGER
_REAL = _INTEGER + _FLOAT
_ORDERED = _BOOL + _REAL
_INEXACT = _FLOAT + _COMPLEX
_NARROW = tuple(dtype for dtype in DType if dtype.is_narrow)

# Result rules: the operands' dtype, unless it is listed.
_TO_BOOL = dict.fromkeys(DType, DType.BOOL)
_TO_REAL = dict(zip(_COMPLEX, _FLOAT, strict=True))
_TO_COMPLEX = dict(zip(_FLOAT, _COMPLEX, strict=True))

_DTYPE_OF = {storage(dtype): dtype for dtype in _ORDERED + _COMPLEX}


@dataclass(frozen=True)
class Function:
    arity: int
    takes: _DTypes
    numpy: Ufunc | None = None
    cuda: Mapping[DType, str] = field(default_factory=dict)  # by the operands' dtype
    gives: Mapping[DType, DType] = field(default_factory=dict)
    # A composite's definition, `expand(emit, *operands)`; None for a primitive.
    expand: Callable[..., Any] | None = None
    selects: bool = False  # the first operand is a bool
    converts: bool = False  # the op states the result's dtype
    template: str = ""  # a user's own function has the CUDA that it was defined with

    @property
    def compares(self) -> bool:
        return self.gives is _TO_BOOL

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        """For every function but `cast`, whose op states it."""
        return self.gives.get(operands[-1], operands[-1])

    def complaint(self, operands: Sequence[DType], result: DType) -> str | None:
        """What is wrong with these dtypes, if anything."""
        if len(operands) != self.arity:
            return f"expects {self.arity} operand{'s' * (self.arity > 1)}, got {len(operands)}"
        if self.selects and operands[0] is not DType.BOOL:
            return f"expects a bool condition, got {operands[0]}"
        dtype, shared = operands[-1], operands[self.selects :]
        if any(other is not dtype for other in shared):
            return f"expects operands of one dtype, got {', '.join(map(str, shared))}"
        if dtype not in self.takes:
            remedy = ": cast it to f32 first" if dtype.widened in self.takes else ""
            return f"does not take {dtype}{remedy}"
        if not self.converts and result is not self.result_dtype(operands):
            return f"of {dtype} gives {self.result_dtype(operands)}, not {result}"
        return None

    def evaluate(self, *operands: Any) -> Array:
        """The function of NumPy values, which broadcast. For `cast`, see `numpy_types.convert`."""
        arrays = [np.asarray(operand) for operand in operands]
        with np.errstate(all="ignore"):
            if self.expand is not None:
                result = self.expand(_NumPyEmit(), *arrays)
            else:
                assert self.numpy is not None
                result = self.numpy(*arrays)
            dtype = self.result_dtype([_DTYPE_OF[arrays[-1].dtype]])
            return np.asarray(result).astype(storage(dtype), copy=False)


class _NumPyEmit:
    def __call__(self, function: str, *operands: Array) -> Array:
        return FUNCTIONS[function].evaluate(*operands)

    def constant(self, value: Number, like: Array) -> Array:
        return np.asarray(value, like.dtype)


def _row(
    arity: int, numpy: Ufunc | None, cuda: Mapping[_DTypes, str | None], **rest: Any
) -> Function:
    """A primitive, of the dtypes that `cuda` lists. A later entry overrides an earlier one."""
    spellings = {dtype: text for dtypes, text in cuda.items() for dtype in dtypes}
    takes = tuple(dtype for dtype in DType if dtype in spellings)
    spelled = {t: text for t, text in spellings.items() if text and t not in _COMPLEX}
    return Function(arity, takes, numpy, spelled, **rest)


def _libm(name: str, numpy: Ufunc, arity: int = 1, also: _DTypes = ()) -> Function:
    call = f"{name}{{f}}({', '.join(f'{{{i}}}' for i in range(arity))})"
    return _row(arity, numpy, {_FLOAT: call, also: None})


def _analytic(name: str, numpy: Ufunc) -> Function:
    return _libm(name, in_double(numpy), also=_COMPLEX)


def _rounding(name: str, numpy: Ufunc) -> Function:
    return _row(1, keeping_integers(numpy), {_FLOAT: f"{name}{{f}}({{0}})", _EXACT: "{0}"})


def _arithmetic(numpy: Ufunc, symbol: str, on_bool: str | None = None) -> Function:
    cuda = {
        _FLOAT: f"{{0}} {symbol} {{1}}",
        _INTEGER: f"({{T}})(({{U}}){{0}} {symbol} ({{U}}){{1}})",
        _COMPLEX: None,
    }
    return _row(2, numpy, cuda | ({_BOOL: f"{{0}} {on_bool} {{1}}"} if on_bool else {}))


def _extremum(numpy: Ufunc, name: str, on_bool: str) -> Function:
    cuda = {_FLOAT: f"{name}_nan{{f}}({{0}}, {{1}})", _INTEGER: f"{name}_int<{{T}}>({{0}}, {{1}})"}
    return _row(2, numpy, cuda | {_BOOL: f"{{0}} {on_bool} {{1}}"})


def _bitwise(numpy: Ufunc, symbol: str, on_bool: str) -> Function:
    cuda = {_INTEGER: f"({{T}})({{0}} {symbol} {{1}})", _BOOL: f"{{0}} {on_bool} {{1}}"}
    return _row(2, numpy, cuda)


def _comparison(numpy: Ufunc, symbol: str, also: _DTypes = ()) -> Function:
    return _row(2, numpy, {_ORDERED: f"{{0}} {symbol} {{1}}", also: None}, gives=_TO_BOOL)


def _test(numpy: Ufunc, on_float: str, on_exact: str, also: _DTypes = ()) -> Function:
    return _row(1, numpy, {_FLOAT: on_float, _EXACT: on_exact, also: None}, gives=_TO_BOOL)


def _composite(arity: int, takes: _DTypes, expand: Callable[..., Any]) -> Function:
    return Function(arity, takes, expand=expand)


_FMOD = _row(2, np.fmod, {_FLOAT: "fmod{f}({0}, {1})", _INTEGER: "trunc_mod<{T}>({0}, {1})"})

FUNCTIONS: dict[str, Function] = {
    "cast": Function(1, tuple(DType), converts=True),
    "where": _row(
        3, np.where, {_ORDERED: "{0} ? {1} : {2}", _NARROW + _COMPLEX: None}, selects=True
    ),
    # Arithmetic. Integers wrap, and their quotient and remainder by zero are zero.
    "add": _arithmetic(np.add, "+", on_bool="||"),
    "sub": _arithmetic(np.subtract, "-"),
    "mul": _arithmetic(np.multiply, "*", on_bool="&&"),
    "div": _row(
        2, numpy_math.divide, {_INEXACT: "{0} / {1}", _INTEGER: "trunc_div<{T}>({0}, {1})"}
    ),
    "mod": _FMOD,
    "fmod": _FMOD,
    "remainder": _row(
        2,
        numpy_math.remainder,
        {_FLOAT: "float_rem({0}, {1})", _INTEGER: "floor_rem<{T}>({0}, {1})"},
    ),
    "pow": _row(
        2, numpy_math.power, {_INEXACT: "pow{f}({0}, {1})", _INTEGER: "int_pow<{T}>({0}, {1})"}
    ),
    "fma": _libm("fma", numpy_math.fma, 3),
    "neg": _row(1, np.negative, {_INEXACT: "-{0}", _INTEGER: "({T})(0 - ({U}){0})"}),
    "abs": _row(
        1,
        np.abs,
        {_INEXACT: "fabs{f}({0})", _INTEGER: "({T})magnitude({0})", _BOOL + _UNSIGNED: "{0}"},
        gives=_TO_REAL,
    ),
    "sign": _row(
        1,
        numpy_math.sign,
        {_REAL: "({T})(({0} > 0) - ({0} < 0))", _BOOL + _UNSIGNED: "({T})({0} != 0)"},
    ),
    "maximum": _extremum(numpy_math.maximum, "max", on_bool="||"),
    "minimum": _extremum(numpy_math.minimum, "min", on_bool="&&"),
    # The same for sort keys, which are never negations and so need not be hidden from ptxas.
    "greater_key": _row(2, np.maximum, {(DType.I32, DType.I64): "max({0}, {1})"}),
    "lesser_key": _row(2, np.minimum, {(DType.I32, DType.I64): "min({0}, {1})"}),
    "copysign": _libm("copysign", np.copysign, 2),
    "nextafter": _libm("nextafter", np.nextafter, 2),
    "ceil": _rounding("ceil", np.ceil),
    "floor": _rounding("floor", np.floor),
    "round": _rounding("rint", np.rint),
    "trunc": _rounding("trunc", np.trunc),
    # Integers. A shift by a negative amount, or by the width or more, shifts every bit out.
    "bitwise_and": _bitwise(np.bitwise_and, "&", on_bool="&&"),
    "bitwise_or": _bitwise(np.bitwise_or, "|", on_bool="||"),
    "bitwise_xor": _bitwise(np.bitwise_xor, "^", on_bool="!="),
    "bitwise_not": _row(1, np.invert, {_INTEGER: "({T})~{0}", _BOOL: "!{0}"}),
    "bitwise_left_shift": _row(2, numpy_math.shift_left, {_INTEGER: "shift_left<{T}>({0}, {1})"}),
    "bitwise_right_shift": _row(
        2, numpy_math.shift_right, {_INTEGER: "shift_right<{T}>({0}, {1})"}
    ),
    "logical_right_shift": _row(
        2, numpy_math.shift_right_logical, {_INTEGER: "shift_right_logical<{T}>({0}, {1})"}
    ),
    "gcd": _row(2, numpy_math.gcd, {_INTEGER: "({T})gcd<{U}>(magnitude({0}), magnitude({1}))"}),
    "philox": _row(4, numpy_math.philox, {(DType.I64,): "philox({0}, {1}, {2}, {3})"}),
    # A float's bits as a signed integer, and back.
    "to_bits": _row(
        1,
        lambda x: x.view(f"i{x.itemsize}"),
        {_F32: "__float_as_int({0})", _F64: "__double_as_longlong({0})"},
        gives={DType.F32: DType.I32, DType.F64: DType.I64},
    ),
    "from_bits": _row(
        1,
        lambda x: x.view(f"f{x.itemsize}"),
        {(DType.I32,): "__int_as_float({0})", (DType.I64,): "__longlong_as_double({0})"},
        gives={DType.I32: DType.F32, DType.I64: DType.F64},
    ),
    # Comparisons and tests.
    "eq": _comparison(np.equal, "==", also=_COMPLEX),
    "ne": _comparison(np.not_equal, "!=", also=_COMPLEX),
    "lt": _comparison(np.less, "<"),
    "le": _comparison(np.less_equal, "<="),
    "gt": _comparison(np.greater, ">"),
    "ge": _comparison(np.greater_equal, ">="),
    "isfinite": _test(np.isfinite, "fabs{f}({0}) < INFINITY", "true", also=_COMPLEX),
    "isinf": _test(np.isinf, "fabs{f}({0}) == INFINITY", "false", also=_COMPLEX),
    "isnan": _test(np.isnan, "{0} != {0}", "false", also=_COMPLEX),
    "isneginf": _test(lambda x: x == -np.inf, "{0} == -INFINITY", "false"),
    "isposinf": _test(lambda x: x == np.inf, "{0} == INFINITY", "false"),
    "isreal": _test(lambda x: x.imag == 0, "true", "true", also=_COMPLEX),
    "signbit": _row(
        1,
        np.signbit,
        {
            _F32: "__float_as_int({0}) < 0",
            _F64: "__double2hiint({0}) < 0",
            _INTEGER: "{0} < 0",
            _BOOL + _UNSIGNED: "false",
        },
        gives=_TO_BOOL,
    ),
    # The math library.
    "acos": _analytic("acos", np.arccos),
    "acosh": _analytic("acosh", np.arccosh),
    "asin": _analytic("asin", np.arcsin),
    "asinh": _analytic("asinh", np.arcsinh),
    "atan": _analytic("atan", np.arctan),
    "atanh": _analytic("atanh", np.arctanh),
    "cos": _analytic("cos", np.cos),
    "cosh": _analytic("cosh", np.cosh),
    "exp": _analytic("exp", np.exp),
    "exp2": _analytic("exp2", np.exp2),
    "expm1": _analytic("expm1", np.expm1),
    "log": _analytic("log", np.log),
    "log10": _analytic("log10", np.log10),
    "log1p": _analytic("log1p", np.log1p),
    "log2": _analytic("log2", np.log2),
    "rsqrt": _analytic("rsqrt", lambda x: 1 / np.sqrt(x)),
    "sin": _analytic("sin", np.sin),
    "sinh": _analytic("sinh", np.sinh),
    "sqrt": _analytic("sqrt", np.sqrt),
    "tan": _analytic("tan", np.tan),
    "tanh": _analytic("tanh", np.tanh),
    "atan2": _libm("atan2", in_double(np.arctan2), 2),
    "hypot": _libm("hypot", in_double(np.hypot), 2),
    "erf": _libm("erf", elementwise(math.erf)),
    "erfc": _libm("erfc", elementwise(math.erfc)),
    "erfcinv": _libm("erfcinv", elementwise(numpy_math.erfcinv)),
    "erfinv": _libm("erfinv", elementwise(numpy_math.erfinv)),
    "lgamma": _libm("lgamma", elementwise(numpy_math.lgamma)),
    # Faster and looser on f32; the `flush` form also gives zero for a subnormal result.
    "exp_approx": _row(1, numpy_math.exp_approx, {_F32: "exp_approx({0})", _F64: "exp({0})"}),
    "exp_flush": _row(1, numpy_math.exp_flush, {_F32: "exp_flush({0})", _F64: "exp({0})"}),
    "exp2_flush": _row(1, numpy_math.exp2_flush, {_F32: "exp2_flush({0})", _F64: "exp2({0})"}),
    "div_approx": _row(2, np.divide, {_F32: "div_approx({0}, {1})", _F64: "{0} / {1}"}),
    "tanh_approx": _row(1, in_double(np.tanh), {_F32: "tanh_approx({0})", _F64: "tanh({0})"}),
    "log1p_approx": _row(1, in_double(np.log1p), {_F32: "log1p_approx({0})", _F64: "log1p({0})"}),
    # `where`, of which the compiler cannot make a branch around a costly operand.
    "select": _row(3, np.where, {_F32: "select({0}, {1}, {2})"}, selects=True),
    "logistic_approx": _row(
        2,
        numpy_math.logistic_approx,
        {_F32: "logistic_approx({0}, {1})", _F64: "{0} / (1 + exp({1}))"},
    ),
    # The nearest value that a narrow float can hold, still as an f32.
    **{
        f"round_to_{dtype}": _row(
            1, numpy_math.rounding_to(dtype), {_F32: f"round_to_{dtype}({{0}})"}
        )
        for dtype in _NARROW
    },
    # The bytes and halves of an i32, lowest first. A digit of an order picks one of eight bytes.
    "join_bytes": _row(
        4,
        numpy_math.join_bytes,
        {_BYTES: "join_bytes({0}, {1}, {2}, {3})"},
        gives=dict.fromkeys(_BYTES, DType.I32),
    ),
    "permute_bytes": _row(3, numpy_math.permute_bytes, {_I32: "(int)__byte_perm({0}, {1}, {2})"}),
    "rotate_right": _row(2, numpy_math.rotate_right, {_I32: "(int)__funnelshift_r({0}, {0}, {1})"}),
    "masked_xor": _row(3, lambda x, mask, y: x & mask ^ y, {_I32: "masked_xor({0}, {1}, {2})"}),
    **{
        f"pair_{dtype}": _row(
            2,
            numpy_math.pair_of(dtype),
            {_F32: f"(int)pack_{dtype}({{0}}, {{1}})"},
            gives={DType.F32: DType.I32},
        )
        for dtype in _HALVES
    },
    **{
        f"fma_pairs_{dtype}": _row(
            3, numpy_math.fma_of_pairs(dtype), {_I32: f"fma_pairs_{dtype}({{0}}, {{1}}, {{2}})"}
        )
        for dtype in _HALVES
    },
    # Complex numbers.
    "real": _row(1, np.real, {_ORDERED: "{0}", _COMPLEX: None}, gives=_TO_REAL),
    "imag": _row(1, np.imag, {_COMPLEX: None}, gives=_TO_REAL),
    "conj": _row(1, np.conj, {_ORDERED: "{0}", _COMPLEX: None}),
    "complex": _row(2, numpy_math.make_complex, {_FLOAT: None}, gives=_TO_COMPLEX),
    # Composites.
    "reciprocal": _composite(1, _INEXACT, composites.reciprocal),
    "sigmoid": _composite(1, _INEXACT, composites.sigmoid),
    "silu": _composite(1, _INEXACT, composites.silu),
    "gelu": _composite(1, _FLOAT, composites.gelu),
    "gelu_tanh": _composite(1, _FLOAT, composites.gelu_tanh),
    "relu": _composite(1, _ORDERED, composites.relu),
    "frac": _composite(1, _REAL, composites.frac),
    "lerp": _composite(3, _INEXACT, composites.lerp),
    "clamp": _composite(3, _ORDERED, composites.clamp),
    "threshold": _composite(3, _ORDERED, composites.threshold),
    "addcmul": _composite(4, _REAL + _COMPLEX, composites.addcmul),
}
