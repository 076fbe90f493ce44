"""Sorts and selections along rows. `generate-sorts` writes them out."""

from __future__ import annotations

from typing import Any

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.sort_keys import key_format
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, wrap

_ANY_LENGTH = 1 << 30


def _ordered(out: Result, function: str, x: Value, dim: int, **options: Any) -> list[Value]:
    if not x.rank:
        raise FusionError("its tensor has rank 0")
    axis = x.axis(dim)
    length, wanted = x.shape[axis].constant, out.shape[axis].constant
    if wanted is None or key_format(out.dtype, length or _ANY_LENGTH, wanted, True) is None:
        raise FusionError("a library does this best")
    results = [(out.dtype, out.shape), (DType.I64, out.shape)]
    settings = tuple({"dim": axis, **options}.items())
    made = out.builder.emit(
        ft.LibraryOp, [x.rounded().ssa], results, function=function, options=settings
    )
    return [wrap(out.builder, ssa) for ssa in made]


@lowers("sort.default", role=Role.COSTLY)
def _sort(out: Result, x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return _ordered(out, "sort", x, dim, descending=descending, stable=False)


@lowers("sort.stable", role=Role.COSTLY)
def _stable_sort(
    out: Result, x: Value, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> list[Value]:
    return _ordered(out, "sort", x, dim, descending=descending, stable=bool(stable))


@lowers("topk", role=Role.COSTLY)
def _topk(
    out: Result, x: Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return _ordered(out, "topk", x, dim, largest=largest, sorted=sorted)
