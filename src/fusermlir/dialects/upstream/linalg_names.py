"""What each named op of `linalg` stands for: its indexing maps and its region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IndexType, IntegerType, f32, i1
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from fusermlir.dialects.upstream.elementwise import scalar_op

_IN_MATH = "exp log log2 log10 log1p ceil floor round sqrt rsqrt sin cos tan tanh erf powf"
# The op for floats, for integers and for bools. A shorter row repeats its last.
_FUNCTIONS: dict[str, tuple[str, ...]] = {
    **{name: (f"math.{name}",) for name in _IN_MATH.split()},
    "abs": ("math.absf",),
    "negf": ("arith.negf",),
    "select": ("arith.select",),
    "add": ("arith.addf", "arith.addi", "arith.ori"),
    "sub": ("arith.subf", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli", "arith.andi"),
    "div": ("arith.divf", "arith.divsi"),
    "div_unsigned": ("arith.divui",),
    **dict.fromkeys(("max", "max_signed"), ("arith.maximumf", "arith.maxsi")),
    **dict.fromkeys(("min", "min_signed"), ("arith.minimumf", "arith.minsi")),
    "max_unsigned": ("arith.maximumf", "arith.maxui"),
    "min_unsigned": ("arith.minimumf", "arith.minui"),
}


class Named(NamedTuple):
    """`axes` has a letter for each axis of each operand; none means that all are alike.

    A capital stands for a window: `H` is the output's `h` times a stride, plus the filter's `h`.
    """

    function: str  # "product", "pool_" and a function, a function, or "" if an attribute says
    axes: str = ""
    casts: bool = False  # its inputs, to the output's type


def _windowed(name: str) -> Named:
    """From a name such as `conv_2d_nchw_fchw` or `pooling_nhwc_max`."""
    words = name.split("_")
    if words[0] == "pooling":
        function, image = "pool_" + "_".join(words[2:]).replace("sum", "add"), words[1]
        window, result = "".join(axis for axis in image if axis in "dhw"), image
    elif len(words) == 2:
        function, (image, window, result) = "product", ["dhw"[-int(words[1][0]) :]] * 3
    else:
        function, (image, window) = "product", words[-2:]
        depthwise = words[0] == "depthwise"
        result = image + "m" * ("m" in window) if depthwise else image.replace("c", "f")
    image = image.translate(str.maketrans("dhw", "DHW"))
    return Named(function, f"{image},{window.translate(_FILTER)},{result}", True)


_FILTER = str.maketrans("dhw", "xyz")
_PRODUCTS = {
    **{"dot": "k,k,", "matvec": "mk,k,m", "vecmat": "k,kn,n", "matmul": "mk,kn,mn"},
    **{"matmul_transpose_a": "km,kn,mn", "matmul_transpose_b": "mk,nk,mn"},
    **{"batch_matvec": "bmk,bk,bm", "batch_vecmat": "bk,bkn,bn", "batch_matmul": "bmk,bkn,bmn"},
    **{"batch_matmul_transpose_a": "bkm,bkn,bmn", "batch_matmul_transpose_b": "bmk,bnk,bmn"},
    **{"batch_reduce_matmul": "bmk,bkn,mn", "mmt4d": "mkac,nkbc,mnab", "contract": ""},
}
_ELEMENTWISE = """exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf
    add sub mul div div_unsigned max min powf select"""
_WINDOWED = """conv_1d conv_2d conv_3d conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d_nchw_fchw
    conv_2d_nhwc_fhwc conv_2d_nhwc_hwcf conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_nhwgc_gfhwc
    conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc
    depthwise_conv_1d_nwc_wcm depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc
    depthwise_conv_2d_nhwc_hwcm depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwc
    depthwise_conv_3d_ndhwc_dhwcm pooling_ncw_max pooling_ncw_sum pooling_nchw_max pooling_nchw_sum
    pooling_nwc_max pooling_nwc_min pooling_nwc_sum pooling_nhwc_max pooling_nhwc_min
    pooling_nhwc_sum pooling_ndhwc_max pooling_ndhwc_min pooling_ndhwc_sum"""

NAMED = {
    **{name: Named(name) for name in _ELEMENTWISE.split()},
    **{name: Named("product", axes, True) for name, axes in _PRODUCTS.items()},
    **{name: _windowed(name) for name in _WINDOWED.split()},
    **dict.fromkeys(("fill", "copy"), Named("copy", casts=True)),
    **dict.fromkeys(("elemwise_unary", "elemwise_binary"), Named("", casts=True)),
    "elementwise": Named(""),
}


def indexing_maps(axes: str, strides: Sequence[int], dilations: Sequence[int]) -> list[AffineMap]:
    """Each of `strides` and `dilations` has an entry for each window, or none."""
    operands = axes.split(",")
    loops = list(dict.fromkeys(c for c in operands[-1] + "".join(operands) if c.islower()))
    index: dict[str, AffineExpr] = {c: AffineExpr.dimension(n) for n, c in enumerate(loops)}
    windows = [c.lower() for c in operands[0] if c.isupper()]
    if {len(strides), len(dilations)} - {0, len(windows)}:
        raise ValueError(f"expected {len(windows)} strides and dilations")
    for n, c in enumerate(windows):
        stride, dilation = (each[n] if each else 1 for each in (strides, dilations))
        index[c.upper()] = index[c] * stride + index[c.translate(_FILTER)] * dilation
    return [AffineMap(len(loops), 0, tuple(index[c] for c in each)) for each in operands]


def implied_block(function: str, types: Sequence[Attribute], cast: str | None) -> Block:
    """`cast` is `cast_signed` or `cast_unsigned`, if the inputs are cast to the output's type."""
    block = Block(arg_types=types)
    emit = _Emitter(block, types[-1])
    *inputs, output = (emit.cast(each, cast) for each in block.args)
    if function in ("copy", "square", "reciprocal") and len(inputs) != 1:
        raise ValueError(f"expected 1 input, got {len(inputs)}")
    if function == "copy":
        (result,) = inputs
    elif function == "product":
        result = emit("add", output, emit("mul", *inputs))
    elif function.startswith("pool_"):
        result = emit(function.removeprefix("pool_"), output, *inputs[:1])
    elif function == "square":
        result = emit("mul", *inputs * 2)
    elif function == "reciprocal":
        result = emit("div", emit.one(), *inputs)
    else:
        result = emit(function, *inputs)
    block.add_op(YieldOp(result))
    return block


class _Emitter(NamedTuple):
    block: Block
    type: Attribute

    def __call__(self, function: str, *operands: SSAValue) -> SSAValue:
        if function not in _FUNCTIONS:
            raise ValueError(f"the function {function} is not supported")
        kind = 0 if isinstance(self.type, AnyFloat) else 2 if self.type == i1 else 1
        row = _FUNCTIONS[function]
        return self._add(row[min(kind, len(row) - 1)], operands, self.type)

    def one(self) -> SSAValue:
        if not isinstance(self.type, AnyFloat):
            raise ValueError(f"expected a float, got {self.type}")
        self.block.add_op(one := ConstantOp(FloatAttr(1.0, self.type)))
        return one.result

    def cast(self, value: SSAValue, cast: str | None) -> SSAValue:
        old, new = value.type, self.type
        if cast is None or old == new:
            return value
        sign = "u" if cast == "cast_unsigned" else "s"
        if isinstance(old, AnyFloat) and isinstance(new, AnyFloat):
            if old.bitwidth == new.bitwidth:
                value, old = self._add("arith.extf", [value], f32), f32
            name = "extf" if old.bitwidth < new.bitwidth else "truncf"
        elif isinstance(old, IntegerType) and isinstance(new, IntegerType):
            name = f"ext{sign}i" if old.bitwidth < new.bitwidth else "trunci"
        elif isinstance(old, IndexType) or isinstance(new, IndexType):
            name = "index_cast"
        else:
            name = f"fpto{sign}i" if isinstance(old, AnyFloat) else f"{sign}itofp"
        return self._add(f"arith.{name}", [value], new)

    def _add(self, name: str, operands: Sequence[SSAValue], type: Attribute) -> SSAValue:
        self.block.add_op(op := scalar_op(name, operands, type))
        return op.results[0]
