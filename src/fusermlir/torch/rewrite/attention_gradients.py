"""Has attention's backward compute its scores again, from the statistics that the forward saves.

A softmax's gradient sums `weights * their gradients` along each row, which would need all scores
before any of their gradients. That sum is also `result * its gradient`, summed along the head.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from fusermlir.analysis.products.chains import FEWEST_KEYS, WIDEST_HEAD
from fusermlir.torch.graph import op_name
from fusermlir.torch.partition.symbols import UnknownSize, hint

aten = torch.ops.aten

_PRODUCTS = ("bmm", "baddbmm", "mm", "addmm")
_COPIES = ("_to_copy", "prims.convert_element_type", "clone", "view", "_unsafe_view", "expand")
_LINEAR = (*_COPIES, "mul", "native_dropout", "native_dropout_backward", "getitem", "masked_fill")
_REORDERS = ("permute", "transpose", "t", "unsqueeze", "squeeze")
_MADE = ("arange", "prims.iota", "full", "ones", "zeros", "scalar_tensor", "tril", "triu")
_MODEST = 1e4  # scores beside which a float32 still shows the logarithm of a row's sum


def _name(node: Any) -> str:
    return op_name(node.target) if isinstance(node, fx.Node) and node.op == "call_function" else ""


def _example(node: Any) -> Any:
    found = node.meta.get("val")
    return found[0] if isinstance(found, tuple | list) else found


def _is_backward(node: fx.Node) -> bool:
    return str(node.meta.get("partitioner_tag")).endswith("backward")


def _has_rows_of(node: Any, scores: fx.Node) -> bool:
    own, other = _example(node), _example(scores)
    if not getattr(own, "ndim", 0):
        return False
    return statically_known_true(
        sym_eq((own.numel(), own.size(-1)), (other.numel(), other.size(-1)))
    )


def _is_linear(node: fx.Node, scores: fx.Node) -> bool:
    name = _name(node)
    keeps_zeros = name != "masked_fill" or bool(node.args[2] == 0)
    return name in _LINEAR and keeps_zeros and _has_rows_of(node, scores)


def _is_repeatable(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    cheap = torch.Tag.pointwise in tags or getattr(node.target, "is_view", False)
    listed = _name(node) in (*_COPIES, *_MADE, "masked_fill")
    return (cheap or listed) and torch.Tag.nondeterministic_seeded not in tags


def _behind(nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool]) -> list[fx.Node]:
    found = list(dict.fromkeys(nodes))
    for node in found:
        found += [x for x in node.all_input_nodes if through(node) and x not in found]
    return found


def _is_narrow(size: Any) -> bool:
    """It needs no guard, as scores that are computed again are right at any size."""
    try:
        return bool(hint(size) <= WIDEST_HEAD)
    except UnknownSize:
        return False


def _keeps_order(source: fx.Node, view: fx.Node) -> bool:
    """An `einsum` moves axes about, and back."""
    return view is source or all(is_contiguous_or_false(_example(x)) for x in (source, view))


def _forward_path(weights: fx.Node) -> list[fx.Node] | None:
    """From a softmax to the product that alone reads it, that product last."""
    path, in_order = [weights], weights
    while _name(path[-1]) not in _PRODUCTS:
        readers = [user for user in path[-1].users if not _is_backward(user)]
        readers = [r for r in readers if r.op == "output" or r.users]
        readers = [r for r in readers if r.target is not operator.getitem or r.args[1] == 0]
        if len(readers) != 1:
            return None
        (reader,) = readers
        if _name(reader) not in _REORDERS:
            if not _keeps_order(in_order, path[-1]):
                return None
            if _name(reader) not in ("bmm", "mm") and not _is_linear(reader, weights):
                return None
            in_order = reader
        path.append(reader)
    return path if path[-1].args[0] is path[-2] is not path[-1].args[1] else None


def _result_gradient(grad: Any, weights: fx.Node) -> Any:
    """The second product's, if the weights' gradient comes from nothing else."""
    while _name(grad) in (*_LINEAR, *_REORDERS):
        sources = list(filter(_is_backward, grad.all_input_nodes))
        sources = [x for x in sources if len(sources) == 1 or _has_rows_of(x, weights)]
        if len(sources) != 1:
            return None
        (grad,) = sources
    return grad.args[0] if _name(grad) in ("bmm", "mm") else None


def _uncast(node: Any) -> Any:
    while _name(node) in _COPIES[:2]:
        node = node.args[0]
    return node


class _Scores:
    """The nodes from which a second product's operand, or its softmax's, can be computed again."""

    def __init__(self, scores: Any, second: Any) -> None:
        self.between, self._second = _behind([scores], _is_repeatable), second
        products = (node for node in self.between if _name(node) in _PRODUCTS)
        self.firsts: list[Any] = [node for node in products if _has_rows_of(node, scores)]
        operands = [*(_example(node.args[-2]) for node in self.firsts), _example(second)]
        narrow = all(_is_narrow(x.size(-1)) for x in operands)
        halves = {x.dtype for x in operands} in ({torch.float16}, {torch.bfloat16})
        is_short = statically_known_true(_example(scores).size(-1) < FEWEST_KEYS)
        self.are_generated = bool(self.firsts) and narrow and halves and not is_short

    def never_save(self, *more: fx.Node) -> None:
        """Nor a copy of an operand, as a head that is repeated."""
        operands = [self._second.args[1], *(x for node in self.firsts for x in node.args[-2:])]
        moved = filter(_only_moves, _behind(operands, _only_moves))
        for node in (*filter(_is_repeatable, self.between), *self.firsts, *moved, *more):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.setdefault("ac_graph_id", 0)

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


def _may_be_large(operand: Any) -> bool:
    if _name(operand) == "scalar_tensor":
        operand = operand.args[0]
    if isinstance(operand, fx.Node):
        return getattr(_example(operand), "dtype", None) is not torch.bool
    return isinstance(operand, int | float) and _MODEST < abs(operand) < math.inf


def recompute_scores(graph: fx.Graph) -> None:
    for second in graph.find_nodes(op="call_function", target=aten.bmm.default):
        scores = None if _is_backward(second) else _Scores(second.args[0], second)
        if scores and scores.are_generated and "amax" not in map(_name, scores.between):
            scores.never_save()
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        terms: Any = total.args[0]
        if not _is_backward(total) or _name(terms) != "mul" or len(terms.all_input_nodes) != 2:
            continue
        grad, weights = terms.args[0], _uncast(terms.args[1])
        along_rows = list(total.args[1]) in ([-1], [_example(terms).ndim - 1])
        # The gradient of a factor of whole rows is such a sum too, but nothing is taken from it.
        is_subtracted = along_rows and any(_name(user) == "sub" for user in terms.users)
        if is_subtracted and _name(weights) == "div" and _name(weights.args[0]) == "exp":
            path, result_grad = _forward_path(weights), _result_gradient(grad, weights)
            if path and result_grad and _name(weights.args[0].args[0]) == "sub":
                _Softmax(graph, path).rewrite(total, result_grad)


class _Softmax:
    def __init__(self, graph: fx.Graph, path: list[Any]) -> None:
        self._graph, (*self._path, self._result) = graph, path
        self._operand, self._shift = path[0].args[0].args[0].args
        self._scores = _Scores(self._operand, self._result)

    def _call(self, like: fx.Node, target: Any, *args: Any, **options: Any) -> fx.Node:
        node = self._graph.call_function(target, args, options)
        examples = pytree.tree_map_only(fx.Node, _example, args)
        with _example(like).fake_mode:
            node.meta = like.meta | {"val": target(*examples, **options)}
        node.meta.pop("tensor_meta", None)
        return node

    def rewrite(self, total: fx.Node, result_grad: fx.Node) -> None:
        if not self._scores.are_generated:
            return
        with self._graph.inserting_before(total):
            call, pair = self._call, (result_grad, self._result)
            wide = [
                call(total, aten._to_copy.default, x, dtype=_example(total).dtype) for x in pair
            ]
            sums = call(total, total.target, call(total, aten.mul.Tensor, *wide), [-1])
            total.replace_all_uses_with(self._reshaped(sums, total))
        self._scores.never_save(*self._weights_again())

    def _reshaped(self, sums: fx.Node, like: fx.Node) -> fx.Node:
        shape = list(_example(like).shape)
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                shape[axis] = self._call(like, aten.sym_size.int, self._shift, axis)
        return self._call(like, aten.view.default, sums, shape)

    def _weights_again(self) -> list[fx.Node]:
        """The backward's own copy of the path from the softmax. It gives the nodes to recompute."""
        weights, call, scores, shift = self._path[0], self._call, self._operand, self._shift
        with self._graph.inserting_before(weights):
            if is_modest := self._scores.is_modest():
                logarithm = call(weights, aten.log.default, weights.args[1])
                shift = call(weights, aten.add.Tensor, shift, logarithm)
            made = [call(weights, aten.sub.Tensor, scores, shift)]
            made.append(call(weights, aten.exp.default, made[-1]))
            if not is_modest:
                share = call(weights, aten.reciprocal.default, weights.args[1])
                made.append(call(weights, aten.mul.Tensor, made[-1], share))
        copies = {weights: made[-1]}
        for node in self._path[1:]:
            with self._graph.inserting_before(self._result):
                copies[node] = self._copy(node, copies)
        for old, new in copies.items():
            if _name(old) != "native_dropout":
                old.replace_all_uses_with(new, _is_backward)
        powers = weights.args[0]  # the cut merges our copies with what they repeat
        return [powers, powers.args[0], *made, *copies.values()]

    def _copy(self, node: Any, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        if node.target is operator.getitem:
            return copies[node.args[0]]
        if _name(node) != "native_dropout":
            return self._graph.node_copy(node, lambda x: copies.get(x, x))
        mask, rate = next(part for part in node.users if part.args[1] == 1), node.args[1]
        scale = 0.0 if rate == 1 else 1 / (1 - rate)
        return self._call(
            mask, aten.native_dropout_backward.default, copies[node.args[0]], mask, scale
        )


def _only_moves(node: fx.Node) -> bool:
    return _name(node) in _COPIES[2:] or getattr(node.target, "is_view", False)
