"""Places a tensor in a kernel's iteration space, so that each element is met exactly once.

A placement is guessed from one value that the tensor and the kernel share, and then proved. A wrong
guess therefore costs a kernel, never an answer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects.tensor.movement import regroup
from fusermlir.index import (
    ONE,
    ZERO,
    Atom,
    Expr,
    Facts,
    Guard,
    Index,
    at_least,
    call,
    dense_strides,
    dot,
    product,
    total,
    var,
    within,
)
from fusermlir.index.expr import from_terms

Extents = Mapping[str, Expr]

_LONGEST_TRIED = 1 << 18


class Embedding(NamedTuple):
    """Where `guard` holds, the roots that `at` mentions meet each element once."""

    at: Index
    guard: Guard = ()


def mentioned(index: Sequence[Expr], roots: Extents) -> list[str]:
    return [name for name in roots if any(name in i.variables for i in index)]


def _digit(atom: Atom, unknowns: Extents) -> tuple[str, Expr] | None:
    """The unknown that `atom` is a digit of, as in `(u div 8) mod 4`, and the digit's weight."""
    if not atom.args:
        return (atom.name, ONE) if atom.name in unknowns else None
    if not atom.is_call("div", "mod") or (inner := atom.args[0].atom) is None:
        return None
    digit = _digit(inner, unknowns)
    return digit if digit is None or atom.name == "mod" else (digit[0], digit[1] * atom.args[1])


def _is_rotation(remainder: Atom, ranges: Extents, sizes: Sizes) -> bool:
    """Whether it is `(i + shift) mod n` for an `i` below `n`, as a roll makes."""
    varying, shift = remainder.args[0].split_by(set(ranges))
    facts = sizes.facts.with_ranges(ranges.items())
    return shift is not ZERO and facts.prove(*within(varying, remainder.args[1]))


def _unturned(at: Index, roots: Extents, sizes: Sizes) -> Index:
    """With each root in place of a rotation of it, where that is all that `at` has of the root."""
    turns: dict[Atom, Expr] = {}

    def plain(atom: Atom) -> Expr | None:
        if atom.is_call("mod"):
            root = atom.args[0].split_by(set(roots))[0].name
            if root and roots[root] is atom.args[1] and _is_rotation(atom, roots, sizes):
                return turns.setdefault(atom, var(f"{root}.turned.{len(turns)}"))
        return call(atom.name, *(a.map_atoms(plain) for a in atom.args)) if atom.args else None

    renamed = [i.map_atoms(plain) for i in at]
    back = {str(new): str(new).partition(".turned.")[0] for new in turns.values()}
    if len({*back.values(), *mentioned(renamed, roots)}) < len(back) + len(
        mentioned(renamed, roots)
    ):
        return at
    return tuple(i.substitute({new: var(old) for new, old in back.items()}) for i in renamed)


def _unshuffled(at: Index, roots: Extents) -> Index:
    """With each short root in place of what only shuffles it, as trying all its values shows."""
    for name, extent in roots.items():
        uses = [(n, i.split_by({name})[0]) for n, i in enumerate(at) if name in i.variables]
        if len(uses) != 1 or not 1 < (extent.constant or 0) <= _LONGEST_TRIED:
            continue
        ((axis, part),), steps = uses, np.arange(extent.offset)
        if part.variables == {name} and any(atom.args for atom in part.atoms()):
            values = np.sort(part.evaluate({name: steps}))
            first, scale = int(values[0]), int(values[1] - values[0])
            if scale and (values == first + scale * steps).all():
                at = (*at[:axis], at[axis] - part + var(name) * scale + first, *at[axis + 1 :])
    return at


def _span(number: Expr, roots: Extents) -> Expr | None:
    """How many values it takes, if its digits are roots and it counts from 0 without a gap."""
    span, rest = ONE, number
    while rest is not ZERO:
        digits = (n for n in mentioned([rest], roots) if rest.split_by({n})[0] is var(n) * span)
        if (name := next(digits, None)) is None:
            return None
        span, rest = span * roots[name], rest - var(name) * span
    return span


def _solve(
    equations: Sequence[tuple[Expr, Expr]], unknowns: Extents, sizes: Sizes
) -> dict[str, Expr] | None:
    """Guess the unknowns, where each left side is a mixed-radix number made of their digits."""
    digits: dict[Atom, tuple[str, Expr]] = {}
    for left, right in equations:
        while (turn := left.atom) and turn.is_call("mod") and _is_rotation(turn, unknowns, sizes):
            left, shift = turn.args[0].split_by(set(unknowns))
            right = (right - shift) % turn.args[1]
        varying, rest = left.split_by(set(unknowns))
        scales: dict[Atom, Expr] = {}
        for monomial, coefficient in varying.terms:
            atom = next(a for a in monomial if a.variables & unknowns.keys())
            scale = from_terms([(tuple(a for a in monomial if a is not atom), coefficient)])
            if not scale.variables <= sizes.symbols:
                return None
            scales[atom] = scales.get(atom, ZERO) + scale
        remaining = right - rest
        for atom, scale in sorted(scales.items(), key=lambda pair: -abs(sizes.peek(pair[1]))):
            digit = _digit(atom, unknowns)
            if digit is None:
                return None
            value = -remaining if scale.constant == -1 else remaining // scale
            digits.setdefault(atom, (digit[0], digit[1] * value))
            remaining = remaining % scale
    return {
        name: total(part for owner, part in digits.values() if owner == name)
        for name, _ in digits.values()
    }


def _guesses(
    left: Index, right: Index, shape: Index, unknowns: Extents, facts: Facts, sizes: Sizes
) -> list[dict[str, Expr]]:
    """Solutions of `left == right`, two indices into `shape`: axis by axis, and flattened."""
    strides = dense_strides(shape)
    flat = [(facts.simplify(dot(left, strides)), dot(right, strides))]
    solutions = (_solve(e, unknowns, sizes) for e in (list(zip(left, right, strict=True)), flat))
    return [solution for solution in solutions if solution is not None]


class Placer:
    """Places tensors among `roots`."""

    def __init__(self, roots: Extents, sizes: Sizes) -> None:
        self._roots = roots
        self._sizes = sizes

    @property
    def _facts(self) -> Facts:
        return self._sizes.facts.with_ranges(self._roots.items())

    def through(
        self, own: Index, shape: Index, shared: Index, mine: Index, theirs: Index
    ) -> Embedding | None:
        """Place a tensor of `shape` so that the value of shape `shared` that it reads at `mine`,
        in terms of its coordinates `own`, is the one that the kernel has at `theirs`."""
        unknowns = {i.name: n for i, n in zip(own, shape, strict=True) if i.name}
        own_facts = self._sizes.facts.with_ranges(unknowns.items())
        for guess in _guesses(mine, theirs, shared, unknowns, own_facts, self._sizes):
            known = {name: self._facts.simplify(value) for name, value in guess.items()}
            if self._match_the_rest(known, unknowns):
                # Simplifying can tear a rotation apart, and then only the guess shows what it is.
                at, raw = (tuple(i.substitute(k) for i in own) for k in (known, known | guess))
                for form in dict.fromkeys([at, raw]):
                    if (proved := self.prove(form, shape)) is not None:
                        return proved._replace(at=at)
        return None

    def _match_the_rest(self, known: dict[str, Expr], unknowns: Extents) -> bool:
        """Give the coordinates that the shared value leaves open the roots that it leaves free."""
        sizes, roots = self._sizes, self._roots
        used = mentioned(list(known.values()), roots)
        free = [name for name in roots if name not in used]
        rest = [name for name in unknowns if name not in known]
        wanted, offered = tuple(unknowns[n] for n in rest), tuple(roots[n] for n in free)
        if len(rest) != len(free) and rest and sizes.same(product(wanted), product(offered)):
            known.update(zip(rest, regroup(tuple(map(var, free)), offered, wanted), strict=True))
            return True
        for name in sorted(rest, key=lambda name: -sizes.peek(unknowns[name])):
            need = sizes.peek(unknowns[name])
            fitting = [root for root in free if sizes.peek(roots[root]) >= need]
            if not fitting:
                return False
            root = min(fitting, key=lambda root: sizes.peek(roots[root]))
            free.remove(root)
            known[name] = var(root)
        return True

    def prove(self, at: Index, shape: Index) -> Embedding | None:
        """`at` with the guard that makes it a placement, if it can be shown to be one."""
        if not all(i.variables <= self._roots.keys() | self._sizes.symbols for i in at):
            return None
        guard: Guard = ()
        tangled: list[tuple[Expr, Expr]] = []
        for axis, (i, extent) in enumerate(zip(at, shape, strict=True)):
            number, first = i.split_by(set(self._roots))
            others = mentioned(at[:axis] + at[axis + 1 :], self._roots)
            span = None if number is ZERO else _span(number, self._roots)
            if span is None or not number.variables.isdisjoint(others):
                tangled.append((i, extent))
                continue
            # Roots, shifted: they must reach both ends, and are guarded where they overshoot.
            last = first + span - 1
            if not self._sizes.same(last, extent - 1) or first is not ZERO:
                if not all(
                    map(self._sizes.holds, (at_least(0, first), at_least(last, extent - 1)))
                ):
                    return None
                guard += within(i, extent)
        if tangled and not self._is_bijection(*map(tuple, zip(*tangled, strict=True))):
            return None
        simplified = self._facts.simplify_guard(guard)
        return None if simplified is None else Embedding(at, simplified)

    def _is_bijection(self, at: Index, shape: Index) -> bool:
        """In bounds, as many points as elements, and with a left inverse."""
        used = {name: self._roots[name] for name in mentioned(at, self._roots)}
        if not self._sizes.same(product(used.values()), product(shape)):
            return False
        facts, at = self._facts, _unturned(_unshuffled(at, used), used, self._sizes)
        if not all(facts.prove(*within(i, n)) for i, n in zip(at, shape, strict=True)):
            return False
        return any(
            all(name in inverse and facts.same(inverse[name], var(name)) for name in used)
            for inverse in _guesses(at, at, shape, used, facts, self._sizes)
        )
