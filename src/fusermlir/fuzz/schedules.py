"""Random hand schedules. Under each, a fusion must give the evaluator's answer or be refused."""

from __future__ import annotations

from contextlib import suppress
from random import Random
from typing import Any

from fusermlir.errors import ScheduleRefused
from fusermlir.frontend.definition import FusionDefinition
from fusermlir.frontend.scheduling.enums import MemoryType, ParallelType

_FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 16, 32, 33, 64)
_THREADS = ("block_x", "block_x", "block_y", "block_z")
_BLOCKS = ("grid_x", "grid_x", "grid_y", "grid_z")


class _Draw:
    """Makes each call through its source text, so that a failure can be printed as a script."""

    def __init__(self, fd: FusionDefinition, seed: int) -> None:
        self._sched, self._random = fd.sched, Random(seed)
        self._scope: dict[str, Any] = {"fd": fd, "ParallelType": ParallelType}
        self._scope |= {"MemoryType": MemoryType, "tv": fd.sched.tensors()}
        self.lines = ["tv = fd.sched.tensors()"]

    def _call(self, line: str) -> None:
        with suppress(ScheduleRefused):
            exec(line, self._scope)
            self.lines.append(line)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _any(self) -> int:
        return self._random.randrange(len(self._scope["tv"]))

    def _axes(self, tensor: int) -> list[str]:
        """As `to_string` writes them."""
        text = self._sched.to_string(self._scope["tv"][tensor]).partition("[")[2][:-1]
        return text.split(", ") if text else []

    def _reduced(self, tensor: int) -> list[int]:
        return [n for n, axis in enumerate(self._axes(tensor)) if axis.startswith("reduce")]

    def _transform(self, tensor: int) -> None:
        random, count = self._random, len(self._axes(tensor))
        if count > 1 and self._chance(0.5):
            a, b = random.sample(range(count), 2)
            moves = f"reorder({{{a}: {b}}})", f"merge({a}, {b})", f"merge({min(a, b)})"
            self._call(f"tv[{tensor}].{random.choice(moves)}")
        elif count:
            axis, factor = random.randrange(count), random.choice(_FACTORS)
            self._call(f"tv[{tensor}].split({axis}, {factor}, {self._chance(0.75)})")

    def _bind(self, tensor: int, often: float, blocks: tuple[str, ...] = _BLOCKS) -> None:
        axes = self._axes(tensor)
        for number, axis in enumerate(axes):
            across_blocks = not axis.startswith("reduce") or self._chance(0.3)
            kinds: tuple[str, ...] = blocks if across_blocks else ()
            if axis.removeprefix("reduce ").isdigit():
                kinds = (*_THREADS, "unroll", "vectorize" if number == len(axes) - 1 else "serial")
            elif self._chance(0.3):
                kinds = _THREADS
            if kinds and self._chance(often):
                kind = self._random.choice(kinds)
                self._call(f"tv[{tensor}].axis({number}).parallelize(ParallelType.{kind})")

    def _cache(self) -> None:
        side = self._random.choice(("after", "before"))
        self._call(f"tv.append(tv[{self._any()}].cache_{side}())")

    def _rfactor(self, tensor: int) -> None:
        if len(reduced := self._reduced(tensor)) > 1:
            axes = self._random.sample(reduced, self._random.randrange(1, len(reduced)))
            self._call(f"tv.append(tv[{tensor}].rfactor({axes}))")

    def _stray(self) -> None:
        """Let one tensor differ from the rest."""
        tensor, choice = self._any(), self._random.randrange(4)
        if choice == 0:
            self._rfactor(tensor)
        elif choice == 1:
            self._cache()
        else:
            self._transform(tensor) if choice == 2 else self._bind(tensor, 0.5)
        if self._chance(0.6):
            self._put_in_memory(tensor)

    def _put_in_memory(self, tensor: int) -> None:
        memory = "shared" if self._chance(0.8) else "global_"
        self._call(f"tv[{tensor}].set_memory_type(MemoryType.{memory})")

    def each_its_own(self) -> None:
        """Within one block, tensors that meet in memory may be scheduled in any way at all."""
        while self._chance(0.5):
            self._cache()
        for tensor in range(len(self._scope["tv"])):
            for _ in range(self._random.randrange(3)):
                self._transform(tensor)
            self._bind(tensor, 0.6, blocks=())
            self._rfactor(tensor)
        for tensor in range(len(self._scope["tv"])):
            self._put_in_memory(tensor)
        if self._chance(0.5):
            self._call("fd.sched.inline_most()")

    def all_like_one(self) -> None:
        """As people make them, with a few tensors astray."""
        while self._chance(0.5):
            self._cache()
        tensors = range(len(self._scope["tv"]))
        ranked = max(tensors, key=lambda t: (bool(self._reduced(t)), len(self._axes(t)), t))
        reference = ranked if self._chance(0.85) else self._any()
        for _ in range(self._random.randrange(6)):
            self._transform(reference)
        self._call(f"fd.sched.transform_like(tv[{reference}])")
        while self._chance(0.25):
            self._stray()
        self._bind(reference, 0.7)
        self._call(f"fd.sched.parallelize_like(tv[{reference}])")
        for tensor in tensors:
            if self._chance(0.6):
                self._rfactor(tensor)
        while self._chance(0.35):
            self._stray()
        if self._chance(0.25):
            position = self._random.randint(0, len(self._axes(reference)))
            self._call(f"fd.sched.inline_at(tv[{reference}], {position}, {self._chance(0.7)})")
        else:
            self._call("fd.sched.inline_most()")


def draw_schedule(fd: FusionDefinition, seed: int) -> list[str]:
    """Schedules `fd` at random, and gives the lines of Python that do the same.

    Here or when `fd` is run, `ScheduleRefused` is no failure.
    """
    draw = _Draw(fd, seed)
    if seed % 4 == 1:
        draw.each_its_own()
    else:
        draw.all_like_one()
    return draw.lines
