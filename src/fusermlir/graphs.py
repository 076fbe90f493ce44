"""Walks any graph: of ops, values, stages or torch's nodes."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`starts` and all that they lead to, each once, the nearest first."""
    found = list(seen := dict.fromkeys(starts))
    for each in found:
        yield each
        found += (new := dict.fromkeys(n for n in neighbours(each) if n not in seen))
        seen |= new
