"""Where a value ends up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects.effects import Access, effects_of
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.loop import YieldOp
from fusermlir.index import Condition


def consumers(
    values: Iterable[SSAValue], counts: Callable[[Operation], bool] = lambda op: True
) -> Iterator[tuple[Operation, Access | None]]:
    """The ops that make `values` matter, by way of arithmetic and of a thread's own registers.

    Each comes with its write to memory, or with None if it uses the value in another way. Only
    the ops that `counts` accepts are followed.
    """
    waiting = list(values)
    seen = set(waiting)
    while waiting:
        value = waiting.pop()
        for user in filter(counts, (use.operation for use in value.uses)):
            effects, reached = effects_of(user), list[SSAValue](user.results)
            own = [access for access in effects.accesses if access.buffer is value]
            if own and all(access.writes for access in own):
                continue  # it only overwrites
            writes = [access for access in effects.accesses if access.writes]
            reached += (access.buffer for access in writes if access.space is Space.REGISTER)
            if isinstance(user, YieldOp) and (branch := user.parent_op()) is not None:
                reached += branch.results
            yield from ((user, access) for access in writes if access.in_memory)
            if effects.joins or effects.unknown or not (reached or writes):
                yield user, None
            waiting += [found for found in reached if found not in seen]
            seen.update(reached)


def only_needed_where(
    conditions: Iterable[Condition],
    values: Iterable[SSAValue],
    counts: Callable[[Operation], bool] = lambda op: True,
) -> list[Condition]:
    """Those of `conditions` that guard every write to memory which `values` lead to."""
    left = list(conditions)
    for _, write in consumers(values, counts):
        left = [condition for condition in left if write and condition in write.guard]
        if not left:
            break
    return left
