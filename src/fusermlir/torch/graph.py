"""A torch graph in a form that is cheap to rewrite: no fake tensors, and sizes as `Expr`s."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fusermlir.index import Index

# The results of these have the strides of the part of a tensor that they replace.
KEEP_GAPS = ("copy", "slice_scatter", "select_scatter")
# Of the tensors that a custom op changes, those that torch's wrapper of it is to copy first.
CLONED_BASES = "_only_clone_these_bases"


class Layout(NamedTuple):
    """A tensor but for its data. `sizes` and `strides` are those of the call being compiled."""

    dtype: torch.dtype
    device: torch.device
    shape: Index
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost."""
        axes = range(len(self.sizes))
        return tuple(sorted(axes, key=lambda a: (-self.strides[a], self.sizes[a] == 1, a)))

    @property
    def is_dense(self) -> bool:
        return self.is_like(self.dense_in(self.order))

    def dense_in(self, order: Sequence[int]) -> Layout:
        strides, step = [0] * len(order), 1
        for axis in reversed(order):
            strides[axis] = step
            step *= max(self.sizes[axis], 1)
        return self._replace(strides=tuple(strides))

    def at(self, symbols: Mapping[str, int]) -> Layout:
        """At other sizes. That is a guess, unless it is dense or has just those sizes."""
        sizes = tuple(extent.evaluate(symbols) for extent in self.shape)
        return self if sizes == self.sizes else self._replace(sizes=sizes).dense_in(self.order)

    def is_like(self, other: Layout) -> bool:
        """Whether each element is at the same offset in both."""
        axes = zip(self.sizes, self.strides, other.strides, strict=True)
        return not self.numel or all(size == 1 or a == b for size, a, b in axes)


class Role(enum.Enum):
    INPUT = enum.auto()  # an argument of the graph, or a constant
    TORCH = enum.auto()  # runs as it is
    VIEW = enum.auto()  # repeated for each user: in a region as an index map, or else by torch
    CHEAP = enum.auto()  # fused, and may be computed again by another region
    COSTLY = enum.auto()  # fused, and computed once
    PART = enum.auto()  # one result of a fused op that has several
    UPDATE = enum.auto()  # a fused `copy_` into an input


@dataclass(eq=False, repr=False)
class Node:
    name: str
    role: Role
    target: Any = None  # the op, or a constant's value
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None  # of a tensor with known sizes
    parts: tuple[Layout | None, ...] = ()  # of an op with several results
    line: tuple[str, int] | None = None  # in the user's code
    reason: str | None = None  # why an op that works on tensors stays with torch
    verdict: str | None = None  # of a matrix product: why it is generated, or why not
    team: str | None = None  # of a product that must share its region with others, as in attention
    is_number: bool = False  # a float that Python computes; its layout is a host scalar's
    is_negated: bool = False  # by a flag, which a kernel would not see
    # The symbols that depend on data and get their values from this result, each with its axis.
    measures: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name

    @property
    def tensor(self) -> Layout:
        assert self.layout is not None, self.name
        return self.layout

    @property
    def op(self) -> str:
        return op_name(self.target)

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys(nodes_in((self.args, tuple(self.kwargs.values())))))

    @property
    def layouts(self) -> list[Layout]:
        return [layout for layout in (self.layout, *self.parts) if layout]

    @property
    def nbytes(self) -> int:
        return sum(layout.numel * layout.dtype.itemsize for layout in self.layouts)

    @property
    def is_fused(self) -> bool:
        return self.role not in (Role.INPUT, Role.TORCH, Role.VIEW)

    @property
    def base(self) -> Node:
        """The node whose memory this one views."""
        node = self
        while node.role is Role.VIEW:
            node = node.args[0]
        return node

    @property
    def owner(self) -> Node:
        """As `base`, but also through the views that torch makes."""
        node = self.base
        while node.is_torchs_view or (is_part(node) and node.args[0].is_torchs_view):
            node = node.args[0].base
        return node.args[0] if node.is_fused_write else node

    @property
    def written(self) -> list[Node]:
        """The tensors that this op changes in place."""
        if CLONED_BASES in self.kwargs:
            bases = enumerate(self.kwargs["_all_bases"])
            return [base for at, base in bases if at not in self.kwargs[CLONED_BASES]]
        schema = getattr(self.target, "_schema", None)
        if schema is None or not schema.is_mutable:
            return []
        given = dict(zip((x.name for x in schema.arguments), self.args, strict=False)) | self.kwargs
        return list(nodes_in([given.get(x.name) for x in schema.arguments if x.is_write]))

    @property
    def mutates(self) -> bool:
        """Whether torch changes a tensor here, so that no read may move across."""
        return self.role is Role.TORCH and bool(self.written)

    @property
    def is_fused_write(self) -> bool:
        """Whether a region changes a part of an input here. The result is that input itself."""
        return self.role is Role.COSTLY and self.target is torch.ops.aten.index_put_.default

    @property
    def is_torchs_view(self) -> bool:
        """Whether torch makes a view here that no region can, as `as_strided` does."""
        return self.role is Role.TORCH and getattr(self.target, "is_view", False)

    def replace_inputs(self, replace: Callable[[Node], Any]) -> None:
        self.args = map_leaves(self.args, Node, replace)
        self.kwargs = map_leaves(self.kwargs, Node, replace)

    def derive(self, role: Role, target: Any, *args: Any, layout: Layout) -> Node:
        """A node that a rewrite of this one adds."""
        return Node(f"{self.name}_{op_name(target)}", role, target, args, {}, layout, (), self.line)


@dataclass
class Graph:
    inputs: list[Node]
    nodes: list[Node]  # in a valid order, without the inputs
    outputs: list[Any]
    # The first outputs are the user's and have the strides torch expects. The rest are saved.
    visible: int
    # For each symbol, the input that is it, or the input and the axis whose extent it is.
    symbols: dict[str, tuple[int, int | None]]
    example: dict[str, int]
    guessed: frozenset[str] = frozenset()  # the symbols that depend on data

    def copy(self) -> Graph:
        twins = {node: replace(node) for node in (*self.inputs, *self.nodes)}
        for twin in twins.values():
            twin.replace_inputs(twins.__getitem__)
        inputs, nodes, outputs = map_leaves(
            (self.inputs, self.nodes, self.outputs), Node, twins.__getitem__
        )
        return replace(self, inputs=inputs, nodes=nodes, outputs=outputs)

    def remove_unused(self) -> None:
        used = set(nodes_in(self.outputs))
        kept = []
        for node in reversed(self.nodes):
            # Torch has removed its own dead ops, so those that are left have effects.
            if node in used or node.role in (Role.TORCH, Role.UPDATE) or node.is_fused_write:
                kept.append(node)
                used.update(node.inputs)
        self.nodes = kept[::-1]

    def rewrite(self, rewrite: Callable[[Node], Sequence[Node] | None]) -> None:
        """Replace nodes by lists of nodes, whose last is the result and may be an earlier node."""
        results: dict[Node, Node] = {}
        nodes = dict.fromkeys(self.inputs)
        for node in self.nodes:
            if results:
                node.replace_inputs(lambda used: results.get(used, used))
            new = rewrite(node) or [node]
            nodes.update(dict.fromkeys(new))
            if new[-1] is not node:
                results[node] = new[-1]
        self.nodes = list(nodes)[len(self.inputs) :]
        self.outputs = map_leaves(self.outputs, Node, lambda used: results.get(used, used))

    def changed(self) -> set[Node]:
        """The owners of what is written in place. What is read from one holds only for a time."""
        return {x.owner for node in self.nodes for x in node.written}

    def viewed_by(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that they are views of."""
        found: set[Node] = set()
        for node in nodes:
            while node not in found:
                found.add(node)
                if node.role is Role.VIEW:
                    node = node.args[0]
        return found


def op_name(target: Any) -> str:
    """`add` for `aten.add.Tensor`; ops of other namespaces keep theirs, as in `prims.iota`."""
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.name.removeprefix("aten::").replace("::", ".")
    return str(getattr(target, "__name__", target))


def op_named(name: str) -> Any:
    """The op that prints as `aten.add.Tensor`, say."""
    return operator.attrgetter(name)(torch.ops)


def is_part(node: Node) -> bool:
    return node.target is operator.getitem


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from nodes_in(item)
    elif isinstance(value, dict):
        yield from nodes_in(list(value.values()))


def map_leaves(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments, with `change` applied to each that is a `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list):
        return [map_leaves(item, kind, change) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(item, kind, change) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, change) for key, item in value.items()}
    return value
