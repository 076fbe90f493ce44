"""Pads 16-bit matrix products whose rows are not whole multiples of 16 bytes.

cuBLAS has only slow kernels for those. The padding and the cropping fuse with the ops on either
side, and a matrix that two products read, as a gradient is, is padded once.
"""

from collections.abc import Sequence

import torch

from fusermlir.index import const
from fusermlir.torch.graph import Graph, Layout, Node, Role

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
# On an H100, in round figures: a misaligned product runs at a quarter of an aligned one's rate.
_SECONDS_SAVED_A_MULTIPLY = 2 / 160e12 - 2 / 640e12
_SECONDS_A_BYTE = 1 / 3e12
_SECONDS_A_LAUNCH = 5e-6

Padded = dict[tuple[Node, tuple[int, ...]], Node]  # by the matrix, and its extra rows and columns


def pad_products(graph: Graph) -> None:
    padded: Padded = {}
    changed = graph.changed()

    def pad(x: Node, extra: Sequence[int], new: list[Node]) -> Node:
        """`x` with `extra` zeros after each of its last axes."""
        if not any(extra):
            return x
        if _swaps_last_axes(x):
            source = pad(x.args[0], extra[::-1], new)
            new.append(x.derive(Role.VIEW, x.target, source, *x.args[1:], layout=_grown(x, extra)))
            return new[-1]
        widths = [width for after in reversed(extra) for width in (0, after)]
        wide = x.derive(
            Role.CHEAP, aten.constant_pad_nd.default, x, widths, layout=_grown(x, extra)
        )
        new.append(wide if x.owner in changed else padded.setdefault((x, tuple(extra)), wide))
        return new[-1]

    def rewrite(node: Node) -> list[Node] | None:
        extra = _extra(node)
        if extra is None:
            return None
        (m, k, n), (*bias, a, b), new = extra, node.args, list[Node]()
        for at, x in enumerate(bias):
            sizes = x.tensor.sizes
            widths = [w * (size > 1) for w, size in zip((n, m), reversed(sizes), strict=False)]
            bias[at] = pad(x, widths[::-1], new)
        operands = (*bias, pad(a, (m, k), new), pad(b, (k, n), new))
        result = node.derive(Role.TORCH, node.target, *operands, layout=_grown(node, (m, n)))
        result.kwargs, result.reason, result.verdict = node.kwargs, node.reason, node.verdict
        new.append(result)
        for axis, width in ((-2, m), (-1, n)):
            if width:
                strides = result.tensor.strides
                layout = _grown(node, (0, n * (axis == -2)))._replace(strides=strides)
                end = node.tensor.sizes[axis]
                new.append(
                    node.derive(Role.VIEW, aten.slice.Tensor, new[-1], axis, 0, end, layout=layout)
                )
        if not new[-1].tensor.is_like(node.tensor):
            new.append(node.derive(Role.CHEAP, aten.clone.default, new[-1], layout=node.tensor))
        return new

    graph.rewrite(rewrite)
    graph.rewrite(lambda node: _sum_padded_columns(node, padded))
    graph.remove_unused()


def _sum_padded_columns(total: Node, padded: Padded) -> list[Node] | None:
    """A bias's gradient, from the padded matrix: so one kernel can write that and sum it."""
    if total.target is not aten.sum.dim_IntList or not total.is_fused:
        return None
    x, dims = total.args[:2]
    wide = next((wide for (y, extra), wide in padded.items() if y is x and not extra[0]), None)
    if wide is None or len(x.tensor.sizes) != 2 or list(dims or ()) != [0]:
        return None
    columns = x.tensor.sizes[1]
    layout = _grown(total, [wide.tensor.sizes[1] - columns])
    sums = total.derive(Role.COSTLY, total.target, wide, *total.args[1:], layout=layout)
    sums.kwargs = total.kwargs
    part = total.tensor._replace(strides=layout.strides)
    cropped = total.derive(Role.VIEW, aten.slice.Tensor, sums, -1, 0, columns, layout=part)
    copy = total.derive(Role.CHEAP, aten.clone.default, cropped, layout=total.tensor)
    return [wide, sums, cropped, copy]


def _extra(node: Node) -> tuple[int, int, int] | None:
    """The rows, inner elements and columns to add, if that pays."""
    if node.is_fused:  # its operands are packed where they have to be
        return None
    if node.target not in _PRODUCTS or not node.layout or not all(x.layout for x in node.inputs):
        return None
    a, b = (x.tensor for x in node.args[-2:])
    if a.dtype not in (torch.float16, torch.bfloat16) or a.device.type not in ("cuda", "cpu"):
        return None

    def missing(layout: Layout, axis: int) -> int:
        """Only an axis along which memory runs matters."""
        extent = layout.shape[axis].constant
        if extent is None or extent == 1 or layout.strides[axis] != 1 or not extent % 8:
            return 0
        return -extent % (64 if extent > 4096 else 8)

    m, k = missing(a, -2), missing(a, -1) or missing(b, -2)
    n = missing(node.layout, -1)
    copies = [x for x, grows in ((a, m or k), (b, k or n), (node.layout, n)) if grows]
    cost = sum(4 * x.numel * _SECONDS_A_BYTE + _SECONDS_A_LAUNCH for x in copies)
    return (m, k, n) if 0 < cost < a.numel * b.sizes[-1] * _SECONDS_SAVED_A_MULTIPLY else None


def _swaps_last_axes(node: Node) -> bool:
    if node.role is not Role.VIEW:
        return False
    rank = len(node.tensor.sizes)
    if node.op == "transpose":
        return sorted(dim % rank for dim in node.args[1:]) == [rank - 2, rank - 1]
    if node.op == "permute":
        return [dim % rank for dim in node.args[1]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.op == "t" and rank == 2


def _grown(node: Node, extra: Sequence[int]) -> Layout:
    old = node.tensor
    extra = [0] * (len(old.sizes) - len(extra)) + list(extra)
    return old._replace(
        shape=tuple(extent + const(more) for extent, more in zip(old.shape, extra, strict=True)),
        sizes=tuple(size + more for size, more in zip(old.sizes, extra, strict=True)),
    ).dense_in(old.order)
