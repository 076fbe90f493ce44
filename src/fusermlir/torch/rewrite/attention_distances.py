"""Computes what depends only on the distance from query to key once for each distance.

A table of relative positions, or a logarithm of the distance, is too costly to work out for each
score, and would be stored for each pair. A table's gradient is then summed along the diagonals.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusermlir.torch.graph import op_name
from fusermlir.torch.lower.diagonals import along_diagonals, diagonal_sums
from fusermlir.torch.rewrite.attention_biases import added, terms_of
from fusermlir.torch.rewrite.attention_scores import (
    PUTS,
    Scores,
    behind,
    call,
    example,
    is_backward,
    is_repeatable,
    name_of,
    never_save,
    sizes_of,
)

aten = torch.ops.aten

_LOOKUPS = ("embedding", "index")
_COSTLY = (*_LOOKUPS, "log", "log2", "log1p", "pow", "exp", "sqrt", "tanh", "div", "remainder")
_KEEP_ORDER = ("unsqueeze", "view", "_unsafe_view", "expand", "permute", "clone", "alias")
_ALIKE = ("_to_copy", "full_like", "zeros_like", "ones_like", "masked_fill")


class _Distance(NamedTuple):
    """A value that is the same along each diagonal of these `axes`, which count from the end."""

    axes: tuple[int, int]
    first: fx.Node  # a difference of positions that it follows from


def _varying(node: Any) -> list[int]:
    x = example(node)
    sizes = zip(range(-x.ndim, 0), x.shape, x.stride(), strict=True)
    return [a for a, n, step in sizes if not statically_known_true((n == 1) | (step == 0))]


def _counts_up(node: Any) -> bool:
    """Whether it is whole numbers that rise by 1 along one axis, and are alike along the others."""
    name = name_of(node)
    if not name or getattr(example(node), "dtype", None) not in (torch.int32, torch.int64):
        return False
    if len(_varying(node)) != 1:
        return False
    if name == "arange":
        return node.args[2:] in ((), (1,))
    if name in ("add", "sub"):
        return node.args[1] not in _tensors(node.all_input_nodes) and _counts_up(node.args[0])
    keeps = name in (*_KEEP_ORDER, "_to_copy") or (name == "slice" and node.args[4:] in ((), (1,)))
    return keeps and _counts_up(node.args[0])


def _tensors(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if isinstance(example(node), torch.Tensor)]


class _Lines:
    def __init__(self, graph: fx.Graph) -> None:
        self.found: dict[fx.Node, _Distance] = {}
        self._graph, self._lines = graph, dict[fx.Node, fx.Node]()
        for node in graph.nodes:
            if name_of(node) and (distance := self._distance(node)):
                self.found[node] = distance

    def _distance(self, node: Any) -> _Distance | None:
        name, known = name_of(node), [x for x in node.all_input_nodes if x in self.found]
        if name == "sub" and not node.kwargs and all(map(_counts_up, node.args)):
            down, along = sorted(_varying(x)[0] for x in node.args)
            return _Distance((down, along), node) if down != along else None
        if not known or len({self.found[x].axes for x in known}) > 1:
            return None
        axes, first = self.found[known[0]]
        beside, shift = node.all_input_nodes, 0
        if name == "embedding" and known == [node.args[1]]:
            beside, shift = [], 1
        elif name == "index" and node.args[0] not in known:
            places = [n for n, index in enumerate(node.args[1]) if index is not None]
            beside, shift = node.args[1][places[0] :], example(node.args[0]).ndim - places[-1] - 1
            if None in beside or any(example(x).dtype in (torch.bool, torch.uint8) for x in beside):
                return None
        elif name not in _ALIKE and not (
            is_repeatable(node) and torch.Tag.pointwise in _tags(node)
        ):
            return None
        for x in _tensors(x for x in beside if x not in known):
            if not all(-a > example(x).ndim or _is_one(example(x).size(a)) for a in axes):
                return None
        return _Distance((axes[0] - shift, axes[1] - shift), first)

    def line(self, node: Any) -> fx.Node:
        """With the rows' axis of length 1, and one column for each diagonal."""
        if node not in self.found:
            return node  # type: ignore[no-any-return]
        if node not in self._lines:
            with self._graph.inserting_before(node):
                if self.found[node].first is node:
                    self._lines[node] = self._differences(node)
                else:
                    args, options = fx.node.map_arg((node.args, node.kwargs), self.line)
                    self._lines[node] = call(node, node.target, *args, **options)
        return self._lines[node]

    def _differences(self, node: Any) -> fx.Node:
        """From the bottom left corner on."""
        (down, along), sign, starts = self.found[node].axes, 1, []
        for x in node.args:
            (axis,) = _varying(x)
            sign = 1 if axis == down else -1  # the last is the one that is subtracted
            start, end = (-1, None) if axis == down else (0, 1)
            for each in {down, along} & set(range(-example(x).ndim, 0)):
                x = call(node, aten.slice.Tensor, x, each, start, end)
            starts.append(x)
        rows, columns = self._sides(node)
        options = {"dtype": example(node).dtype, "device": example(node).device}
        steps = call(node, aten.arange.default, _count(node, rows, columns), **options)
        steps = call(node, aten.view.default, steps, [-1, *[1] * (-1 - along)])
        return call(node, aten.add.Tensor, call(node, aten.sub.Tensor, *starts), steps, alpha=sign)

    def _sides(self, node: Any) -> list[Any]:
        first = self.found[node].first
        operands: Any = sorted(first.args, key=_varying)
        return [sizes_of(node, x)[_varying(x)[0]] for x in operands]

    def spread(self, node: fx.Node) -> fx.Node:
        line = self.line(node)
        with self._graph.inserting_before(node):
            return call(node, along_diagonals, line, self.found[node].axes, *self._sides(node))


def _tags(node: fx.Node) -> Any:
    return getattr(node.target, "tags", ())


def _is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def _count(like: fx.Node, rows: Any, columns: Any) -> Any:
    if isinstance(rows, int) and isinstance(columns, int):
        return rows + columns - 1
    return call(like, operator.sub, call(like, operator.add, rows, columns), 1)


def _feeding_attention(graph: fx.Graph, distances: Iterable[fx.Node]) -> set[fx.Node]:
    """The first differences of those that reach generated attention."""
    found: set[fx.Node] = set()
    for second in (node for node in graph.nodes if name_of(node) in ("bmm", "mm")):
        if not is_backward(second) and (scores := Scores(second.args[0], second)).are_generated:
            found.update(scores.between)
    return set(behind(found & {*distances}, {*distances}.__contains__))


def compute_by_distance(graph: fx.Graph) -> None:
    """After the scores have been marked to be computed again."""
    lines = _Lines(graph)
    costly = [node for node in lines.found if name_of(node) in _COSTLY]
    feeding = _feeding_attention(graph, lines.found) if costly else set()
    costly = [node for node in costly if lines.found[node].first in feeding]
    for lookup in costly:
        if name_of(lookup) in _LOOKUPS and not is_backward(lookup):
            _sum_along_diagonals(lookup, lines)
    for node, spread in [(node, lines.spread(node)) for node in costly]:
        node.replace_all_uses_with(spread)
        never_save([spread])
    never_save(node for node in feeding if costly and is_repeatable(node))


def _unexpanded(index: Any) -> Any:
    """Equal for indices that broadcast to the same. `vmap` expands them by many steps."""
    axes = index and _varying(index)
    while name_of(index) in ("expand", "view", "unsqueeze"):
        sizes = [[example(x).size(a) for a in _varying(x)] for x in (index, index.args[0])]
        if str(sizes[0]) != str(sizes[1]):
            break
        index = index.args[0]
    return index, axes


def _gradients(lookup: Any) -> Iterable[tuple[fx.Node, Any]]:
    """Each gradient of a table that is looked up so, and that of the result which it comes from."""
    if name_of(lookup) == "index":
        wanted = list(map(_unexpanded, lookup.args[1]))
        for node in [each for each in lookup.graph.nodes if name_of(each) in PUTS]:
            base, indices, grad, *adds = node.args
            is_put = isinstance(base, list) or (name_of(base) == "new_zeros" and adds == [True])
            is_alike = is_put and str(example(grad).shape) == str(example(lookup).shape)
            if is_alike and is_backward(node) and list(map(_unexpanded, indices)) == wanted:
                yield node, grad
        return

    def is_part(node: fx.Node) -> bool:
        return op_name(node.meta.get("original_aten")) == "embedding_dense_backward"

    for node in [each for each in lookup.graph.nodes if is_part(each)]:
        if node.users and not any(map(is_part, node.users)):
            given = _tensors(x for x in behind([node], is_part) if not is_part(x))
            if len(given) == 2 and lookup.args[1] in given:
                yield node, next(x for x in given if x is not lookup.args[1])


def _sum_along_diagonals(lookup: Any, lines: _Lines) -> None:
    table, indices = lookup.args[:2]
    is_embedding = name_of(lookup) == "embedding"
    # Another lookup with the same indices could have such options, and its gradient looks the same.
    others = (
        (user for user in indices.users if name_of(user) == "embedding") if is_embedding else ()
    )
    if any(tuple(user.args[2:4]) not in ((), (-1,), (-1, False)) for user in others):
        return
    for result, grad in list(_gradients(lookup)):
        if str(example(result).shape) == str(example(table).shape):
            with lookup.graph.inserting_before(result):
                if line := _line_of_gradient(grad, lines.found[lookup].axes, result):
                    at = [x and lines.line(x) for x in ([indices] if is_embedding else indices)]
                    result.replace_all_uses_with(added(result, [_put(result, table, at, line)]))


def _line_of_gradient(grad: Any, axes: tuple[int, int], like: fx.Node) -> fx.Node | None:
    rank = example(grad).ndim
    is_turned = name_of(grad) == "permute"
    source, order = grad.args if is_turned else (grad, range(rank))
    order = [axis % rank for axis in order]
    if [order[axis] for axis in axes] != [rank - 2, rank - 1]:
        return None
    parts, shape = [], example(source).shape
    for term in terms_of(source, like) or ():
        count = example(term).ndim
        summed = [a for a in range(count - 2) if count - a > rank or _is_one(shape[a - count])]
        part = call(like, diagonal_sums, term, summed)
        for axis in (*(a for a in range(rank - 2) if _is_one(shape[a])), rank - 2):
            part = call(like, aten.unsqueeze.default, part, axis)
        parts.append(part)
    total = reduce(lambda a, b: call(like, aten.add.Tensor, a, b), parts) if parts else None
    return total and call(like, aten.permute.default, total, order)


def _put(like: fx.Node, table: fx.Node, at: list[Any], line: fx.Node) -> fx.Node:
    """Atomic additions would come in any order, so each row of the table picks its own terms."""
    sizes, (*before, index) = sizes_of(like, table), at
    axis = len(before)
    if any(before) or _is_one_to_one(index):
        zeros = call(like, aten.new_zeros.default, line, sizes)
        return call(like, aten.index_put.default, zeros, at, line, True)
    after = len(sizes) - axis - 1
    rows = call(like, aten.arange.default, sizes[axis], device=example(like).device)
    places = call(like, aten.view.default, index, [-1, 1])
    places = call(like, aten.remainder.Scalar, places, sizes[axis])
    hits = call(like, aten.eq.Tensor, places, rows)
    for _ in range(after):
        hits = call(like, aten.unsqueeze.default, hits, -1)
    flat = [*sizes[:axis], -1, 1, *sizes[axis + 1 :]]
    line = call(like, aten.clone.default, line, memory_format=torch.contiguous_format)
    terms = call(like, aten.view.default, line, flat)
    terms = call(like, aten.where.self, hits, terms, call(like, aten.new_zeros.default, terms, []))
    return call(like, aten.sum.dim_IntList, terms, [axis])


def _is_one_to_one(line: Any) -> bool:
    """Or two to one, as the order of two terms does not matter."""
    line = line.args[0] if name_of(line) == "abs" else line
    while name_of(line) in ("add", "sub", "neg") and len(_tensors(line.all_input_nodes)) == 1:
        line = line.args[0]
    return name_of(line) == "add" and "alpha" in line.kwargs
