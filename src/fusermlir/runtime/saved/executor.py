"""A fusion that brings compiled code with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from fusermlir.backend_nvptx.driver import Device
from fusermlir.errors import FusionError
from fusermlir.runtime.executor import Executor
from fusermlir.runtime.saved.code import SavedCode, SavedCompilation
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.settings import Settings


class SavedExecutor(Executor):
    """It compiles only for a call that none of `saved` fits. Each is parsed when first tried."""

    def __init__(self, module: ModuleOp, saved: Sequence[SavedCode], settings: Settings) -> None:
        super().__init__(module, **vars(settings))
        self._saved, self._parsed = saved, dict[int, SavedCompilation]()

    def parsed(self, number: int) -> SavedCompilation:
        if number not in self._parsed:
            self._parsed[number] = SavedCompilation(self._saved[number])
        return self._parsed[number]

    def _select(
        self, arguments: Sequence[Any], device: Device
    ) -> tuple[Compilation, Mapping[str, int]]:
        sizes = self._signature.bind(arguments, layouts=False)
        for number, saved in enumerate(self._saved):
            known = (each for each in saved.assumed if each.expr.variables <= sizes.keys())
            if not all(condition.evaluate(sizes) for condition in known):
                continue
            compilation = self.parsed(number)
            with suppress(FusionError):
                return compilation, compilation.sizes_of(arguments)
        return super()._select(arguments, device)
