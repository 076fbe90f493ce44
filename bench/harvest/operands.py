"""What a region needs of its inputs: the values that it can take, and the bytes that it reads."""

import math
from collections.abc import Callable, Iterator

import torch

from bench.listings import Input
from fusermlir.torch.graph import Layout, Node, Role
from fusermlir.torch.lower.conversion import Region

_NEED_POSITIVE = {"rsqrt": 0, "sqrt": 0, "log": 0, "reciprocal": 0, "div": 1}  # by operand
_MAKE_POSITIVE = ("exp", "var_mean", "var", "linalg_vector_norm", "abs", "sigmoid")
_ALONG_AN_AXIS = ("gather", "index_select", "scatter", "scatter_add")
_BY_LIST = ("index", "_unsafe_index", "index_put", "_unsafe_index_put")
_GATHERS = ("embedding", "gather", "index_select", "index", "_unsafe_index")


def described(region: Region, inputs: list[Node]) -> dict[Node, Input]:
    positive, ranges = set(), dict[Node, range]()
    for node in region.nodes:
        for operand in _positive_operands(node):
            positive.update(_sources(operand, region, _sets_sign))
        for operand, valid in _index_operands(node):
            for source in _sources(operand, region, _sets_value):
                ranges[source] = min(ranges.get(source, valid), valid, key=len)
    return {x: _input(x.tensor, x in positive, ranges.get(x, range(2))) for x in inputs}


def _input(layout: Layout, positive: bool, valid: range) -> Input:
    contiguous = layout.is_like(layout.dense_in(range(len(layout.sizes))))
    strides = None if contiguous else list(layout.strides)
    if layout.dtype.is_floating_point:
        return Input(layout.dtype, layout.sizes, strides, positive=positive)
    if layout.dtype is torch.bool:
        valid = range(2)
    return Input(layout.dtype, layout.sizes, strides, least=valid.start, below=valid.stop)


def _sources(node: Node, region: Region, follow: Callable[[Node], list[Node]]) -> set[Node]:
    members, found, pending = set(region.nodes), {node}, [node]
    while pending:
        if (last := pending.pop()) in members:
            new = set(follow(last)) - found
            pending += new
            found |= new
    return found


def _sets_value(node: Node) -> list[Node]:
    indices = [index for index, _ in _index_operands(node)]
    return [used for used in _read_operands(node) if used not in indices]


def _sets_sign(node: Node) -> list[Node]:
    squares = node.op == "pow" and node.args[1] == 2
    return [] if squares or node.op in _MAKE_POSITIVE else _sets_value(node)


def _positive_operands(node: Node) -> list[Node]:
    at = 0 if node.op == "pow" and node.args[1] not in (1, 2, 3) else _NEED_POSITIVE.get(node.op)
    return [node.args[at]] if at is not None and isinstance(node.args[at], Node) else []


def _index_operands(node: Node) -> Iterator[tuple[Node, range]]:
    if node.op == "embedding":
        yield node.args[1], range(node.args[0].tensor.sizes[0])
    elif node.op in _ALONG_AN_AXIS:
        yield node.args[2], range(node.args[0].tensor.sizes[node.args[1]])
    elif node.op in _BY_LIST:
        axes = zip(node.args[1], node.args[0].tensor.sizes, strict=False)
        yield from ((index, range(size)) for index, size in axes if index is not None)
    elif node.op == "max_pool_backward_from_offsets":
        # Places that lie inside the image in every window, even those at its edge.
        size, _, padding = node.args[3:6]
        middle = padding[0] * size[-1] + padding[-1]
        yield node.args[1], range(middle, middle + min(2, size[-1] - padding[-1]))


def read_bytes(region: Region, inputs: list[Node]) -> int:
    """Slices and gathers read a part of an input, and some ops only look at its shape."""
    parts: dict[Node, dict[Node, int]] = {x: {} for x in inputs}  # by the view or op that reads
    for node in region.nodes:
        if node.role is Role.VIEW or node in parts:
            continue
        for used in _read_operands(node):
            if used.base not in parts:
                continue
            count = _distinct_elements(used)
            if node.op in _GATHERS and used is node.args[0]:
                parts[used.base][node] = min(count, node.tensor.numel)
            else:
                parts[used.base][used] = count
    return sum(
        min(sum(counts.values()), _distinct_elements(x)) * x.tensor.dtype.itemsize
        for x, counts in parts.items()
    )


def _read_operands(node: Node) -> list[Node]:
    if node.op.endswith("_like") or node.op.startswith("new_"):
        return []
    if node.op in ("copy", "copy_", "fill", "zero"):
        return node.inputs[1:]
    if "pool" in node.op and node.op.endswith("backward"):
        return [used for used in node.inputs if used is not node.args[1]]
    return node.inputs


def _distinct_elements(node: Node) -> int:
    layout = node.tensor
    own = math.prod(n for n, step in zip(layout.sizes, layout.strides, strict=True) if step)
    return min(own, _distinct_elements(node.args[0])) if node.role is Role.VIEW else own
