"""One tensor's loop axes, and the calls that change only them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusermlir.dialects.hardware import Binding, Space
from fusermlir.errors import ScheduleRefused
from fusermlir.frontend.scheduling.enums import ParallelType
from fusermlir.frontend.scheduling.roots import Roots
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import (
    Axis,
    Kind,
    Leaf,
    Merged,
    Part,
    Root,
    Step,
    lineage,
    sources,
)

BINDINGS = {
    ParallelType.serial: Binding.SERIAL,
    ParallelType.unswitch: Binding.SERIAL,  # the pass of that name decides where it pays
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


@dataclass(eq=False)
class Loops:
    """`leaves` are made from `bases`: its roots, or after an `rfactor` the leaves that it had then.

    Unless it is `closed`, as the steps of a reduction are, a leaf may hold others' roots too.
    """

    name: str
    kind: Kind
    bases: list[Axis]
    leaves: list[Axis]
    reduces: frozenset[Axis] = frozenset()  # of the bases
    closed: bool = False
    bindings: dict[Axis, ParallelType] = field(default_factory=dict)
    space: Space = Space.REGISTER
    inline: int | None = 0
    strict: bool = False

    def refusal(self, number: int | None, complaint: str) -> ScheduleRefused:
        where = "" if number is None else f", axis {number}"
        return ScheduleRefused(f"{self.name}{where}: {complaint}")

    def number(self, axis: int) -> int:
        count = len(self.leaves)
        if not -count <= operator.index(axis) < count:
            raise self.refusal(axis, f"it has {count} loop axes")
        return operator.index(axis) % count

    def _made_of(self, axis: Axis) -> set[Axis]:
        """The bases under `axis`, and any foreign roots."""
        if axis in self.bases or isinstance(axis, Root):
            return {axis}
        return set().union(*map(self._made_of, sources(axis)))

    def is_reduced(self, axis: Axis) -> bool:
        return bool(self.reduces) and self._made_of(axis) <= self.reduces

    def _serial(self, axis: int) -> int:
        number = self.number(axis)
        if (bound := self.bindings.get(self.leaves[number])) is not None:
            raise self.refusal(number, f"it is already {bound.name}; transform it before that")
        if sum(1 for _ in lineage(self.leaves[number])) > _MOST_AXES:
            raise self.refusal(number, f"it is already made from {_MOST_AXES} axes")
        return number

    def split(self, axis: int, factor: int, inner_split: bool) -> None:
        number = self._serial(axis)
        if not 0 < factor < 2**31:
            raise self.refusal(number, f"the factor must be from 1 to 2**31 - 1, got {factor}")
        outer = Part(self.leaves[number], factor, inner_split, is_inner=False)
        self.leaves[number : number + 1] = outer, outer.sibling

    def merge(self, outer: int, inner: int) -> None:
        numbers = self._serial(outer), self._serial(inner)
        merged = Merged(*(self.leaves[number] for number in numbers))
        if numbers[0] == numbers[1]:
            raise self.refusal(numbers[0], "it cannot be merged with itself")
        if self.is_reduced(merged.outer) != self.is_reduced(merged.inner):
            raise self.refusal(numbers[0], f"only one of it and axis {numbers[1]} is reduced")
        self.leaves[min(numbers)] = merged
        del self.leaves[max(numbers)]

    def reorder(self, old2new: Mapping[int, int]) -> None:
        moves = {self.number(new): self.number(old) for old, new in old2new.items()}
        if len(set(moves.values())) != len(old2new):
            raise self.refusal(None, f"{dict(old2new)} names an axis or a place twice")
        count = len(self.leaves)
        others = (number for number in range(count) if number not in moves.values())
        self.leaves = [self.leaves[moves[n] if n in moves else next(others)] for n in range(count)]

    def parallelize(self, axis: int, kind: ParallelType) -> None:
        number = self.number(axis)
        if kind not in BINDINGS:
            raise self.refusal(number, f"ParallelType.{kind.name} is not supported")
        self.bindings.pop(self.leaves[number], None)
        if (other := self.bound_to(kind)) is not None:
            raise self.refusal(number, f"axis {other} is already {kind.name}")
        if kind is not ParallelType.serial:
            self.bindings[self.leaves[number]] = kind

    def bound_to(self, kind: ParallelType) -> int | None:
        """The axis that is `kind`, if only one may be."""
        if not BINDINGS[kind].is_hardware and kind is not ParallelType.vectorize:
            return None
        return next((n for n, a in enumerate(self.leaves) if self.bindings.get(a) is kind), None)

    def twin(self, name: str) -> Loops:
        return replace(
            self, name=name, bases=[*self.bases], leaves=[*self.leaves], bindings={**self.bindings}
        )

    def keep_only(self, leaves: Sequence[Axis]) -> None:
        self.leaves = list(leaves)
        self.bindings = {axis: kind for axis, kind in self.bindings.items() if axis in leaves}

    def rfactor(self, axes: Sequence[int], name: str) -> Loops:
        numbers = [self.number(axis) for axis in axes]
        reduced = {leaf for leaf in self.leaves if self.is_reduced(leaf)}
        for number in numbers:
            if self.leaves[number] not in reduced:
                raise self.refusal(number, "it is not reduced")
        first = frozenset(self.leaves[number] for number in numbers)
        if not first or first == reduced:
            raise self.refusal(None, "give some of its reduced axes, and leave at least one")
        partial = self.twin(name)
        partial.kind, partial.bases, partial.reduces = "partial", [*self.leaves], first
        partial.space, partial.inline = Space.REGISTER, 0
        self.keep_only([leaf for leaf in self.leaves if leaf not in first])
        self.bases, self.reduces = [*self.leaves], frozenset(reduced - first)
        return partial

    def become_copy(self) -> None:
        """Of its own result, which lacks the reduced axes."""
        self.keep_only([leaf for leaf in self.leaves if not self.is_reduced(leaf)])
        self.bases = [base for base in self.bases if base not in self.reduces]
        self.closed &= self.kind != "compute"
        self.kind, self.reduces = "copy", frozenset()

    def transform_like(self, reference: Loops, roots: Roots) -> None:
        made = dict.fromkeys(axis for leaf in reference.leaves for axis in lineage(leaf))
        self._cross_reshapes([axis for axis in made if isinstance(axis, Root)], roots, reference)
        # After an rfactor the reference has lost one half of a split.
        lost = [a.sibling for a in made if isinstance(a, Part) and a.sibling not in made]
        offered = [*reference.leaves, *(axis for axis in lost if axis not in self.bases)]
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
        leaves = [leaf for leaf in self.leaves if self._made_of(leaf).intersection(rest)]
        return leaves if all(self._made_of(leaf) <= set(rest) for leaf in leaves) else rest

    def _cross_reshapes(self, offered: Sequence[Root], roots: Roots, reference: Loops) -> None:
        """Take the reference's roots in place of those that a reshape makes of them."""
        bases: dict[Axis, bool] = {}
        for base in self.bases:
            kin: list[Axis] = []
            if isinstance(base, Root) and base not in offered:
                foreign = (root for root in offered if root not in self.bases)
                kin = [root for root in foreign if roots.are_related(root.number, base.number)]
            for axis in kin or [base]:
                if bases.setdefault(axis, base in self.reduces) != (base in self.reduces):
                    complaint = f"it reduces part of an axis of {reference.name}"
                    raise self.refusal(None, f"{complaint}; make it the reference instead")
        self.bases = list(bases)
        self.reduces = frozenset(axis for axis, reduced in bases.items() if reduced)

    def step(self, inherited: Mapping[Axis, ParallelType]) -> Step:
        bindings = {**inherited, **self.bindings}
        kinds = (bindings.get(axis, ParallelType.serial) for axis in self.leaves)
        leaves = tuple(
            Leaf(axis, BINDINGS[kind].value, self.is_reduced(axis))
            for axis, kind in zip(self.leaves, kinds, strict=True)
        )
        return Step(self.name, self.kind, leaves, self.space.value, self.inline, self.strict)
