"""Between a line and the matrix whose diagonals it gives, from the bottom left to the top right.

These functions define the two ops, and run them if they cannot be fused. `axes` are those of the
rows and the columns, from the end. The line lies along the second, and the first has length 1.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusermlir.dialects import tensor as ft
from fusermlir.index import ONE, ZERO
from fusermlir.torch.graph import Role
from fusermlir.torch.lower.indexing import Pairing, write
from fusermlir.torch.lower.table import lowers
from fusermlir.torch.lower.values import Result, Value, wrap


def _places(rows: int, columns: int, like: Tensor) -> Tensor:
    down, along = (torch.arange(n, device=like.device) for n in (rows, columns))
    return along - down[:, None] + (rows - 1)


def along_diagonals(line: Tensor, axes: Sequence[int], rows: int, columns: int) -> Tensor:
    last = line.movedim(tuple(axes), (-2, -1)).squeeze(-2)
    return last[..., _places(rows, columns, line)].movedim((-2, -1), tuple(axes)).contiguous()


def diagonal_sums(x: Tensor, summed: Sequence[int]) -> Tensor:
    """Of the last two axes, in float32, and without the `summed` ones."""
    x = x.float().sum(list(summed)) if summed else x.float()
    rows, columns = x.shape[-2:]
    line = x.new_zeros(*x.shape[:-2], rows + columns - 1)
    return line.index_add(-1, _places(rows, columns, x).flatten(), x.flatten(-2))


@lowers(along_diagonals)
def _along_diagonals(out: Result, line: Value, axes: Sequence[int], *_: Any) -> Value:
    at = [ZERO if n is ONE else ft.coordinate(axis) for axis, n in enumerate(out.shape)]
    down, along = axes
    at[down], at[along] = ZERO, at[along] - at[down] + out.shape[down] - 1
    return wrap(out.builder, out.builder.make(ft.RemapOp, [line.ssa], out.shape, index=tuple(at)))


@lowers(diagonal_sums, role=Role.COSTLY)
def _diagonal_sums(out: Result, x: Value, summed: Sequence[int]) -> Value:
    *batch, down, along = range(x.rank)
    place = ft.coordinate(along) - ft.coordinate(down) + x.shape[down] - 1
    axes = (*(axis for axis in batch if axis not in summed), -1)
    at = Pairing(x.shape, axes, [wrap(out.builder, out.builder.index(place, x.shape))])
    return write(out, out.operand(0).expand(out.shape), at, x, accumulate=True)
