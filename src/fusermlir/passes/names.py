"""Fresh names for index variables."""

from collections.abc import Iterable

from fusermlir.dialects.hardware import HARDWARE_IDS
from fusermlir.index.functions import FUNCTIONS


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*taken, *HARDWARE_IDS.values(), *FUNCTIONS}
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """`stem`, numbered if need be. Not `stem_2`: xDSL drops such a suffix from an SSA name."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}{self._counts[stem]}"
        self._taken.add(name)
        return name
