"""`--reduce`: shrinks IR for as long as a command finds it interesting."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects.text import InvalidIR, parse_module
from fusermlir.opt.reduce.command import Command
from fusermlir.opt.reduce.edits import FAMILIES, Edit, Family


def reduce(
    module: ModuleOp, command: str, context: Context, show: Callable[[ModuleOp], str]
) -> ModuleOp:
    """The command sees only IR that verifies, as `show` prints it. An interrupt ends the search."""
    with tempfile.TemporaryDirectory(prefix="fusermlir-reduce-") as folder:
        judge = Command(command, Path(folder, "candidate.mlir"))
        judge.insist(show(module))
        search = _Search(module, judge, context, show)
        try:
            while any([search.exhaust(family) for family in FAMILIES]):  # noqa: C419  # try them all
                pass
        except KeyboardInterrupt:
            print("fuser-opt: interrupted: this is the smallest so far", file=sys.stderr)
    counts = (sum(1 for _ in each.body.walk()) for each in (module, search.best))
    print("fuser-opt: reduced {} ops to {} in {} runs".format(*counts, judge.runs), file=sys.stderr)
    return search.best


class _Search:
    def __init__(
        self, module: ModuleOp, judge: Command, context: Context, show: Callable[[ModuleOp], str]
    ) -> None:
        self.best = module
        self._judge, self._context, self._show = judge, context, show
        self._size = _size(module, show(module))
        self._tried: set[str] = set()

    def exhaust(self, family: Family) -> bool:
        """Try each edit of `family`. After a success it goes on from there, not from the start."""
        edits, number, progress = list(family(self.best)), 0, False
        while number < len(edits):
            if self._improves(edits[number]):
                edits, progress = list(family(self.best)), True
            else:
                number += 1
        return progress

    def _improves(self, edit: Edit) -> bool:
        candidate = self.best.clone()
        try:
            edit(dict(zip(self.best.walk(), candidate.walk(), strict=True)))
            text = self._show(candidate)
        except Exception:  # an edit is a blind guess, and may break any op's assumptions
            return False
        size = _size(candidate, text)
        if size >= self._size or text in self._tried:
            return False
        self._tried.add(text)
        try:
            parse_module(text, context=self._context)
        except InvalidIR:
            return False
        if not self._judge.accepts(text):
            return False
        self.best, self._size = candidate, size
        return True


def _size(module: ModuleOp, text: str) -> tuple[int, ...]:
    """Each success lowers this, so the search ends."""
    ops = list(module.walk())
    numbers = sum(map(int, re.findall(r"\b\d{1,18}\b", text)))
    return len(ops), sum(len(op.operands) for op in ops), len(text), numbers
