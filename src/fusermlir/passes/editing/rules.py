"""Rewrites an unsegmented program in one sweep, from producers to consumers.

xDSL's own walker goes over everything again until nothing changes. Tensor rules only look at an
op's producers, which the sweep has finished with, so once is enough.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeAlias

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor import (
    ConstantOp,
    GatherOp,
    InputOp,
    LibraryOp,
    MapOp,
    OutputOp,
    TensorOp,
    ViewOp,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import tensor_of
from fusermlir.index import Condition, Facts
from fusermlir.passes.base import ProgramPass


class RuleBuilder(Builder):
    """What a rule is given: a builder that also knows what the program assumes."""

    def __init__(self, anchor: Operation, rules: Rules) -> None:
        super().__init__(anchor)
        self._rules = rules

    @property
    def facts(self) -> Facts:
        return self._rules.facts

    def proves(self, *conditions: Condition) -> bool:
        if not any(condition.variables for condition in conditions):
            return all(condition.evaluate({}) for condition in conditions)
        return self._rules.facts.prove(*conditions)


Replacement: TypeAlias = SSAValue | Sequence[SSAValue] | None
# Gives what replaces the op's results, or None, having built nothing, if it does not apply.
Rule: TypeAlias = Callable[[Any, RuleBuilder], Replacement]


def _pass_on_name(old: SSAValue, new: SSAValue) -> None:
    """Views leave no trace in a kernel, so the name goes to what they view."""
    if old.name_hint is not None and (base := view_base(new)).name_hint is None:
        base.name_hint = old.name_hint


class Rules(RewritePattern):
    """Applies the first rule that fits, of those listed for an op's class."""

    def __init__(self, program: ProgramOp, table: Mapping[type[Operation], Sequence[Rule]]) -> None:
        self._program = program
        self._table = table

    @cached_property
    def facts(self) -> Facts:
        return self._program.facts()

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        rules = self._table.get(type(op))
        if rules:
            build = RuleBuilder(op, self)
            for rule in rules:
                found = rule(op, build)
                if found is not None:
                    for new in build.built:
                        rewriter.handle_operation_insertion(new)
                    values = [found] if isinstance(found, SSAValue) else found
                    for old, value in zip(op.results, values, strict=True):
                        _pass_on_name(old, value)
                    rewriter.replace(op, (), values)
                    return


def _is_copy(op: Operation) -> bool:
    casts = isinstance(op, MapOp) and op.function.data == "cast"
    return casts and op.operands[0].type == op.results[0].type


class ShareRepeated(RewritePattern):
    """Replaces an op by an earlier one that computes the same."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Operation] = {}

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not op.results or isinstance(op, InputOp | LibraryOp) or _is_copy(op):
            return
        properties = frozenset(op.properties.items())
        key = (type(op), tuple(op.operands), tensor_of(op.results[0]), properties)
        earlier = self._seen.get(key)
        if earlier is None or earlier.parent is None:
            self._seen[key] = op
        else:
            rewriter.replace(op, (), earlier.results)


def view_base(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ViewOp):
        value = value.owner.source
    return value


@contextmanager
def outputs_kept_apart(program: ProgramOp) -> Iterator[None]:
    """Copies an output that the rewrites within leave in the memory of another, or of an input.

    A view may share memory, but nobody expects that of `x * 1`, or of two sums that are equal.
    """
    bases = {op: view_base(op.value) for op in program.block.ops if isinstance(op, OutputOp)}
    fresh = MapOp | CombiningOp | GatherOp
    computed = {op for op, base in bases.items() if isinstance(base.owner, fresh)}
    yield
    owners: dict[SSAValue, object] = {}
    for output, before in bases.items():
        value, now = output.value, view_base(output.value)
        if isinstance(now.owner, InputOp):
            shares = output in computed
        else:
            # Equal constants are one value from the start.
            owner = output if isinstance(before.owner, ConstantOp) else before
            shares = owners.setdefault(now, owner) is not owner
        if shares:
            output.operands[0] = Builder(output).copy(value)


def is_segmented(program: ProgramOp) -> bool:
    return not all(isinstance(op, TensorOp) for op in program.block.ops)


class TensorPass(ProgramPass):
    """Changes a program of whole tensors, and leaves one that is already cut into segments."""

    level = "tensor"

    @abstractmethod
    def run_on(self, program: ProgramOp) -> None: ...

    def run(self, program: ProgramOp) -> None:
        if not is_segmented(program):
            self.run_on(program)


def sweep(program: ProgramOp, *patterns: RewritePattern, revisit: bool = True) -> None:
    """Offer each op to `patterns` until one acts, and erase what that leaves unused.

    With `revisit`, the ops that a pattern builds are offered next.
    """
    pending = list(program.block.ops)[::-1]
    if not pending:
        return
    built: list[Operation] = []
    rewriter = PatternRewriter(pending[-1])
    rewriter.operation_insertion_handler.append(built.append)
    while pending:
        op = pending.pop()
        if op.parent is None:
            continue
        operands = tuple(op.operands)
        rewriter.has_done_action = False
        for pattern in patterns:
            pattern.match_and_rewrite(op, rewriter)
            if rewriter.has_done_action:
                erase_unused([*(value.owner for value in operands), *built])
                if revisit:
                    pending += reversed(built)
                built.clear()
                break


def erase_unused(candidates: Iterable[object]) -> None:
    """Erase the ops among `candidates` that nothing reads, then their producers likewise."""
    pending = list(candidates)
    while pending:
        op = pending.pop()
        if not isinstance(op, TensorOp) or op.parent is None or isinstance(op, InputOp):
            continue
        if op.results and all(result.first_use is None for result in op.results):
            pending += [value.owner for value in op.operands]
            op.parent.erase_op(op)
