"""The nodes around attention's scores, in torch's own graphs."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.analysis.products.chains import FEWEST_KEYS, WIDEST_HEAD
from fusermlir.graphs import reachable
from fusermlir.torch.graph import op_name
from fusermlir.torch.lower.products import factors_of
from fusermlir.torch.partition.symbols import UnknownSize, hint
from fusermlir.torch.rewrite.new_nodes import add_call

aten = torch.ops.aten

PRODUCTS = ("bmm", "baddbmm", "mm", "addmm")
PUTS = ("index_put", "_unsafe_index_put", "flex_lib.zeros_and_scatter")
CASTS = ("_to_copy", "prims.convert_element_type")
COPIES = (*CASTS, "clone", "view", "_unsafe_view", "expand")
_MADE = ("arange", "prims.iota", "full", "ones", "zeros", "scalar_tensor", "tril", "triu")
_DROPS = ("native_dropout", "getitem")
_IS_FIRST = "fusermlir_first_product"
_MODEST = 1e4  # scores beside which a float32 still shows the logarithm of a row's sum


def name_of(node: Any) -> str:
    return op_name(node.target) if isinstance(node, fx.Node) and node.op == "call_function" else ""


def example(node: Any) -> Any:
    found = node.meta.get("val") if isinstance(node, fx.Node) else node
    return found[0] if isinstance(found, tuple | list) else found


def is_backward(node: fx.Node) -> bool:
    return str(node.meta.get("partitioner_tag")).endswith("backward")


def has_rows_of(node: Any, scores: fx.Node) -> bool:
    own, other = example(node), example(scores)
    if not getattr(own, "ndim", 0):
        return False
    return statically_known_true(
        sym_eq((own.numel(), own.size(-1)), (other.numel(), other.size(-1)))
    )


def is_repeatable(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    cheap = torch.Tag.pointwise in tags or getattr(node.target, "is_view", False)
    listed = name_of(node) in (*COPIES, *_MADE, "masked_fill", "along_diagonals")
    return (cheap or listed) and torch.Tag.nondeterministic_seeded not in tags


def _only_moves(node: fx.Node) -> bool:
    return name_of(node) in COPIES[2:] or getattr(node.target, "is_view", False)


def behind(nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool]) -> list[fx.Node]:
    return list(reachable(nodes, lambda node: node.all_input_nodes if through(node) else ()))


def second_product(node: fx.Node) -> fx.Node | None:
    """The nearest that pointwise work leads to."""
    level = [node]
    while level and {"bmm", "mm"}.isdisjoint(map(name_of, level)):
        passing = (n for n in level if n is node or is_repeatable(n) or name_of(n) in _DROPS)
        level = list(dict.fromkeys(u for n in passing for u in n.users if not is_backward(u)))
    return next((each for each in level if name_of(each) in ("bmm", "mm")), None)


def _is_narrow(size: Any) -> bool:
    """It needs no guard, as scores that are computed again are right at any size."""
    try:
        return bool(hint(size) <= WIDEST_HEAD)
    except UnknownSize:
        return False


def uncast(node: Any) -> Any:
    while name_of(node) in COPIES[:2]:
        node = node.args[0]
    return node


def call(like: fx.Node, target: Any, *args: Any, **options: Any) -> fx.Node:
    """A new node, of the same pass and source line as `like`."""
    return add_call(like, target, args, options, like.meta)


def summed_axes(total: Any) -> list[int]:
    """From the end."""
    rank = example(total.args[0]).ndim
    axes = total.args[1] if total.args[1:] else None
    return [axis % rank - rank for axis in axes] if axes and rank else list(range(-rank, 0))


def sizes_of(like: fx.Node, node: Any) -> list[Any]:
    """Numbers, or else new nodes."""
    sizes = enumerate(example(node).shape)
    return [n if isinstance(n, int) else call(like, aten.sym_size.int, node, a) for a, n in sizes]


def _may_be_large(operand: Any) -> bool:
    if name_of(operand) == "scalar_tensor":
        operand = operand.args[0]
    if isinstance(operand, fx.Node):
        return getattr(example(operand), "dtype", None) is not torch.bool
    return isinstance(operand, int | float) and _MODEST < abs(operand) < math.inf


def never_save(nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.setdefault("ac_graph_id", 0)


def firsts_behind(node: fx.Node) -> set[fx.Node]:
    """The first products, of scores that are never saved, that it follows from point by point."""
    sources = behind([node], lambda x: is_repeatable(x) and has_rows_of(x, node))
    return {x for x in sources if x.meta.get(_IS_FIRST) and has_rows_of(x, node)}


def _side_of(scores: fx.Node, second: Any) -> int:
    """An `einsum` may make them the product's second operand."""

    def leads_to(operand: fx.Node) -> bool:
        return scores in behind([operand], lambda x: is_repeatable(x) or name_of(x) in _DROPS)

    return int(leads_to(second.args[1]) and not leads_to(second.args[0]))


class Scores:
    """The nodes from which a second product's operand, or its softmax's, can be computed again."""

    def __init__(self, scores: Any, second: Any) -> None:
        side = _side_of(scores, second)
        self.between, self._values = behind([scores], is_repeatable), second.args[1 - side]
        products = (node for node in self.between if name_of(node) in PRODUCTS)
        self.firsts: list[Any] = [node for node in products if has_rows_of(node, scores)]
        operands = [*(example(factors_of(node)[0]) for node in self.firsts), example(second)]
        widths = (*(x.size(-1) for x in operands[:-1]), example(second).size(-1 - side))
        narrow = all(map(_is_narrow, widths))
        halves = {x.dtype for x in operands} in ({torch.float16}, {torch.bfloat16})
        is_short = statically_known_true(example(scores).size(-1) < FEWEST_KEYS)
        self.are_generated = bool(self.firsts) and narrow and halves and not is_short

    def never_save(self, *more: fx.Node) -> None:
        """Nor a copy of an operand, as a head that is repeated."""
        operands = [self._values, *(x for node in self.firsts for x in factors_of(node))]
        moved = filter(_only_moves, behind(operands, _only_moves))
        never_save((*filter(is_repeatable, self.between), *self.firsts, *moved, *more))
        for first in self.firsts:
            first.meta[_IS_FIRST] = True

    def is_modest(self) -> bool:
        """Whether no mask of large numbers, other than -inf, can hide a whole row."""
        follow = set(self.firsts)
        for node in sorted(self.between):
            if not follow.isdisjoint(node.all_input_nodes):
                follow.add(node)
                others = [] if _only_moves(node) else [x for x in node.args if x not in follow]
                if any(map(_may_be_large, others)):
                    return False
        return all(len(first.args) == 2 for first in self.firsts)
