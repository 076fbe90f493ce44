"""`fuser-opt` from its command line to its output and exit status."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from xdsl.passes import PassPipeline
from xdsl.xdsl_opt_main import xDSLOptMain

from fusermlir import catalog
from fusermlir.dialects.text import make_context
from fusermlir.errors import FusionError
from fusermlir.opt import diagnostics, options
from fusermlir.opt.job import Job
from fusermlir.opt.snapshots import Snapshots
from fusermlir.opt.source import Chunk, read_source
from fusermlir.opt.spellings import respelled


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
        args = self.args
        steps = (step for text in args.passes for step in catalog.parse_passes(text))
        self.pipeline = PassPipeline(tuple(steps))
        for name in (*args.mlir_print_ir_before, *args.mlir_print_ir_after):
            catalog.pass_named(name)

    def run(self) -> None:
        args = self.args
        if args.version:
            return self._write(f"fuser-opt {version('fusermlir')}\n".encode())
        if args.list_passes:
            return self._write(catalog.list_passes().encode())
        if args.show_dialects:
            (context := make_context()).register_plugins()
            names = ",".join(sorted(context.registered_dialect_names))
            return self._write(f"Available Dialects: {names}\n".encode())
        args.run |= args.check_each
        if args.inputs and not args.run:
            raise FusionError("--input needs --run")
        if args.reduce is not None and (args.run or args.target != "ir"):
            raise FusionError("--reduce writes IR: --run and --emit belong in its command")
        source = read_source(args.input_file)
        chunks = [source]
        if args.split_input_file:
            parts = source.split(args.split_input_file)
            chunks = [chunk for chunk in parts if not chunk.is_blank()] or chunks
        if len(chunks) > 1 and (args.report or args.target == "cubin"):
            raise FusionError("--report and --emit=cubin take one chunk, not several")
        snapshots = Snapshots(args)
        outputs = [self._diagnose(chunk, snapshots) for chunk in chunks]
        if not (self.failed and args.output_file):
            self._write(f"{args.output_split_marker}\n".encode().join(outputs))

    def _diagnose(self, chunk: Chunk, snapshots: Snapshots) -> bytes:
        args, job = self.args, Job(chunk, self.args, self.ctx, snapshots)
        output, errors = b"", []
        try:
            output = job.run(self.pipeline.passes)
        except FusionError as error:
            errors.append(diagnostics.from_error(error, chunk))
        complaints = list(map(str, errors))
        if args.verify_diagnostics:
            strict = ["error", "remark"] if args.remarks else ["error"]
            if args.verify_diagnostics == "only-expected":
                strict = []
            complaints = diagnostics.check(chunk, [*job.remarks, *errors], strict)
        for complaint in complaints:
            self.failed = True
            print(complaint, file=sys.stderr)
        return output

    def _write(self, output: bytes) -> None:
        if self.args.output_file in (None, "-"):
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
            return
        try:
            Path(self.args.output_file).write_bytes(output)
        except OSError as error:
            raise FusionError(f"cannot write {self.args.output_file}: {error.strerror}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        given = list(respelled(sys.argv[1:] if arguments is None else arguments))
        tool = FuserOpt("Runs passes on fusermlir's IR, and prints or runs the result.", given)
        tool.run()
    except FusionError as error:
        print(diagnostics.from_error(error), file=sys.stderr)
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
