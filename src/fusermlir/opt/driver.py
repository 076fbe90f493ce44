"""What `fuser-opt` does with each chunk of its input."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.xdsl_opt_main import xDSLOptMain

from fusermlir import catalog
from fusermlir.dialects.host import programs
from fusermlir.dialects.target import TARGETS
from fusermlir.dialects.text import make_context, parse_module, print_module, verify_module
from fusermlir.errors import FusionError
from fusermlir.index import const
from fusermlir.opt import options
from fusermlir.opt.diagnostics import format_error, unmet_expectations
from fusermlir.opt.emit import emit
from fusermlir.opt.source import SEPARATOR, Chunk, read_source
from fusermlir.passes.runner import run_passes


class FuserOpt(xDSLOptMain):
    """Passes, frontends and targets are looked up on use, since listing them imports them."""

    failed = False

    def register_all_dialects(self) -> None:
        self.ctx = make_context()

    def register_all_frontends(self) -> None:
        pass

    def register_all_passes(self) -> None:
        pass

    def register_all_targets(self) -> None:
        # xDSL checks `--emit` against these names. Its targets write text, and a CUBIN is not.
        self.available_targets = dict.fromkeys(options.OUTPUTS, lambda module, output: None)

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        options.add_arguments(arg_parser)

    def setup_pipeline(self) -> None:
        self.pipeline = PassPipeline(tuple(catalog.parse_passes(self.args.passes)))

    def run(self) -> None:
        args = self.args
        if args.version:
            return self._write(f"fuser-opt {version('fusermlir')}\n".encode())
        if args.list_passes:
            return self._write(catalog.list_passes().encode())
        args.run |= args.check_each
        if args.inputs and not args.run:
            raise FusionError("--input needs --run")
        source = read_source(args.input_file)
        chunks = [source]
        if args.split_input_file:
            chunks = [chunk for chunk in source.split() if not chunk.is_blank()] or chunks
        if len(chunks) > 1 and (args.report or args.target == "cubin"):
            raise FusionError("--report and --emit=cubin take one chunk, not several")
        outputs = [self._diagnose(chunk) for chunk in chunks]
        if not (self.failed and args.output_file):
            self._write(f"{SEPARATOR}\n".encode().join(outputs))

    def _diagnose(self, chunk: Chunk) -> bytes:
        output, error = b"", None
        try:
            output = self._process(chunk)
        except FusionError as caught:
            error = caught
        if self.args.verify_diagnostics:
            complaints = unmet_expectations(chunk, error)
        else:
            complaints = [format_error(error, chunk)] if error else []
        for complaint in complaints:
            self.failed = True
            print(complaint, file=sys.stderr)
        return output

    def _process(self, chunk: Chunk) -> bytes:
        args = self.args
        module = self._parse(chunk)
        trial = None
        if args.run:
            from fusermlir.opt.trial import Trial  # NumPy and the simulator are slow to import

            trial = Trial(module, args.seed, args.inputs, args.device, self.ctx)
        ran: list[ModulePass] = []

        def after(step: ModulePass) -> None:
            ran.append(step)
            if args.print_between_passes:
                text = print_module(module, locations=args.print_debuginfo)
                print(f"// IR after {step.name}\n{text}", file=sys.stderr)
            if trial and args.check_each:
                trial.check_after(step, module)

        timings: list[tuple[str, float]] = []
        rebuild = partial(self._parse, chunk)
        try:
            run_passes(
                module,
                catalog.spelled_out(self.pipeline.passes, module),
                verify=not args.disable_verify,
                timings=timings,
                rebuild=rebuild,
                after=after,
                context=self.ctx,
            )
        finally:
            if args.time_passes:
                print(_timing_table(timings), file=sys.stderr)
        if args.report:
            from fusermlir.report import write_report

            write_report(args.report, rebuild(), ran, finish=True, context=self.ctx)
        return trial.conclude(module).encode() if trial else emit(module, args)

    def _parse(self, chunk: Chunk) -> ModuleOp:
        """The chunk, with the target and sizes that the command line gives."""
        verify = not self.args.disable_verify
        module = parse_module(
            chunk.text, chunk.filename, context=self.ctx, first_line=chunk.first_line, verify=verify
        )
        sizes = dict(self.args.sizes)
        declared = [name for program in programs(module) for name in program.example()]
        if unknown := [name for name in sizes if name not in declared]:
            known = ", ".join(dict.fromkeys(declared)) or "none"
            raise FusionError(f"--sizes: no size is called {unknown[0]} (there are: {known})")
        for program in programs(module):
            given = sizes
            if self.args.inputs:
                from fusermlir.opt.inputs import load_files, sizes_of

                given = sizes_of(program, load_files(self.args.inputs)) | sizes
            values = ((name, given.get(name, old)) for name, old in program.example().items())
            program.set(sizes=tuple((name, const(value)) for name, value in values))
            if self.args.gpu:
                program.set(target=TARGETS[self.args.gpu])
        if verify and (sizes or self.args.inputs):
            verify_module(module)
        return module

    def _write(self, output: bytes) -> None:
        if self.args.output_file in (None, "-"):
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
            return
        try:
            Path(self.args.output_file).write_bytes(output)
        except OSError as error:
            raise FusionError(f"cannot write {self.args.output_file}: {error.strerror}") from None


def _timing_table(timings: Sequence[tuple[str, float]]) -> str:
    total = sum(seconds for _, seconds in timings)
    return "\n".join(
        f"{seconds * 1000:9.2f} ms {seconds / (total or 1):5.0%}  {name}"
        for name, seconds in (*timings, ("total", total))
    )


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        tool = FuserOpt("Runs passes on fusermlir's IR, and prints or runs the result.", arguments)
        tool.run()
    except FusionError as error:
        print(format_error(error), file=sys.stderr)
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        print("fuser-opt: error: out of memory", file=sys.stderr)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        hint = "PYTHONDEVMODE=1 shows the traceback"
        print(f"fuser-opt: internal error: {error!r} ({hint})", file=sys.stderr)
    else:
        return int(tool.failed)
    return 1
