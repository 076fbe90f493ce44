"""The way from a softmax to the product that sums its rows, which an `einsum` may reorder."""

from __future__ import annotations

import math
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.torch.rewrite.attention_scores import (
    COPIES,
    call,
    example,
    is_backward,
    name_of,
    sizes_of,
)

aten = torch.ops.aten

SCALING = ("mul", "native_dropout_backward", "masked_fill")
OWN_GRADIENTS = ("div", "tril", "triu")  # linear in their first argument
LINEAR = (*COPIES, *SCALING, *OWN_GRADIENTS, "permute", "t", "unsqueeze", "squeeze")


def _is_linear(node: fx.Node) -> bool:
    name = name_of(node)
    if name == "div" and (node.kwargs or isinstance(node.args[1], fx.Node)):
        return False
    if name not in LINEAR or (name == "masked_fill" and node.args[2] != 0):
        return False
    return bool(example(node).is_floating_point() and example(node).itemsize > 1)


def _permutation(node: Any) -> list[int] | None:
    rank = example(node).ndim
    if name_of(node) == "permute":
        return [axis % rank for axis in node.args[1]]
    return list(reversed(range(rank))) if name_of(node) == "t" else None


def _keys_in(node: fx.Node, source: fx.Node, keys: int) -> int | None:
    """The axis that `keys` of the source becomes, if it stays one and nothing is broadcast."""
    if (axes := _permutation(node)) is not None:
        return axes.index(keys)

    def place(x: fx.Node, axis: int) -> tuple[Any, ...]:
        shape = example(x).shape
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    wanted, axes = place(source, keys), list(range(example(node).ndim))
    return next((a for a in axes if statically_known_true(sym_eq(place(node, a), wanted))), None)


class Path(NamedTuple):
    keys: dict[Any, int]  # from the softmax to the operand, each with the axis of its keys
    product: Any
    side: int  # of that operand

    @staticmethod
    def of(weights: fx.Node) -> Path | None:
        """If one product alone reads them, and only linear steps lie before it."""
        keys, last = {weights: example(weights).ndim - 1}, weights
        while True:
            readers = [user for user in last.users if not is_backward(user)]
            readers = [
                r for r in readers if r.op == "output" or (r.users and name_of(r) != "sym_size")
            ]
            if len(readers) != 1:
                return None
            (reader,) = readers
            if name_of(reader) in ("bmm", "mm"):
                side = example(last).ndim - 1 - keys[last]
                is_summed = [x is last for x in reader.args[:2]] == [side == 0, side == 1]
                return Path(keys, reader, side) if is_summed else None
            if not _is_linear(reader) or (axis := _keys_in(reader, last, keys[last])) is None:
                return None
            keys[reader], last = axis, reader

    def in_softmax_order(self, rows: fx.Node) -> fx.Node:
        """A value for each row of the operand, moved back to where the softmax has those rows."""
        for node, keys in reversed(self.keys.items()):
            axes = _permutation(node) or ()
            long = (not statically_known_true(n == 1) for n in example(node).shape)
            moved = [axis for axis in compress(axes, long) if axis != axes[keys]]
            if moved != sorted(moved):
                shape = [1 if a == keys else n for a, n in enumerate(sizes_of(rows, node))]
                rows = call(rows, aten.view.default, rows, shape)
                rows = call(rows, aten.permute.default, rows, [*map(axes.index, sorted(axes))])
                rows = call(rows, aten.clone.default, rows, memory_format=torch.contiguous_format)
        return rows
