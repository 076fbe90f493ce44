"""What `fuser-opt` does with one chunk of its input."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import parse_module, verify_module
from fusermlir.errors import FusionError
from fusermlir.opt.diagnostics import Diagnostic, from_remark
from fusermlir.opt.emit import emit, printed
from fusermlir.opt.itinerary import described, itinerary, tuned
from fusermlir.opt.overrides import override
from fusermlir.opt.round_trip import check_round_trip
from fusermlir.opt.snapshots import Snapshots
from fusermlir.opt.source import Chunk
from fusermlir.opt.timing import mlir_report, pass_table
from fusermlir.passes.base import level_of
from fusermlir.passes.remarks import listening
from fusermlir.passes.runner import run_passes
from fusermlir.settings import Settings

if TYPE_CHECKING:
    from fusermlir.opt.trial import Trial


class Job:
    def __init__(
        self, chunk: Chunk, args: Namespace, context: Context, snapshots: Snapshots
    ) -> None:
        self._chunk, self._args, self._context, self._snapshots = chunk, args, context, snapshots
        self._settings = Settings().updated(
            {"products": args.products, "attention": args.attention}
        )
        self._timings: list[tuple[str, float]] = []
        self.remarks: dict[Diagnostic, None] = {}  # each once, in order

    def run(self, passes: Sequence[ModulePass]) -> bytes:
        args, start = self._args, time.perf_counter()
        try:
            return self._run(passes)
        finally:
            if args.mlir_timing:
                report = mlir_report(
                    self._timings,
                    time.perf_counter() - start,
                    longest_first=args.mlir_timing_display == "list",
                    as_json=args.mlir_output_format == "json",
                )
                print(report, file=sys.stderr)

    def _run(self, passes: Sequence[ModulePass]) -> bytes:
        args, settings = self._args, self._settings
        with self._timed("Parser"):
            module = self._parse()
        if args.dump_pass_pipeline:
            print(described(passes, args.stop_at, module, settings), file=sys.stderr)
        trial = None
        if args.run:
            from fusermlir.opt.trial import Trial  # NumPy and the simulator are slow to import

            trial = Trial(module, args.seed, args.inputs, args.device, self._context, settings)
        if args.verify_roundtrip:
            check_round_trip(module, self._context)
        steps = itinerary(passes, args.stop_at, module, settings)
        steps = tuned(steps, passes, module, settings) if args.tune else steps
        ran = self._apply(steps, module, trial)
        if ran and args.verify_roundtrip:
            check_round_trip(module, self._context)
        with listening(self._hear):  # a run or a report finishes the pipeline
            if args.report:
                from fusermlir.report import write_report

                if (args.products or args.attention) and "gpu" not in map(
                    level_of, programs(module)
                ):
                    ran += settings.passes_for(module)
                write_report(args.report, self._parse(), ran, finish=True, context=self._context)
            if trial:
                return trial.conclude(module).encode()
        if args.reduce is not None:
            from fusermlir.opt.reduce import reduce

            module = reduce(module, args.reduce, self._context, lambda each: printed(each, args))
        with self._timed("Output"):
            return emit(module, args)

    def _parse(self) -> ModuleOp:
        """The chunk, with the target and sizes that the command line gives."""
        args, (text, filename, first_line) = self._args, self._chunk
        module = parse_module(
            text, filename, context=self._context, first_line=first_line, verify=args.verify
        )
        override(module, args)
        if args.verify and (args.sizes or args.inputs):
            verify_module(module)
        return module

    def _apply(
        self, steps: Iterator[ModulePass], module: ModuleOp, trial: Trial | None
    ) -> list[ModulePass]:
        args = self._args
        begun: list[ModulePass] = []
        timings: list[tuple[str, float]] = []
        finished = 0

        def announced() -> Iterator[ModulePass]:
            for step in steps:
                self._snapshots.before(step, module)
                begun.append(step)
                yield step

        def after(step: ModulePass) -> None:
            nonlocal finished
            finished += 1
            self._snapshots.after(step, module)
            if trial:
                with listening(lambda op, text: None):
                    trial.follow(step, module, check=args.check_each)

        try:
            with listening(self._hear):
                run_passes(
                    module,
                    announced(),
                    verify=args.verify and args.verify_each,
                    timings=timings,
                    rebuild=self._parse,
                    after=after,
                    context=self._context,
                )
        except FusionError:
            for step in begun[finished:]:
                self._snapshots.failed(step, module)
            raise
        finally:
            self._timings += timings
            if args.time_passes:
                print(pass_table(timings), file=sys.stderr)
        return begun

    def _hear(self, op: Operation, text: str) -> None:
        args = self._args
        if not (args.remarks or args.verify_diagnostics):
            return
        remark = from_remark(op, text)
        if remark not in self.remarks and not args.verify_diagnostics:
            print(remark, file=sys.stderr)
        self.remarks[remark] = None

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._timings.append((name, time.perf_counter() - start))
