"""Writes to an input in place where that saves copying it, as a step of decoding does to its cache.

Functionalisation turns each write into a changed copy of the view written, then of each tensor
that this is a view of, and at last copies the whole input back. This follows those copies from the
input to the `copy_`. If nothing reads one after the next is made, all can be the input's memory.
"""

import heapq
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.torch.graph import CLONED_BASES
from fusermlir.torch.partition.symbols import UnknownSize, hint
from fusermlir.torch.rewrite.strided_views import counts_from_storage, is_view

aten = torch.ops.aten

# Each puts a tensor in the place of a view of another.
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
# The third argument of each has an element for each that is written, or fewer.
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
SMALLEST_SAVING: float = 1 << 20  # bytes; fewer are not worth a launch of torch's


def write_in_place(graph: fx.Graph, remade: Collection[int], *, infers: bool) -> None:
    """`remade` are the positions of outputs that torch makes again, as views of the inputs."""
    for write_back in graph.find_nodes(op="call_function", target=aten.copy_.default):
        writes = _Writes(write_back, remade)
        try:
            worthwhile = writes.follow() or (infers and writes.may_fuse)
        except (_Impossible, UnknownSize):
            continue
        if worthwhile:
            writes.apply()


class _Impossible(Exception):
    """Someone needs a value that a write in place would destroy, or a copy is no view."""


class _Part(NamedTuple):
    """A value that can be held in the input's own memory."""

    example: Any  # a view of the fake input, which says where
    time: int  # how many writes precede it
    since: int  # all writes from this time to that lie within it


class _Writes:
    """Those that lead to one `copy_` into an input."""

    def __init__(self, write_back: Any, remade: Collection[int]) -> None:
        self._write_back, self._remade = write_back, remade
        self._input = write_back.args[0]
        self._path = _path_to(write_back.args[1])
        self._parts = {self._input: _Part(self._input.meta["val"], 0, 0)}
        self._edits: list[Callable[[], None]] = []
        self._time = self._elements = 0
        self._has_custom_op = False

    def follow(self) -> bool:
        """Whether writing in place pays. It changes nothing yet."""
        if self._input.op != "placeholder" or not self._path:
            return False
        pending, seen = sorted(self._input.users), set(self._input.users)
        while pending:  # in the graph's order
            node = heapq.heappop(pending)
            if part := self._visit(node):
                self._parts[node] = part
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
        whole = self._input.meta["val"]
        saving = (hint(whole.numel()) - 4 * self._elements) * whole.dtype.itemsize
        return self._has_custom_op or saving >= SMALLEST_SAVING

    @property
    def may_fuse(self) -> bool:
        """Whether all is one overwrite by index, which a region can do at no cost of a launch."""
        if len(self._path) != 1 or self._input.op != "placeholder":
            return False
        (write,) = self._path
        overwrites = write.target is aten.index_put.default and not any(write.args[3:])
        return overwrites and self._input.users.keys() == {write, self._write_back}

    def apply(self) -> None:
        for edit in self._edits:
            edit()
        graph = self._write_back.graph
        self._write_back.replace_all_uses_with(self._input)
        graph.erase_node(self._write_back)
        for node in reversed(graph.nodes):
            if not node.users and (is_view(node) or node.target is aten.copy.default):
                graph.erase_node(node)

    def _visit(self, node: Any) -> _Part | None:
        source = self._parts.get(node.args[0]) if node.args and _is_node(node.args[0]) else None
        if node is self._write_back:
            last = self._parts.get(node.args[1])
            if not last or last.time != self._time or not _coincide(last.example, source):
                raise _Impossible
        elif node.op == "output":
            kept = (x for at, x in enumerate(node.args[0]) if at not in self._remade)
            if any(_is_node(x) and x in self._parts for x in kept):
                raise _Impossible
        elif source and is_view(node):
            return self._view(node, source)
        elif node in self._path and node.target is auto_functionalized_v2:
            return self._custom_op(node)
        elif node.target is operator.getitem:  # of a custom op's results
            return source if node in self._path and self._is_our_result(node) else None
        elif source and node in self._path:
            return self._write(node, source)
        elif node.target is not aten.sym_size.int:
            self._read(node)
        return None

    def _read(self, node: fx.Node) -> None:
        if any(self._parts[x].time != self._time for x in node.all_input_nodes if x in self._parts):
            raise _Impossible

    def _example(self, op: Any, args: Any, kwargs: Any) -> Any:
        def example(x: fx.Node) -> Any:
            return self._parts[x].example if x in self._parts else x.meta["val"]

        args, kwargs = fx.node.map_arg((args, kwargs), example)
        try:
            with self._input.meta["val"].fake_mode:
                return op(*args, **kwargs)
        except (RuntimeError, ValueError) as error:  # a copy allowed this view, and the input not
            raise _Impossible from error

    def _view(self, node: fx.Node, source: _Part) -> _Part:
        if counts_from_storage(node):
            raise _Impossible
        example = self._example(node.target, node.args, node.kwargs)
        self._edits.append(partial(node.meta.update, val=example))
        tensors = all(isinstance(x, torch.Tensor) for x in (example, source.example))
        is_all = tensors and statically_known_true(example.numel() == source.example.numel())
        return _Part(example, source.time, source.since if is_all else source.time)

    def _write(self, node: Any, base: _Part) -> _Part:
        if node.target is aten.clone.default:
            self._edits.append(partial(_bypass, node))
            return base
        if node.target in _VIEW_OF:
            view = self._example(_VIEW_OF[node.target], (node.args[0], *node.args[2:]), node.kwargs)
            new = self._parts.get(node.args[1])
            if new and new.since <= base.time <= new.time == self._time and _coincide(view, new):
                self._edits.append(partial(_bypass, node))  # the part was changed where it is
                return base._replace(time=self._time)
            self._edits.append(partial(self._copy_into_view, node, view))
            self._elements += hint(view.numel())
        else:
            self._edits.append(partial(self._change_by_index, node, base.example))
            self._elements += hint(node.args[2].meta["val"].numel())
        self._read(node)
        self._time += 1
        return base._replace(time=self._time)

    def _custom_op(self, node: Any) -> _Part:
        """Stands for the base among its results."""
        self._read(node)
        ours = [base for base in node.kwargs["_all_bases"] if base in self._parts]
        # The op's arguments are described by their strides in the base as it was traced.
        if len(ours) != 1 or not _coincide(ours[0].meta["val"], self._parts[ours[0]]):
            raise _Impossible
        position = node.kwargs["_all_bases"].index(ours[0])
        self._edits.append(partial(_spare_clone, node, position))
        self._time += 1
        self._has_custom_op = True
        return self._parts[ours[0]]._replace(time=self._time)

    def _is_our_result(self, node: Any) -> bool:
        return _base_of_result(node) in self._parts

    def _apart(self, node: fx.Node, operand: fx.Node) -> fx.Node:
        """Torch refuses a write whose operands overlap its target."""
        if operand not in self._parts:
            return operand
        with node.graph.inserting_before(node):
            copy = node.graph.call_function(aten.clone.default, (operand,))
        copy.meta.update(node.meta, val=self._example(copy.target, copy.args, {}))
        return copy

    def _copy_into_view(self, scatter: Any, example: Any) -> None:
        base, source, *place = scatter.args
        if source.target is aten.copy.default and source.all_input_nodes[-1] not in self._parts:
            source = source.args[1]  # `copy_` casts and stretches it just so
        with scatter.graph.inserting_before(scatter):
            view = scatter.graph.call_function(
                _VIEW_OF[scatter.target], (base, *place), scatter.kwargs
            )
        scatter.meta["val"] = example
        view.meta.update(scatter.meta)
        scatter.replace_all_uses_with(base)
        scatter.target, scatter.kwargs = aten.copy_.default, {}
        scatter.args = (view, self._apart(scatter, source))

    def _change_by_index(self, node: Any, example: Any) -> None:
        base, *operands = node.args
        node.replace_all_uses_with(base)
        node.target, node.meta["val"] = _IN_PLACE[node.target], example
        node.args = (base, *fx.node.map_arg(operands, partial(self._apart, node)))


def _is_node(value: Any) -> bool:
    return isinstance(value, fx.Node)


def _path_to(changed: Any) -> set[fx.Node]:
    """The writes, and the copies and views between them, that may be what made `changed`.

    It is empty if there is no write among them.
    """
    path, pending, writes = set[fx.Node](), [changed], False
    while pending:
        node = pending.pop()
        if not _is_node(node) or node in path:
            continue
        if node.target in _VIEW_OF:
            pending += node.args[:2]
        elif node.target in _IN_PLACE and not _takes_a_mask(node):
            pending.append(node.args[0])
        elif (base := _base_of_result(node)) is not None:
            path.add(node.args[0])
            pending.append(base)
        elif is_view(node) or node.target is aten.clone.default:
            path.add(node)
            pending.append(node.args[0])
            continue
        else:
            continue
        path.add(node)
        writes = True
    return path if writes else set()


def _takes_a_mask(write: Any) -> bool:
    """That is a select, which fuses."""
    indices = write.args[1] if write.target is aten.index_put.default else ()
    return any(x and x.meta["val"].dtype in (torch.bool, torch.uint8) for x in indices)


def _base_of_result(node: Any) -> Any:
    """A custom op's results end with the new value of each tensor that it changes."""
    if node.target is not operator.getitem or node.args[0].target is not auto_functionalized_v2:
        return None
    call, position = node.args
    bases = call.kwargs["_all_bases"]
    position -= len(call.meta["val"]) - len(bases)
    return bases[position] if position >= 0 else None


def _coincide(x: Any, part: _Part | None) -> bool:
    """Whether they are the same elements of the input, in the same order."""
    y = part.example if part else None
    if y is None or x.dtype is not y.dtype or not statically_known_true(sym_eq(x.shape, y.shape)):
        return False
    return statically_known_true(x.storage_offset() == y.storage_offset()) and all(
        statically_known_true(size == 1) or statically_known_true(a == b)
        for size, a, b in zip(x.shape, x.stride(), y.stride(), strict=True)
    )


def _bypass(node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)


def _spare_clone(call: Any, position: int) -> None:
    bases = call.kwargs["_all_bases"]
    cloned = call.kwargs.get(CLONED_BASES, range(len(bases)))
    call.update_kwarg(CLONED_BASES, tuple(at for at in cloned if at != position))
    first = len(call.meta["val"]) - len(bases)
    for result in [user for user in call.users if user.args[1] == first + position]:
        result.replace_all_uses_with(bases[position])
        call.graph.erase_node(result)
