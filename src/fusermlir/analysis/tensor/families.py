"""Sorts values into families: those that a chain of given links connects."""

from collections.abc import Iterable

from xdsl.ir import SSAValue


class Families:
    def __init__(self, links: Iterable[tuple[SSAValue, SSAValue]]) -> None:
        self._above: dict[SSAValue, SSAValue] = {}
        for a, b in links:
            a, b = self.head(a), self.head(b)
            if a is not b:
                self._above[a] = b

    def head(self, value: SSAValue) -> SSAValue:
        """The one member that stands for the family of `value`."""
        path = []
        while value in self._above:
            path.append(value)
            value = self._above[value]
        self._above.update(dict.fromkeys(path, value))
        return value
