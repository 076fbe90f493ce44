"""Sorts values, or other things, into families: those that a chain of links connects."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Families(Generic[T]):
    def __init__(self, links: Iterable[tuple[T, T]] = ()) -> None:
        self._above: dict[T, T] = {}
        for a, b in links:
            self.link(a, b)

    def link(self, a: T, b: T) -> None:
        """The head of `b` becomes that of both."""
        if (a := self.head(a)) != (b := self.head(b)):
            self._above[a] = b

    def head(self, value: T) -> T:
        """The one member that stands for the family of `value`."""
        path = []
        while value in self._above:
            path.append(value)
            value = self._above[value]
        self._above.update(dict.fromkeys(path, value))
        return value
