"""One tensor's loop axes, and the calls that change only them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue as Axis

from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import AxisOp, SplitOp, Transform, lineage
from fusermlir.frontend.scheduling.enums import ParallelType
from fusermlir.frontend.scheduling.roots import Roots
from fusermlir.index import Expr, Index
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Step

BINDINGS = {
    ParallelType.serial: Binding.SERIAL,
    ParallelType.unswitch: Binding.SERIAL,  # the pass of that name decides where it pays
    ParallelType.mma: Binding.SERIAL,  # a `fschedule.place` numbers these two
    ParallelType.tma: Binding.SERIAL,
    ParallelType.unroll: Binding.UNROLL,
    ParallelType.vectorize: Binding.LANES,
    ParallelType.grid_x: Binding.GRID_X,
    ParallelType.grid_y: Binding.GRID_Y,
    ParallelType.grid_z: Binding.GRID_Z,
    ParallelType.block_x: Binding.BLOCK_X,
    ParallelType.block_y: Binding.BLOCK_Y,
    ParallelType.block_z: Binding.BLOCK_Z,
}
_MOST_AXES = 64  # that one loop axis is made from


@dataclass(eq=False, kw_only=True)
class Loops(Step):
    """Its unbound `axes` are made from `bases`: its roots, or its axes as an `rfactor` left them.

    Unless it is `closed`, as the steps of a reduction are, an axis may hold others' roots too.
    """

    roots: Roots
    bases: list[Axis]
    logical: list[Axis]  # the bases, but never with another tensor's roots in their place
    extents: dict[Axis, Expr]  # of its op's own roots
    reshapes: Index | None = None  # the shape that it is a reshape of
    reduces: frozenset[Axis] = frozenset()  # of the bases
    closed: bool = False
    bindings: dict[Axis, ParallelType] = field(default_factory=dict)
    asked: frozenset[str] = frozenset()  # what calls on it changed, and no other tensor took over

    def number(self, axis: int) -> int:
        count = len(self.axes)
        if not -count <= operator.index(axis) < count:
            raise self.refusal(axis, f"it has {count} loop axes")
        return operator.index(axis) % count

    def _made_of(self, axis: Axis) -> set[Axis]:
        """The bases under `axis`, and any foreign roots."""
        assert isinstance(axis.owner, Transform)
        if axis in self.bases or not axis.owner.operands:
            return {axis}
        return set().union(*map(self._made_of, axis.owner.operands))

    def is_reduced(self, axis: Axis) -> bool:
        return bool(self.reduces) and self._made_of(axis) <= self.reduces

    def _serial(self, axis: int) -> int:
        number = self.number(axis)
        if (bound := self.bindings.get(self.axes[number])) is not None:
            raise self.refusal(number, f"it is already {bound.name}; transform it before that")
        if sum(1 for _ in lineage(self.axes[number])) > _MOST_AXES:
            raise self.refusal(number, f"it is already made from {_MOST_AXES} axes")
        return number

    def split(self, axis: int, factor: int, inner_split: bool) -> None:
        number = self._serial(axis)
        if not 0 < factor < 2**31:
            raise self.refusal(number, f"the factor must be from 1 to 2**31 - 1, got {factor}")
        halves = self.roots.writer.axes.split(self.axes[number], factor, outer=not inner_split)
        self.axes[number : number + 1] = halves

    def merge(self, outer: int, inner: int | None) -> None:
        a, b = self._serial(outer), self._serial(self.number(outer) + 1 if inner is None else inner)
        if a == b:
            raise self.refusal(a, "it cannot be merged with itself")
        if self.is_reduced(self.axes[a]) != self.is_reduced(self.axes[b]):
            raise self.refusal(a, f"only one of it and axis {b} is reduced")
        self.axes[min(a, b)] = self.roots.writer.axes.join([self.axes[a], self.axes[b]], "merged")
        del self.axes[max(a, b)]

    def reorder(self, old2new: Mapping[int, int]) -> None:
        moves = {self.number(new): self.number(old) for old, new in old2new.items()}
        if len(set(moves.values())) != len(old2new):
            raise self.refusal(None, f"{dict(old2new)} names an axis or a place twice")
        count = len(self.axes)
        others = (number for number in range(count) if number not in moves.values())
        self.axes = [self.axes[moves[n] if n in moves else next(others)] for n in range(count)]

    def parallelize(self, axis: int, kind: ParallelType) -> None:
        number = self.number(axis)
        if kind not in BINDINGS:
            raise self.refusal(number, f"ParallelType.{kind.name} is not supported")
        self.bindings.pop(self.axes[number], None)
        if (other := self.bound_to(kind)) is not None:
            raise self.refusal(number, f"axis {other} is already {kind.name}")
        if kind is not ParallelType.serial:
            self.bindings[self.axes[number]] = kind

    def swizzle(self, x: int, y: int) -> None:
        pair = key, moved = self.axes[self.number(x)], self.axes[self.number(y)]
        if key is moved or any(
            key is other or moved in (its, other) for its, other in self.swizzles
        ):
            raise self.refusal(self.number(y), "it needs another axis, and neither swizzled before")
        self.swizzles += (pair,)
        self.lay_out(self.layout if {*pair} <= {*self.layout} else self.axes)

    def lay_out(self, axes: Sequence[Axis]) -> None:
        self.layout = tuple(axis for axis in axes if not self.is_reduced(axis))
        if not {axis for pair in self.swizzles for axis in pair} <= {*self.layout}:
            raise self.refusal(None, "its buffer's axes must include those that are swizzled")

    def make_ring(self, stages: int, distance: int, specialized: bool) -> None:
        if self.way not in ("tma", "cp_async")[: 2 - specialized]:
            ways = "tma" if specialized else "cp_async or tma"
            raise self.refusal(None, f"it is no cache that {ways} fills; make one by cache_after")
        if stages < 2:
            raise self.refusal(None, f"a ring has 2 stages or more, got {stages}")
        if distance not in (stages - 1, -1):
            complaint = f"copies run as far ahead as the ring allows, which is {stages - 1}"
            raise self.refusal(None, f"{complaint}, but the prefetch distance is {distance}")
        self.stages, self.specialized = stages, specialized

    def bound_to(self, kind: ParallelType) -> int | None:
        """The axis that is `kind`, if only one may be."""
        if not BINDINGS[kind].is_hardware and kind is not ParallelType.vectorize:
            return None
        return next((n for n, a in enumerate(self.axes) if self.bindings.get(a) is kind), None)

    def twin(self, name: str) -> Loops:
        """A new tensor on the same loops, in registers and not inlined."""
        twin = replace(self, name=name, space=Space.REGISTER, inline=0, layout=(), swizzles=())
        twin.way, twin.stages, twin.specialized = None, 0, False
        twin.bindings = {a: k for a, k in self.bindings.items() if k is not ParallelType.tma}
        twin.keep_only(self.axes)
        return twin

    def keep_only(self, axes: Sequence[Axis]) -> None:
        self.axes = list(axes)
        self.bindings = {axis: kind for axis, kind in self.bindings.items() if axis in axes}

    def rfactor(self, axes: Sequence[int], name: str) -> Loops:
        numbers = [self.number(axis) for axis in axes]
        reduced = {leaf for leaf in self.axes if self.is_reduced(leaf)}
        for number in numbers:
            if self.axes[number] not in reduced:
                raise self.refusal(number, "it is not reduced")
        first = frozenset(self.axes[number] for number in numbers)
        if not first or first == reduced:
            raise self.refusal(None, "give some of its reduced axes, and leave at least one")
        partial = self.twin(name)
        partial.kind, partial.bases, partial.reduces = "partial", [*self.axes], first
        self.keep_only([leaf for leaf in self.axes if leaf not in first])
        self.bases, self.reduces = [*self.axes], frozenset(reduced - first)
        partial.logical, self.logical = partial.bases, self.bases
        return partial

    def become_copy(self) -> None:
        """Of its own result, which lacks the reduced axes."""
        self.keep_only([leaf for leaf in self.axes if not self.is_reduced(leaf)])
        self.logical = [axis for axis in self.logical if not self.is_reduced(axis)]
        self.bases = [base for base in self.bases if base not in self.reduces]
        self.closed &= self.kind != "compute"
        self.kind, self.reduces, self.reshapes = "copy", frozenset(), None

    def parallelize_like(self, reference: Loops, pos: int, kinds: Collection[ParallelType]) -> None:
        shared = (axis for axis in reference.leading(pos) if axis in self.axes)
        wanted = {axis: reference.bindings.get(axis, ParallelType.serial) for axis in shared}
        wanted = {axis: kind for axis, kind in wanted.items() if kind in kinds}
        self.bindings = {axis: kind for axis, kind in self.bindings.items() if axis not in wanted}
        for axis, kind in wanted.items():
            self.parallelize(self.axes.index(axis), kind)

    def inline_at(self, reference: Loops, pos: int, strict: bool) -> None:
        outer, count = iter(reference.leading(pos)), 0
        while count < len(self.axes) and self.axes[count] in outer:
            count += 1
        if self.kind != "input" and self.inline is not None and count > self.inline:
            self.inline, self.strict = count, strict

    def leading(self, pos: int) -> list[Axis]:
        """The first `pos` axes. -1 stands for all, -2 for all but the last."""
        count = len(self.axes)
        if not -count - 1 <= operator.index(pos) <= count:
            raise self.refusal(None, f"position {pos} is not among its {count} loop axes")
        return self.axes[: pos % (count + 1)]

    def transform_like(self, reference: Loops) -> None:
        if reference is self:
            return
        made = dict.fromkeys(axis for leaf in reference.axes for axis in lineage(leaf))
        self._cross_reshapes([a for a in made if isinstance(a.op, AxisOp)], reference)
        # After an rfactor the reference has lost one half of a split.
        lost = [b for a in made if isinstance(a.op, SplitOp) for b in a.op.results if b not in made]
        offered = [*reference.axes, *(axis for axis in lost if axis not in self.bases)]
        reached = set(self.bases)
        taken: list[Axis] = []
        while len(more := [a for a in offered if self._made_of(a) & reached]) > len(taken):
            taken, reached = more, reached.union(*map(self._made_of, more))
        for number, leaf in enumerate(taken):
            parts = self._made_of(leaf)
            if self.closed and not (parts <= self.reduces or parts <= {*self.bases} - self.reduces):
                complaint = f"like {reference.name}, it would mix axes that are reduced with others"
                raise self.refusal(number, complaint)
        if taken:
            self.keep_only([*taken, *self._apart_from(taken)])

    def _apart_from(self, taken: Iterable[Axis]) -> list[Axis]:
        """Leaves for the bases that `taken` lacks: those that it has now, if they allow."""
        touched = set().union(*map(self._made_of, taken))
        rest = [base for base in self.bases if base not in touched]
        leaves = [leaf for leaf in self.axes if self._made_of(leaf).intersection(rest)]
        return leaves if all(self._made_of(leaf) <= set(rest) for leaf in leaves) else rest

    def _cross_reshapes(self, offered: Sequence[Axis], reference: Loops) -> None:
        """Take the reference's roots in place of those that a reshape makes of them."""
        bases: dict[Axis, bool] = {}
        for base in self.bases:
            foreign = (root for root in offered if root not in self.bases and base not in offered)
            kin = [root for root in foreign if self.roots.are_related(root, base)]
            for axis in kin or [base]:
                if bases.setdefault(axis, base in self.reduces) != (base in self.reduces):
                    complaint = f"it reduces part of an axis of {reference.name}"
                    raise self.refusal(None, f"{complaint}; make it the reference instead")
        self.bases = list(bases)
        self.reduces = frozenset(axis for axis, reduced in bases.items() if reduced)

    def bound(self, inherited: Mapping[Axis, ParallelType]) -> Loops:
        """As it is written: with each binding in its axis."""
        bindings = {**inherited, **self.bindings}
        kinds = (BINDINGS[bindings.get(axis, ParallelType.serial)] for axis in self.axes)
        axes = list(map(self.roots.writer.bind, self.axes, kinds))
        reducing = tuple(n for n, axis in enumerate(self.axes) if self.is_reduced(axis))
        mma, tma = (
            tuple(n for n, axis in enumerate(self.axes) if bindings.get(axis) is kind)
            for kind in (ParallelType.mma, ParallelType.tma)
        )
        return replace(self, axes=axes, reducing=reducing, mma=mma, tma=tma)
