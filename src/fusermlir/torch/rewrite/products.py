"""Decides which of a graph's matrix products are generated, and which stay with the library."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cache

from fusermlir.analysis.products.gain import Facts, Nature, Verdict, judge
from fusermlir.analysis.products.tilings import Extents
from fusermlir.backend_nvptx import driver
from fusermlir.dialects.atoms import best_atom
from fusermlir.dialects.target import DEFAULT_TARGET, WIDEST_ACCESS
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.effort import instructions_of
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.torch.graph import Graph, Layout, Node, Role, nodes_in
from fusermlir.torch.lower.conversion import LIBRARY
from fusermlir.torch.lower.products import PRODUCTS, allows_tf32, factors_of, is_outer
from fusermlir.torch.lower.values import element_type

_MOVES = ("_to_copy", "prims.convert_element_type", "clone", "cat", "constant_pad_nd")
_REDUCES = ("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var_mean", "gather")
_BACKWARD = 2  # times the instructions of its forward


def _nature(node: Node) -> Nature:
    if node.role in (Role.VIEW, Role.PART) or (node.is_fused and node.op in _MOVES):
        return Nature.MOVES
    if node.is_fused and node.op in _REDUCES:
        return Nature.REDUCES
    return Nature.COMPUTES if node.role is Role.CHEAP else Nature.OTHER


def _effort(node: Node) -> float:
    function = node.op.removesuffix("_backward")
    if function == "pow" and node.args[1] in (2, 3):
        return 2
    if function not in FUNCTIONS:
        return 1
    return instructions_of(function, DType.F32, DType.F32) * (
        1 if function == node.op else _BACKWARD
    )


def _is_aligned(matrices: Layout) -> bool:
    steps = (step for step, n in zip(matrices.strides, matrices.sizes, strict=True) if n > 1)
    return all(step == 1 or not step * matrices.dtype.itemsize % WIDEST_ACCESS for step in steps)


def choose_products(graph: Graph, choice: str) -> None:
    products = [node for node in graph.nodes if node.is_fused and node.op in PRODUCTS]
    products = [node for node in products if not node.team]
    if not products:
        return
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for used in node.inputs:
            users[used].append(node)
    outputs = set(nodes_in(graph.outputs))

    @cache
    def facts(node: Node) -> Facts[Node]:
        count = max((layout.numel for layout in node.layouts), default=0)
        itemsize, leaves = node.nbytes // max(count, 1), node in outputs
        width = max((each.sizes[-1] for each in node.layouts if each.sizes), default=0)
        work = _effort(node), node.op, width
        return Facts(_nature(node), count, itemsize, node.inputs, users[node], leaves, *work)

    def verdict(node: Node) -> Verdict:
        a, b = factors_of(node)
        device, sizes = node.tensor.device, b.tensor.sizes
        sizes, depth = (sizes, -2) if len(sizes) > 1 else ((*sizes, 1), -1)
        if is_outer(a.tensor.shape, b.tensor.shape, element_type(a.tensor.dtype)):
            return Verdict(True, "it is an outer product, and sums nothing")
        if not all(_is_aligned(operand.tensor) for operand in (a, b)):
            return Verdict(False, "an operand's rows are not aligned")
        target = driver.target_of(device.index or 0) if device.type == "cuda" else DEFAULT_TARGET
        tf32 = device.type == "cuda" and allows_tf32()
        rough = tf32 if a.tensor.dtype.itemsize == 4 else node.args[7:8] == (True,)
        first, second = (element_type(operand.tensor.dtype) for operand in (a, b))
        atom = best_atom(first, second, target, rough=rough)
        extents = Extents(math.prod(sizes[:-2]), a.tensor.sizes[-2], sizes[-1], sizes[-2])
        turns = atom is not None and atom.can_turn
        packed = sum(
            x.nbytes
            for x, summed in ((a, -1), (b, depth))
            if 1 not in (x.tensor.strides[-2:] if turns else [x.tensor.strides[summed]])
        )
        return judge(
            node, (a, b), b.tensor.strides[depth] == 1, facts, extents, atom, target, packed
        )

    verdicts = {node: verdict(node) for node in products} if choice == "auto" else {}
    for node in products:
        generates, reason = verdicts.get(node, (choice == "generate", f'products="{choice}"'))
        reason += f"; {node.verdict}" if node.verdict else ""  # why it is not attention
        node.verdict = f"{'generated' if generates else 'left to the library'}: {reason}"
        if not generates:
            node.role, node.reason = Role.TORCH, LIBRARY
