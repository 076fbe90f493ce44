"""The runtime's executor, able to say which specialisation ran last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, Program
from fusermlir.runtime.arrays.base import Allocator, Run
from fusermlir.runtime.specialise.compilation import Compilation


class WatchedExecutor(Executor):
    """Remembers the code and not the inputs, which would keep their memory alive."""

    _last: tuple[Compilation, Mapping[str, int]] | None = None
    _NOT_COPIED = (*Executor._NOT_COPIED, "_last")

    def last_program(self) -> Program:
        if self._last is None:
            raise FusionError("the fusion has not been executed yet")
        return Program(*self._last)

    def _new_run(
        self, compilation: Compilation, sizes: Mapping[str, int], allocator: Allocator
    ) -> Run:
        run, choice = super()._new_run(compilation, sizes, allocator), (compilation, sizes)

        def watched(inputs: Sequence[Any]) -> list[Any]:
            self._last = choice
            return run(inputs)

        return watched
