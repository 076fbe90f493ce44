"""Places a tensor in a kernel's iteration space, so that each element is met exactly once.

A placement is guessed from one value that the tensor and the kernel share, and then proved. A wrong
guess therefore costs a kernel, never an answer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
    dense_strides,
    dot,
    product,
    total,
    var,
    within,
)
from fusermlir.index.expr import from_terms

Extents = Mapping[str, Expr]


class Placement(NamedTuple):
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


def _solve(
    equations: Sequence[tuple[Expr, Expr]], unknowns: Extents, sizes: Sizes
) -> dict[str, Expr] | None:
    """Guess the unknowns, where each left side is a mixed-radix number made of their digits."""
    digits: dict[Atom, tuple[str, Expr]] = {}
    for left, right in equations:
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
    ) -> Placement | None:
        """Place a tensor of `shape` so that the value of shape `shared` that it reads at `mine`,
        in terms of its coordinates `own`, is the one that the kernel has at `theirs`."""
        unknowns = {i.name: n for i, n in zip(own, shape, strict=True) if i.name}
        own_facts = self._sizes.facts.with_ranges(unknowns.items())
        for known in _guesses(mine, theirs, shared, unknowns, own_facts, self._sizes):
            known = {name: self._facts.simplify(value) for name, value in known.items()}
            if self._match_the_rest(known, unknowns):
                placement = self.prove(tuple(i.substitute(known) for i in own), shape)
                if placement is not None:
                    return placement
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

    def prove(self, at: Index, shape: Index) -> Placement | None:
        """`at` with the guard that makes it a placement, if it can be shown to be one."""
        if not all(i.variables <= self._roots.keys() | self._sizes.symbols for i in at):
            return None
        guard: Guard = ()
        tangled: list[tuple[Expr, Expr]] = []
        for axis, (i, extent) in enumerate(zip(at, shape, strict=True)):
            root = i.split_by(set(self._roots))[0].name
            others = mentioned(at[:axis] + at[axis + 1 :], self._roots)
            if root is None or root in others:
                tangled.append((i, extent))
                continue
            # The root, shifted: it must reach both ends, and is guarded where it overshoots.
            first, last = i - var(root), i - var(root) + self._roots[root] - 1
            if not self._sizes.same(last, extent - 1) or first is not ZERO:
                if not all(
                    map(self._sizes.holds, (at_least(0, first), at_least(last, extent - 1)))
                ):
                    return None
                guard += within(i, extent)
        if tangled and not self._is_bijection(*map(tuple, zip(*tangled, strict=True))):
            return None
        simplified = self._facts.simplify_guard(guard)
        return None if simplified is None else Placement(at, simplified)

    def _is_bijection(self, at: Index, shape: Index) -> bool:
        """In bounds, as many points as elements, and with a left inverse."""
        used = {name: self._roots[name] for name in mentioned(at, self._roots)}
        if not self._sizes.same(product(used.values()), product(shape)):
            return False
        facts = self._facts
        if not all(facts.prove(*within(i, n)) for i, n in zip(at, shape, strict=True)):
            return False
        return any(
            all(name in inverse and facts.same(inverse[name], var(name)) for name in used)
            for inverse in _guesses(at, at, shape, used, facts, self._sizes)
        )
