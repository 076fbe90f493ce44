"""The command line of `fuser-opt`, and what it does with each chunk of its input."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import IO, NoReturn

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.xdsl_opt_main import xDSLOptMain

from fusermlir.dialects import DIALECTS
from fusermlir.dialects.text import parse_module, print_module
from fusermlir.errors import FusionError
from fusermlir.opt import catalog
from fusermlir.opt.diagnostics import format_error, unmet_expectations
from fusermlir.opt.source import SEPARATOR, Chunk, read_source
from fusermlir.passes.runner import run_passes


class FuserOpt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        for dialect in DIALECTS:
            self.ctx.load_dialect(dialect)

    def register_all_frontends(self) -> None: ...

    def register_all_passes(self) -> None: ...

    def register_all_targets(self) -> None:
        self.available_targets = dict.fromkeys(("ir", "cuda"), print)

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        add = arg_parser.add_argument
        add("input_file", nargs="?")
        add("-p", "--passes", default="")
        add("--emit", dest="target", default="ir")
        for flag in (
            "split-input-file",
            "verify-diagnostics",
            "print-debuginfo",
            "disable-verify",
            "print-op-generic",
        ):
            add(f"--{flag}", action="store_true")
        arg_parser.set_defaults(
            frontend=None, allow_unregistered_dialect=False, syntax_highlight=False
        )

    def setup_pipeline(self) -> None:
        self.passes = catalog.parse_passes(self.args.passes)

    def run(self) -> int:
        source = read_source(self.args.input_file)
        status = 0
        chunks = (
            [c for c in source.split() if not c.is_blank()]
            if self.args.split_input_file
            else [source]
        )
        for number, chunk in enumerate(chunks):
            error = None
            if number:
                print(SEPARATOR)
            try:

                def parse():
                    return parse_module(chunk.text, chunk.filename, first_line=chunk.first_line)

                module = parse()
                run_passes(module, self.passes, verify=True, rebuild=parse)
                if self.args.target == "cuda":
                    from fusermlir.backend_nvptx import emit_program

                    for program in module.ops:
                        sys.stdout.write(emit_program(program))
                else:
                    sys.stdout.write(
                        print_module(
                            module,
                            locations=self.args.print_debuginfo,
                            generic=self.args.print_op_generic,
                        )
                    )
            except FusionError as caught:
                error = caught
            if self.args.verify_diagnostics:
                complaints = unmet_expectations(chunk, error)
            else:
                complaints = [format_error(error, chunk)] if error else []
            for complaint in complaints:
                print(complaint, file=sys.stderr)
                status = 1
        return status


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return FuserOpt(args=arguments).run()
    except FusionError as error:
        print(format_error(error), file=sys.stderr)
        return 1
