"""Splits a kernel's roots where its loads take them apart, so that addresses are linear in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusermlir.analysis.names import Names
from fusermlir.analysis.sizes import Sizes
from fusermlir.index import ONE, Expr, equal, var

_MOST_ROOTS = 12


def refine(
    roots: dict[str, Expr], offsets: Sequence[Expr], sizes: Sizes
) -> tuple[dict[str, Expr], dict[str, Expr]]:
    """New roots, readably named, and each old root in terms of them."""
    values = {name: var(name) for name in roots}
    while len(roots) < _MOST_ROOTS:
        facts = sizes.facts.with_ranges(roots.items())
        offered = (cut for offset in offsets for cut in cuts(facts.simplify(offset), roots, sizes))
        found = next(offered, None)
        if found is None:
            break
        name, inner = found
        high, low = f"{name}.high", f"{name}.low"
        parts = [(high, facts.simplify(roots[name] // inner)), (low, inner)]
        roots = dict(
            pair for root in roots.items() for pair in (parts if root[0] == name else [root])
        )
        split = {name: var(high) * inner + var(low)}
        offsets = [offset.substitute(split) for offset in offsets]
        values = {old: value.substitute(split) for old, value in values.items()}
    stems = ["row", "col"] if len(roots) == 2 else [f"i{n}" for n in range(len(roots))]
    names = Names(sizes.symbols)
    renamed = {old: var(names.fresh(stem)) for old, stem in zip(roots, stems, strict=True)}
    return (
        {str(renamed[name]): extent for name, extent in roots.items()},
        {old: value.substitute(renamed) for old, value in values.items()},
    )


def cuts(expr: Expr, roots: dict[str, Expr], sizes: Sizes) -> Iterator[tuple[str, Expr]]:
    """Roots that `expr` takes apart, each with the extent of its inner part."""
    for atom in expr.atoms():
        if atom.is_call("div", "mod"):
            name, inner = atom.args[0].name, atom.args[1]
            if name in roots and inner.variables <= sizes.symbols and inner is not roots[name]:
                whole = sizes.facts.prove(equal(roots[name] % inner, 0))
                if whole and sizes.facts.simplify(roots[name] // inner) is not ONE:
                    yield name, inner
            yield from cuts(atom.args[0], roots, sizes)
