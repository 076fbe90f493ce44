"""In-place updates. Kernels assume that what they write is no other argument's memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusermlir.index.layout import may_overlap
from fusermlir.runtime.arrays.base import Argument
from fusermlir.runtime.arrays.host_memory import array_at
from fusermlir.runtime.specialise.signature import Parameter, Signature

_SEARCH_EFFORT = 10_000  # the exact question is NP-complete


def clashes(
    spans: Mapping[int, tuple[int, int]], updated: frozenset[int]
) -> Iterator[tuple[int, int]]:
    """Pairs of positions, the first updated, whose ranges of addresses meet."""
    unfinished: list[tuple[int, int]] = []
    for (low, high), position in sorted((span, position) for position, span in spans.items()):
        if low == high:
            continue
        unfinished = [(end, other) for end, other in unfinished if end > low]
        for _, other in unfinished:
            if other in updated:
                yield other, position
            elif position in updated:
                yield position, other
        unfinished.append((high, position))


def _share_elements(a: Argument, b: Argument) -> bool:
    # Only addresses are compared, so the memory may be a GPU's.
    first, second = (array_at(argument.address, argument.layout, None) for argument in (a, b))
    shares_memory: Any = np.shares_memory  # its stubs allow only two values of `max_work`
    try:
        return bool(shares_memory(first, second, max_work=_SEARCH_EFFORT))
    except np.exceptions.TooHardError:
        return True


def check_updatable(parameter: Parameter, argument: Argument) -> None:
    for flawed, flaw in (
        (argument.library.name == "jax", "JAX arrays are immutable"),
        (not argument.writable, "it is read-only"),
        (argument.original is not None, "only a copy of it could be passed to the kernel"),
        (
            may_overlap(argument.layout.shape, argument.layout.strides),
            "its strides may let elements share memory",
        ),
    ):
        if flawed:
            raise parameter.error(f"is updated in place, but {flaw}")


def separate(signature: Signature, arguments: list[Any], updated: Sequence[int]) -> None:
    """Replaces by copies the arguments that an update would change."""
    parameters = signature.parameters
    for position in updated:
        check_updatable(parameters[position], arguments[position])
    spans = {
        position: (a.address + a.layout.span()[0], a.address + a.layout.span()[1])
        for position, a in enumerate(arguments)
        if isinstance(a, Argument)
    }
    for written, other in clashes(spans, frozenset(updated)):
        argument = arguments[other]
        if not _share_elements(arguments[written], argument):
            continue
        if other in updated:
            raise parameters[written].error(f"and input {other} overlap, and both are updated")
        arguments[other] = parameters[other].accept(argument.library.copy(argument))
