"""Has attention's backward compute its scores again, from the statistics that the forward saves.

A softmax's gradient sums `weights * their gradients` along each row, which would need all scores
before any of their gradients. That sum is also `result * its gradient`, summed along the head.
"""

from collections import Counter
from typing import Any

import torch
from torch import fx

from fusermlir.torch.rewrite.attention_paths import LINEAR, OWN_GRADIENTS, SCALING, Path
from fusermlir.torch.rewrite.attention_scores import (
    PUTS,
    Scores,
    behind,
    call,
    example,
    has_rows_of,
    is_backward,
    is_repeatable,
    name_of,
    summed_axes,
    uncast,
)

aten = torch.ops.aten


def _is_softmax(node: Any) -> bool:
    return name_of(node) == "div" and name_of(node.args[0]) == "exp"


def _factors(path: list[Any]) -> Counter[Any]:
    """What scales or masks the weights, or their gradient, along a path."""
    scaling = (node for node in path if name_of(node) in SCALING)
    factors = Counter[Any](uncast(x) for node in scaling for x in node.args if x not in path)
    others = (node for node in path if name_of(node) in OWN_GRADIENTS and not _is_softmax(node))
    return factors + Counter((node.target, node.args[1:], bool(node.kwargs)) for node in others)


def _result_gradient(grad: Any, path: Path) -> Any:
    """The second product's, if the weights' gradient comes from it by that path reversed.

    A hook or a custom function may scale it otherwise.
    """
    (weights, *_), back = path.keys, [grad]
    while name_of(grad) in LINEAR:
        sources = list(filter(is_backward, grad.all_input_nodes))
        sources = [x for x in sources if len(sources) == 1 or has_rows_of(x, weights)]
        if len(sources) != 1:
            return None
        back.append(grad := sources[0])
    is_reversed = name_of(grad) in ("bmm", "mm") and _factors(back) == _factors([*path.keys])
    return grad.args[path.side] if is_reversed else None


def _is_summed_again(total: fx.Node) -> bool:
    """Whether the scores' gradients are summed along the queries or the keys, as for a table.

    Those sums nearly cancel, which would bring out the rounding of the result.
    """
    found = [each for user in total.users for each in user.users if name_of(each) == "sub"]
    for node in found:
        if name_of(node) == "sum" and max(summed_axes(node), default=0) >= -2:
            return True
        if name_of(node) in PUTS:
            return True
        if is_repeatable(node) or name_of(node) in ("sum", "slice_scatter"):
            found += [user for user in node.users if user not in found]
    return False


def recompute_scores(graph: fx.Graph) -> None:
    for second in graph.find_nodes(op="call_function", target=aten.bmm.default):
        scores = None if is_backward(second) else Scores(second.args[0], second)
        if scores and scores.are_generated and "amax" not in map(name_of, scores.between):
            scores.never_save()
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        terms: Any = total.args[0]
        if not is_backward(total) or name_of(terms) != "mul" or len(terms.all_input_nodes) != 2:
            continue
        grad, weights = terms.args[0], uncast(terms.args[1])
        along_rows = list(total.args[1]) in ([-1], [example(terms).ndim - 1])
        # The gradient of a factor of whole rows is such a sum too, but nothing is taken from it.
        is_subtracted = along_rows and any(name_of(user) == "sub" for user in terms.users)
        if is_subtracted and _is_softmax(weights):
            path = Path.of(weights)
            result_grad = _result_gradient(grad, path) if path else None
            if path and result_grad and name_of(weights.args[0].args[0]) == "sub":
                _Softmax(graph, path).rewrite(total, result_grad)


class _Softmax:
    def __init__(self, graph: fx.Graph, path: Path) -> None:
        self._graph, self._path, self._result = graph, path, path.product
        self._steps = list(path.keys)
        self._operand, self._shift = self._steps[0].args[0].args[0].args
        self._scores = Scores(self._operand, self._result)

    def rewrite(self, total: fx.Node, result_grad: fx.Node) -> None:
        if not self._scores.are_generated:
            return
        is_exact = _is_summed_again(total)
        self._factor_out_weights(total)
        if not is_exact:
            self._take_from_result(total, result_grad)
        self._scores.never_save(*self._weights_again())

    def _factor_out_weights(self, total: Any) -> None:
        """`grad * weights - weights * total` takes an instruction more."""
        terms = total.args[0]
        grad, weights = terms.args
        for node in list(terms.users):
            taken: Any = node.args[1] if name_of(node) == "sub" and not node.kwargs else None
            if name_of(taken) == "mul" and taken.args == (weights, total):
                with self._graph.inserting_before(node):
                    rest = call(node, aten.sub.Tensor, grad, total)
                node.target, node.args = aten.mul.Tensor, (weights, rest)

    def _take_from_result(self, total: fx.Node, result_grad: fx.Node) -> None:
        with self._graph.inserting_before(total):
            pair = result_grad, self._result
            wide = [call(total, aten._to_copy.default, x, dtype=example(total).dtype) for x in pair]
            terms = call(total, aten.mul.Tensor, *wide)
            sums = call(total, total.target, terms, [-1 - self._path.side])
            total.replace_all_uses_with(self._reshaped(self._path.in_softmax_order(sums), total))

    def _reshaped(self, sums: fx.Node, like: fx.Node) -> fx.Node:
        shape = list(example(like).shape)
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                shape[axis] = call(like, aten.sym_size.int, self._shift, axis)
        return call(like, aten.view.default, sums, shape)

    def _weights_again(self) -> list[fx.Node]:
        """The backward's own copy of the path from the softmax. It gives the nodes to recompute."""
        weights, scores, shift = self._steps[0], self._operand, self._shift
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
        for node in self._steps[1:]:
            with self._graph.inserting_before(self._result):
                copies[node] = self._graph.node_copy(node, lambda x: copies.get(x, x))
        for old, new in copies.items():
            old.replace_all_uses_with(new, is_backward)
        powers = weights.args[0]  # the cut merges our copies with what they repeat
        given = (x for x in _factors(self._steps) if isinstance(x, fx.Node))
        factors = filter(is_repeatable, behind(given, is_repeatable))
        return [powers, powers.args[0], *made, *copies.values(), *factors]
