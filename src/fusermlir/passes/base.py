"""What our passes share: each works on programs of one level, and refuses the others."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import ClassVar, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)

from fusermlir.dialects import loop
from fusermlir.dialects.base import describe, is_foreign
from fusermlir.dialects.host import Kernel, ProgramOp, programs
from fusermlir.dialects.upstream import upstream_ops
from fusermlir.errors import FusionError, SettingError
from fusermlir.index import Facts

K = TypeVar("K", bound=Kernel)

# Each level's dialect, from the top down.
LEVELS = {"tensor": "ftensor", "iter": "fiter", "loop": "floop", "gpu": "fgpu"}


def level_of(program: ProgramOp) -> str | None:
    """The highest level of any op in `program`; None if it only makes views and calls."""
    present = {kind.dialect_name() for kind in {type(op) for op in program.block.ops}}
    if program.schedule is not None:  # even with no kernel, it has yet to be applied or refused
        return "tensor"
    return next((level for level, dialect in LEVELS.items() if dialect in present), None)


def kernels(program: ProgramOp, kind: type[K]) -> Iterator[K]:
    return iter([op for op in program.block.ops if isinstance(op, kind)])


def refuse_foreign(ops: Iterable[Operation], taker: str) -> None:
    """Raise if a plugin's op is among `ops`, which `taker` is about to work on."""
    ops = list(ops)
    for op in filter(is_foreign, ops) if any(map(is_foreign, set(map(type, ops)))) else ():
        name = op.op_name.data if isinstance(op, UnregisteredOp) else op.name
        complaint = f"{taker} cannot take {name}: run the pass that lowers it first"
        raise FusionError(describe(op, complaint))


def is_ours(step: ModulePass) -> bool:
    return type(step).__module__.startswith("fusermlir.")


class ProgramPass(ModulePass):
    level: ClassVar[str]

    @abstractmethod
    def run(self, program: ProgramOp) -> None: ...

    def expect(self, holds: bool, option: str, demand: str) -> None:
        """Refuse the value of an option."""
        if not holds:
            given = getattr(self, option)
            raise FusionError(f"{self.name}: {option} must be {demand}, got {given!r}")

    def expect_among(self, option: str, choices: Collection[str]) -> None:
        self.expect(getattr(self, option) in choices, option, f"one of {', '.join(choices)}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for first in upstream_ops(op)[:1]:
            complaint = f"{self.name} cannot take {first.name}: run convert-linalg-to-ftensor first"
            raise FusionError(describe(first, complaint))
        for program in programs(op):
            found = level_of(program)
            if is_ours(self):
                # Below the iter level, a statement's effects say all that the passes ask of it.
                inside = self.level in ("tensor", "iter")
                refuse_foreign(program.walk() if inside else program.block.ops, self.name)
            if found == self.level:
                self.run(program)
            elif found is not None:
                raise SettingError(
                    f"{self.name} works on the {self.level} level ({LEVELS[self.level]}), "
                    f"but {program.title.data} is at the {found} level ({LEVELS[found]})"
                )


class LoopPass(ProgramPass):
    """Treats each `floop.kernel` on its own."""

    level = "loop"

    @abstractmethod
    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None: ...

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, loop.KernelOp):
            self.run_on(kernel, program.facts())


def rewrite(op: Operation, *patterns: RewritePattern, reverse: bool = False) -> None:
    """Offer `op`, and each op inside it, once to `patterns`, under xDSL's walker."""
    pattern = (
        patterns[0]
        if len(patterns) == 1
        else GreedyRewritePatternApplier(list(patterns), dce_enabled=False)
    )
    walker = PatternRewriteWalker(pattern, apply_recursively=False, walk_reverse=reverse)
    pattern.match_and_rewrite(op, PatternRewriter(op))
    try:
        for region in op.regions:
            walker.rewrite_region(region)
    except FusionError as refusal:
        refusal.__notes__ = []  # the walker adds a listing of the whole module
        raise
