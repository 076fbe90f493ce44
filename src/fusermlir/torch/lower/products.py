"""Matrix products. They stay with the library unless `choose_products` makes a node's role ours."""

from __future__ import annotations

from typing import Any

import torch

from fusermlir.dialects.tensor.contraction import summed_in
from fusermlir.errors import FusionError
from fusermlir.index import ONE, Index
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Operand, Result, Value, wrap

PRODUCTS = ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "_int_mm", "_scaled_mm")


def factors_of(product: Any) -> Any:
    """Of a node, ours or torch's. A bias may stand before them, and a dtype or scales after."""
    return product.args[1:3] if "add" in str(product.target) else product.args[:2]


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_outer(a: Index, b: Index, dtype: DType) -> bool:
    return a[-1] is ONE and len(b) > 1 and dtype.kind is Kind.FLOAT and dtype.itemsize > 1


def _product(out: Result, a: Value, b: Value, *, rounds: bool, rough: bool = False) -> Value:
    a, b = a.rounded(), b.rounded()
    if a.dtype.kind in (Kind.BOOL, Kind.COMPLEX) or a.dtype.itemsize != b.dtype.itemsize:
        raise FusionError(f"a product of {a.dtype} is not fused")
    dtype = out.dtype if rounds and out.dtype.is_narrow else summed_in(a.dtype, b.dtype)
    if is_outer(a.shape, b.shape, a.dtype):
        terms = a.widened().expand(out.shape) * b.widened().expand(out.shape)
        return (terms + 0.0).to(dtype)  # a sum starts at +0
    rough |= a.dtype is DType.F32 and out.on_gpu and allows_tf32()
    return wrap(out.builder, out.builder.matmul(a.ssa, b.ssa, dtype, rough=rough))


@lowers("mm", "bmm", "mv", "_int_mm", role=Role.COSTLY)
def _mm(out: Result, a: Value, b: Value, out_dtype: torch.dtype | None = None) -> Value:
    return _product(out, a, b, rounds=True)


@lowers("addmm.default", "baddbmm.default", "addmv.default", role=Role.COSTLY)
def _addmm(
    out: Result, bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    product = _product(out, a, b, rounds=False).to(out.dtype.widened)
    product = product if alpha == 1 else product * out.coefficient(alpha)
    if beta == 0:  # even a NaN is ignored
        return product
    term = out.operand(bias).expand(out.shape)
    return product + (term if beta == 1 else term * out.coefficient(beta))


@lowers("_scaled_mm.default", role=Role.COSTLY)
def _scaled_mm(
    out: Result,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Value:
    whole, shapes = (ONE, ONE), [scale.shape for scale in (scale_a, scale_b)]
    by_lines = shapes == [(out.shape[0], ONE), (ONE, out.shape[1])]
    by_wholes = all(shape == whole[: len(shape)] for shape in shapes)
    if not (by_lines or by_wholes) or scale_result is not None or out.dtype.itemsize == 1:
        raise FusionError("scales for blocks, or of the result, are not fused")
    product = _product(out, a, b, rounds=False, rough=use_fast_accum)
    for scale in (scale_a, scale_b):
        product = product * scale.to(DType.F32).expand(out.shape)
    return product if bias is None else product + bias.rounded().to(DType.F32).expand(out.shape)
