"""Writes a region as a listing: a pure function, which any compiler can take."""

import heapq
import itertools
from typing import Any, NamedTuple

import torch

from bench.harvest.operands import described, read_bytes
from bench.listings import Input, listing
from fusermlir.index import Expr
from fusermlir.torch.graph import Node, Role, is_part
from fusermlir.torch.lower.conversion import Region

NAME = "region"


class Spelled(NamedTuple):
    text: str
    read_bytes: int
    written_bytes: int


def spell(region: Region) -> Spelled:
    """An update becomes a result. So does each dropout's mask, after the others, for the check."""
    # Other random ops are small, and what they draw becomes an input, so that results compare.
    drawn = [n for n in region.nodes if "state" in n.kwargs and n.op != "native_dropout"]
    nodes = [node for node in region.nodes if node not in drawn]
    used = {x for node in nodes for x in node.inputs if x is not node.kwargs.get("state")}
    inputs = [x for x in (*region.inputs, *drawn) if x in used]
    masks = [n for n in nodes if is_part(n) and n.args[0].op == "native_dropout" and n.args[1]]
    updates = [node for node in nodes if node.role is Role.UPDATE]
    results = [*(n for n in region.outputs if n not in masks + drawn), *updates, *masks]
    names = {x: f"x{number}" for number, x in enumerate(inputs)}
    parameters = {names[x]: made for x, made in described(region, inputs).items()}
    body = _statements(nodes, results, names)
    body.append(f"return [{', '.join(_laid_out(names[x], x) for x in results)}]")
    # Ops that make a tensor from nothing take their device from the first input.
    text = listing(NAME, parameters or {"x0": Input(torch.float32, [0])}, body)
    return Spelled(text, read_bytes(region, inputs), sum(x.nbytes for x in results))


def _statements(nodes: list[Node], results: list[Node], names: dict[Node, str]) -> list[str]:
    """Names are used again, so that eager torch frees large values as it goes."""
    last_user = {used: node for node in nodes for used in node.inputs}
    numbers, free, fresh = dict[Node, int](), list[int](), itertools.count()
    lines = []
    for node in nodes:
        call = _call(node, names)
        for used in node.inputs:
            if used in numbers and last_user[used] is node and used not in results:
                heapq.heappush(free, numbers[used])
        numbers[node] = heapq.heappop(free) if free else next(fresh)
        names[node] = f"v{numbers[node]}"
        lines.append(f"{names[node]} = {call}")
    return lines


def _call(node: Node, names: dict[Node, str]) -> str:
    arguments = [_literal(x, names) for x in node.args]
    if is_part(node):
        return "{}[{}]".format(*arguments)
    if node.role is Role.UPDATE:
        return "aten.copy.default({}, {})".format(*arguments)
    if node.op in ("view", "_unsafe_view"):  # the backend may have chosen another layout
        return f"{arguments[0]}.reshape({list(node.tensor.sizes)})"
    options = {key: x for key, x in node.kwargs.items() if key not in ("state", "pin_memory")}
    arguments += [f"{key}={_literal(x, names)}" for key, x in options.items()]
    function = node.target if isinstance(node.target, torch._ops.OpOverload) else node.op
    return f"{function}({', '.join(arguments)})"


def _literal(value: Any, names: dict[Node, str]) -> str:
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal(item, names) for item in value)}]"
    if isinstance(value, Expr):
        return str(value.evaluate({}))
    return "x0.device" if isinstance(value, torch.device) else repr(value)


def _laid_out(name: str, node: Node) -> str:
    layout, axes = node.tensor, range(len(node.tensor.sizes))
    if layout.is_like(layout.dense_in(axes)):
        return f"{name}.contiguous()" if sum(n > 1 for n in layout.sizes) > 1 else name
    if len(axes) == 4 and layout.is_like(layout.dense_in((0, 2, 3, 1))):
        return f"{name}.contiguous(memory_format=torch.channels_last)"
    order = list(layout.order)
    return f"{name}.permute({order}).contiguous().permute({[order.index(a) for a in axes]})"
