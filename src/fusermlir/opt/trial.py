"""`--run` and `--check-each`: what a program computes, before and after passes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects import host
from fusermlir.dialects.base import is_foreign
from fusermlir.dialects.upstream import upstream_ops
from fusermlir.errors import FusionError
from fusermlir.opt.execution import Results, difference, execute
from fusermlir.opt.inputs import load_files, make_arguments
from fusermlir.opt.leeway import Leeway, leeways
from fusermlir.passes.base import level_of, refuse_foreign
from fusermlir.passes.convert_linalg_to_ftensor import ConvertLinalgToFtensor
from fusermlir.passes.runner import run_passes
from fusermlir.settings import Settings
from fusermlir.upstream.held import held_arrays


class Trial:
    """Runs versions of one module on the same arguments.

    The reference is the first version that can run: the first in which all ops are ours.
    """

    def __init__(
        self,
        module: ModuleOp,
        seed: int,
        files: Sequence[str],
        device: str,
        context: Context,
        settings: Settings,
    ) -> None:
        self._remaining = settings.passes_for
        self._seed, self._device, self._context = seed, device, context
        self._files = load_files(files)
        self._begun, self._caveat = False, ""
        if _is_all_ours(module):
            self._begin(module)

    def _begin(self, module: ModuleOp) -> None:
        if (count := len(list(host.programs(module)))) != 1:
            raise FusionError(f"--run needs one fuser.program, got {count}")
        self._source = self._last_right = module.clone()
        self._program = next(host.programs(self._source))
        self._files = held_arrays(module, self._program) | self._files
        self._begun = True

    def follow(self, step: ModulePass, module: ModuleOp, *, check: bool) -> None:
        """`step` has left `module`. With `check`, it must still give the same results."""
        if not self._begun and _is_all_ours(module):
            self._begin(module)
        elif check and _is_all_ours(module):
            self._check_after(step, module)

    def conclude(self, module: ModuleOp) -> str:
        """Run `module`. The results are checked if the evaluator can read the input, else shown."""
        if not self._begun:
            module = module.clone()
            run_passes(module, [ConvertLinalgToFtensor()], context=self._context)
            self._begin(module)
        title, results = self._program.title.data, self._executed(module)
        checked = _can_evaluate(self._source)
        if checked and (fault := self._difference(results)):
            raise FusionError(f"{title} differs from the tensor evaluator: {fault}")
        lines = []
        for label, result in results.items():
            if checked:
                lines.append(f"{title}: {label} : {result} matches the tensor evaluator\n")
            else:
                values = np.array2string(result.values, 100, 6, separator=", ", threshold=256)
                lines.append(f"{title}: {label} : {result} =\n{values}\n")
        return "".join(lines)

    def _check_after(self, step: ModulePass, module: ModuleOp) -> None:
        """Below the tensor level, IR is run by taking a copy the rest of the way."""
        _ = self._expected  # if the input itself cannot run, that is no fault of this pass
        if fault := self._fault(module, evaluated=_can_evaluate(module)):
            finishing = not _can_evaluate(module) and _can_evaluate(self._last_right)
            if finishing and self._fault(self._last_right, evaluated=False):
                raise FusionError(f"{self._suspect(self._last_right)}: {fault}")
            raise FusionError(f"{step.name} is the first pass to change the result: {fault}")
        self._last_right = module.clone()

    def _suspect(self, module: ModuleOp) -> str:
        """Which of the default passes makes `module` wrong, found by leaving out one at a time."""
        passes = self._remaining(module)
        for index, step in enumerate(passes):
            try:
                results = self._executed(module, passes[:index] + passes[index + 1 :])
            except FusionError:
                continue
            if not self._difference(results):
                return f"{step.name} changes the result, which is right without it"
        return "a pass below the tensor level, which cannot be left out, changes the result"

    def _fault(self, module: ModuleOp, *, evaluated: bool) -> str | None:
        try:
            return self._difference((self._evaluated if evaluated else self._executed)(module))
        except FusionError as error:
            return str(error)

    def _difference(self, results: Results) -> str | None:
        fault = difference(self._expected, results, lambda label: self._leeways.get(label))
        return fault and fault + self._caveat

    @cached_property
    def _leeways(self) -> dict[str, Leeway]:
        if not _can_evaluate(self._source):
            return {}
        try:
            return leeways(self._program, make_arguments(self._program, self._seed, self._files))
        except FusionError as error:
            self._caveat = f"; a product's rounding may explain that, but {error}"
            return {}

    @cached_property
    def _expected(self) -> Results:
        return (self._evaluated if _can_evaluate(self._source) else self._executed)(self._source)

    def _evaluated(self, module: ModuleOp) -> Results:
        return execute(module, make_arguments(self._program, self._seed, self._files), "evaluator")

    def _executed(self, start: ModuleOp, only: list[ModulePass] | None = None) -> Results:
        arguments, module = make_arguments(self._program, self._seed, self._files), start.clone()
        # That a pass crashes when another was left out is no bug to save a file for.
        passes, rebuild = (self._remaining(module), start.clone) if only is None else (only, None)
        run_passes(module, passes, verify=True, rebuild=rebuild, context=self._context)
        if level_of(next(host.programs(module))) not in (None, "gpu"):
            raise FusionError("the passes did not reach the gpu level")
        refuse_foreign(next(host.programs(module)).walk(), "--run")
        return execute(module, arguments, self._device)


def _is_all_ours(module: ModuleOp) -> bool:
    ops = (op for program in host.programs(module) for op in program.walk())
    return not upstream_ops(module) and not any(map(is_foreign, ops))


def _can_evaluate(module: ModuleOp) -> bool:
    ops = next(host.programs(module)).block.ops
    return all(op.dialect_name() == "ftensor" and not op.regions for op in ops)
