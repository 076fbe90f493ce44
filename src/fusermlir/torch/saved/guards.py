"""What an exported graph assumes of its dynamic sizes, and some sizes to compile it for."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]

from fusermlir.errors import FusionError
from fusermlir.index import Condition, Expr, at_least, below, differ, equal
from fusermlir.torch.saved.capture import Captured

Either = tuple[Condition, ...]  # one of which must hold

_RELATIONS: dict[str, Any] = {
    "==": equal,
    "!=": differ,
    "<": below,
    ">=": at_least,
    ">": lambda a, b: below(b, a),
    "<=": lambda a, b: at_least(b, a),
}
_LARGEST_SAMPLE = 1 << 17
_HEADROOM = 16  # times its example, up to which a size with no near bound is compiled ahead
_MOST_SAMPLES = 1024


def declared_bounds(captured: Captured) -> list[Either]:
    """As in torch, a lower bound of 2 is only there to keep the trace general."""
    facts = []
    for size, bounds in captured.program.range_constraints.items():
        if not any(map(captured.shapes.is_unbacked_symint, size.free_symbols)):
            facts += [size >= bounds.lower] if bounds.lower > 2 else []
            facts += [size <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
    return [either for fact in facts for either in _clauses(fact, captured)]


def assumptions(captured: Captured) -> list[Either]:
    guards = captured.shapes.guards if captured.shapes else ()
    sizes = ((captured.symbols.convert(captured.shapes.replace(s)), n) for s, n in captured.least)
    small: list[Either] = [(at_least(size, least),) for size, least in sizes if size is not None]
    return [*small, *dict.fromkeys(x for guard in guards for x in _clauses(guard.expr, captured))]


def _clauses(fact: Any, captured: Captured) -> Iterator[Either]:
    def condition(relation: Any) -> Condition:
        sides: Sequence[Expr | None] = list(map(captured.symbols.convert, relation.args))
        if getattr(relation, "rel_op", None) not in _RELATIONS or None in sides:
            raise FusionError(f"a file cannot say that {fact}, which the trace assumes")
        return _RELATIONS[relation.rel_op](*sides)  # type: ignore[no-any-return]

    for clause in sympy.And.make_args(sympy.to_cnf(captured.shapes.replace(fact))):
        if clause is not sympy.true:
            yield tuple(map(condition, sympy.Or.make_args(clause)))


def sample_sizes(
    captured: Captured, bounds: list[Either], assumed: list[Either]
) -> list[dict[str, int]]:
    """Round sizes come first, as the code for odd ones is right for them too, but slower."""
    example = captured.symbols.example
    choices = [_samples(name, size, bounds) for name, size in example.items()]
    if math.prod(map(len, choices)) <= _MOST_SAMPLES:
        rows = list(itertools.product(*choices))
    else:
        draw = random.Random(0).choice
        rows = [tuple(map(draw, choices)) for _ in range(_MOST_SAMPLES)]
    rows.sort(key=lambda row: -math.prod(min(size & -size, 16) for size in row))
    named = (dict(zip(example, row, strict=True)) for row in rows)
    allowed = [sizes for sizes in named if _hold(bounds, sizes)]
    for either in assumed:
        if not all(_hold([either], sizes) for sizes in allowed):
            _warn_of(either, captured)
    return [sizes for sizes in allowed if _hold(assumed, sizes)]


def _warn_of(either: Either, captured: Captured) -> None:
    shapes = (
        f"input {at} has shape {list(node.layout.shape)}"
        for at, (node, _) in enumerate(captured.inputs)
        if node and node.layout
    )
    needed = " or ".join(map(str, either))
    message = f"the exported model takes only sizes with {needed}: {', '.join(shapes)}"
    warnings.warn(message, stacklevel=1)


def _hold(guards: Sequence[Either], sizes: dict[str, int]) -> bool:
    return all(any(condition.evaluate(sizes) for condition in either) for either in guards)


def _samples(name: str, example: int, bounds: list[Either]) -> list[int]:
    own = [either for either in bounds if either[0].expr.variables == {name}]
    is_bounded = not _hold(own, {name: _LARGEST_SAMPLE + 1})
    top = _LARGEST_SAMPLE if is_bounded else _HEADROOM * example
    powers = [1 << bits for bits in range(top.bit_length() + 1)]
    near = {size for power in powers for size in (power, power + 1, 2 * power - 1, 3 * power)}
    return sorted(size for size in {example, *near} if size <= top and _hold(own, {name: size}))
