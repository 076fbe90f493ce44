"""A tensor's axes as objects to look at: their extents, and the splits and merges that made them.

They hold plain data and no IR, so they stay valid as the definition grows, and can be copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.errors import FusionError
from fusermlir.frontend.scheduling.enums import ParallelType
from fusermlir.frontend.scheduling.loops import Loops
from fusermlir.index import ONE, Expr, ceil_div, const, product


@dataclass(frozen=True)
class _Node:
    """An axis without its tensor. With one source it is a half of a split, and with two a merge."""

    label: str  # tells it from the tensor's other axes
    extent: Expr = field(compare=False)
    sources: tuple[_Node, ...] = field(default=(), compare=False)
    factor: tuple[Expr, bool] = field(default=(ONE, False), compare=False)  # and if it is the outer
    is_reduced: bool = field(default=False, compare=False)

    def halves(self, factor: Expr, fixes_outer: bool = False) -> tuple[_Node, _Node]:
        extents = (ceil_div(self.extent, factor), factor)[:: -1 if fixes_outer else 1]
        marks = (f"/{factor}", f"%{factor}") if not fixes_outer else (f"@{factor}", f"//{factor}")
        outer, inner = (
            _Node(self.label + mark, extent, (self,), (factor, fixes_outer), self.is_reduced)
            for mark, extent in zip(marks, extents, strict=True)
        )
        return outer, inner

    def merged(self, inner: _Node) -> _Node:
        return _Node(f"({self.label}*{inner.label})", self.extent * inner.extent, (self, inner))


@dataclass(frozen=True, eq=False)
class AxisExtent:
    """Compares with numbers and other extents. As an operand, use `tensor.size(dim)`."""

    _expr: Expr

    def is_tensor(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return bool(self._expr.terms)

    def __index__(self) -> int:
        if self.is_symbolic():
            raise FusionError(f"the extent {self} is known only when the fusion runs")
        return self._expr.offset

    def __eq__(self, other: object) -> bool:
        theirs = const(other) if isinstance(other, int) else getattr(other, "_expr", None)
        return theirs is self._expr

    def __hash__(self) -> int:
        return hash(self._expr if self.is_symbolic() else self._expr.offset)

    def __repr__(self) -> str:
        return repr(self._expr)


@dataclass(frozen=True, eq=False)
class IterDomain:
    """One axis of `tensor`."""

    tensor: Any
    _node: _Node

    def extent(self) -> AxisExtent:
        return AxisExtent(self._node.extent)

    def is_reduction(self) -> bool:
        return self._node.is_reduced

    def definition(self) -> Split | Merge | None:
        sources = tuple(IterDomain(self.tensor, node) for node in self._node.sources)
        if len(sources) != 1:
            return Merge(sources, (self,)) if sources else None
        halves = sources[0]._node.halves(*self._node.factor)
        return Split(sources, tuple(self if h == self._node else self._kin(h) for h in halves))

    def _kin(self, node: _Node) -> IterDomain:
        return IterDomain(self.tensor, node)

    def parallelize(self, parallel_type: ParallelType) -> None:
        loops = self.tensor.get_loop_domain()
        if self not in loops:
            raise FusionError(f"parallelize: {self} is not among the loop axes {loops}")
        self.tensor._sched.parallelize(self.tensor, loops.index(self), parallel_type)

    def __eq__(self, other: object) -> bool:
        is_kin = isinstance(other, IterDomain) and other.tensor is self.tensor
        return is_kin and getattr(other, "_node", None) == self._node

    def __hash__(self) -> int:
        return hash((self.tensor, self._node))

    def __repr__(self) -> str:
        return f"{'reduce ' * self.is_reduction()}{self._node.label}{{{self.extent()}}}"


@dataclass(frozen=True)
class _Transform:
    _inputs: tuple[IterDomain, ...]
    _outputs: tuple[IterDomain, ...]

    def input(self, index: int) -> IterDomain:
        return self._inputs[index]

    def output(self, index: int) -> IterDomain:
        return self._outputs[index]

    def outer(self) -> IterDomain:
        return max(self._inputs, self._outputs, key=len)[0]

    def inner(self) -> IterDomain:
        return max(self._inputs, self._outputs, key=len)[1]


class Split(_Transform):
    """Its outputs are `outer()` and `inner()`."""


class Merge(_Transform):
    """Its inputs are `outer()` and `inner()`."""


class Domains:
    """Describes the axes of one tensor, whose `loops` these are."""

    def __init__(self, tensor: Any, loops: Loops) -> None:
        self._tensor, self._loops = tensor, loops
        extents = list(loops.extents.values())
        if loops.reshapes is None:
            self._root = own = _numbered("axis", extents)
        else:
            self._root = _numbered("root", loops.reshapes)
            own = _reshaped(self._root, extents)
        self._own = dict(zip(loops.extents, own, strict=True))

    def root(self) -> list[IterDomain]:
        if self._loops.reshapes is None:
            return self.of(self._loops.logical)
        return [IterDomain(self._tensor, node) for node in self._root]

    def of(self, axes: Sequence[SSAValue]) -> list[IterDomain]:
        return [IterDomain(self._tensor, self._node(axis)) for axis in axes]

    def find(self, wanted: IterDomain) -> SSAValue:
        """Among the loop axes, and those that they were made from."""
        leaves = (*self._loops.axes, *self._loops.logical)
        for axis in (axis for leaf in leaves for axis in fiter.lineage(leaf)):
            if self.of([axis]) == [wanted]:
                return axis
        raise self._loops.refusal(None, f"{wanted} is none of its axes")

    def _node(self, axis: SSAValue) -> _Node:
        if isinstance(op := axis.owner, fiter.MergeOp):
            node = self._node(op.outer).merged(self._node(op.inner))
        elif isinstance(op, fiter.SplitOp):
            halves = self._node(op.source).halves(op.factor.data, op.fixes_outer.data)
            node = halves[axis is op.inner]
        else:  # a root, which `transform_like` may have brought from another tensor
            node = self._own.get(axis) or _Node(fiter.name_of(axis), self._loops.roots.extent(axis))
        return replace(node, is_reduced=self._loops.is_reduced(axis))


def _numbered(stem: str, extents: Sequence[Expr]) -> list[_Node]:
    return [_Node(f"{stem}{number}", extent) for number, extent in enumerate(extents)]


def _reshaped(roots: list[_Node], shape: Sequence[Expr]) -> list[_Node]:
    """Each shortest run of roots with the size of a run of `shape` is merged, and split into it."""
    if not shape or not roots or (shape[0] is ONE and roots[0].extent is not ONE):
        rest = _reshaped(roots, shape[1:]) if shape else []
        return [_Node(f"new{len(shape)}", shape[0]), *rest] if shape else []
    runs = ((r, s) for r in range(1, len(roots) + 1) for s in range(1, len(shape) + 1))
    equal = (run for run in runs if _size(roots[: run[0]]) is product(shape[: run[1]]))
    taken, given = next(equal, (len(roots), len(shape)))
    whole, made = roots[0], list[_Node]()
    for root in roots[1:taken]:
        whole = whole.merged(root)
    for number in range(1, given):
        outer, whole = whole.halves(product(shape[number:given]))
        made.append(outer)
    exact = (replace(n, extent=extent) for n, extent in zip([*made, whole], shape, strict=False))
    return [*exact, *_reshaped(roots[taken:], shape[given:])]


def _size(nodes: Sequence[_Node]) -> Expr:
    return product(node.extent for node in nodes)
