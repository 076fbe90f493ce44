"""The runtime's executor, able to say which specialisation ran last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, Program
from fusermlir.runtime.arrays.base import Allocator, Run
from fusermlir.runtime.specialise.compilation import Compilation

_Choice = tuple[Compilation, Mapping[str, int]]


class WatchedExecutor(Executor):
    """Remembers the code and not the inputs, which would keep their memory alive."""

    def __init__(self, module: ModuleOp, passes: Sequence[ModulePass] | None = None) -> None:
        super().__init__(module, passes)
        self._last: _Choice | None = None
        self._choices: WeakKeyDictionary[Run, _Choice | None] = WeakKeyDictionary()

    def last_program(self) -> Program:
        if self._last is None:
            raise FusionError("the fusion has not been executed yet")
        return Program(*self._last)

    def _select(self, arguments: Sequence[Any], gpu: Target | None) -> _Choice:
        choice = self._last = super()._select(arguments, gpu)
        return choice

    def _runner(self, arguments: Sequence[Any], allocator: Allocator) -> Run:
        run = super()._runner(arguments, allocator)
        choice = self._choices.setdefault(run, self._last)

        def watched(inputs: Sequence[Any]) -> list[Any]:
            self._last = choice
            return run(inputs)

        return watched
