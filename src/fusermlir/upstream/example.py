"""Sizes to compile a dynamic function for, where the user has given none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import TensorOp
from fusermlir.dialects.types import shape_of
from fusermlir.index import Condition, at_least

_FARTHEST = 4096  # that a size is moved in search of a multiple, say
_MOVES_A_SIZE = 8


def example_sizes(
    program: ProgramOp, guesses: Mapping[str, int], given: Mapping[str, int]
) -> dict[str, int]:
    """`guesses`, moved until they meet what the ops require. If none do, a later pass says why."""
    sizes, moves = {**guesses, **given}, Counter[str]()
    conditions = list(dict.fromkeys(c for c in _conditions(program) if c.variables - given.keys()))
    while broken := next((each for each in conditions if not each.evaluate(sizes)), None):
        # The size that has moved least gives way, so a fixed extent spreads along equal ones.
        free = [name for name in reversed(sizes) if name in broken.variables and name not in given]
        options = (
            (name, value)
            for name in sorted(free, key=moves.__getitem__)
            if moves[name] < _MOVES_A_SIZE
            for value in _values_near(name, broken, sizes)
            if broken.evaluate({**sizes, name: value})
        )
        if (move := next(options, None)) is None:
            break
        sizes[move[0]] = move[1]
        moves[move[0]] += 1
    return sizes


def _conditions(program: ProgramOp) -> Iterator[Condition]:
    for op in program.block.ops:
        if isinstance(op, TensorOp):
            yield from (requirement.condition for requirement in op.requirements())
            yield from (at_least(n, 0) for v in op.results for n in shape_of(v) if n.terms)


def _values_near(name: str, condition: Condition, sizes: Mapping[str, int]) -> Sequence[int]:
    """First the root of the condition, if it is linear. An empty tensor is the last resort."""
    here = sizes[name]
    level = int(condition.expr.evaluate(sizes))
    slope = int(condition.expr.evaluate({**sizes, name: here + 1})) - level
    root = here - level // slope if slope else here
    nearby = (here + sign * step for step in range(1, _FARTHEST) for sign in (1, -1))
    return [value for value in (root, root + 1, *nearby) if value > 0] + [0]
