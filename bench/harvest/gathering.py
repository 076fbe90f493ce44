"""The distinct regions of many models."""

from collections import Counter
from collections.abc import Callable

from bench.harvest.spelling import NAME, spell
from bench.harvest.store import Harvested
from bench.harvest.tracing import regions_of
from bench.harvest.zoo import Step


class Harvest:
    def __init__(self) -> None:
        self._by_text: dict[str, Harvested] = {}

    @property
    def regions(self) -> list[Harvested]:
        return list(self._by_text.values())

    def add(self, model: str, make_step: Callable[[], Step]) -> None:
        counts = Counter[str]()
        for direction, region in regions_of(make_step):
            text, read, written = spell(region)
            if not written:
                continue
            if text not in self._by_text:
                name = f"{model}_{direction[0]}{counts[direction]}"
                counts[direction] += 1
                self._by_text[text] = Harvested(
                    name, text.replace(NAME, name, 1), read, written, []
                )
            if model not in (models := self._by_text[text].models):
                models.append(model)
