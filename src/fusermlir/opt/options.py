"""The command line of `fuser-opt`."""

from __future__ import annotations

import argparse
from typing import NoReturn

from fusermlir.dialects.target import TARGETS
from fusermlir.errors import FusionError

OUTPUTS = ("ir", "cuda", "ptx", "cubin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prog = "fuser-opt"
    parser.usage = "%(prog)s [FILE] [-p PASSES] [options]"
    parser.allow_abbrev = False
    parser.error = _refuse  # type: ignore[method-assign]
    # xDSL's driver reads these, which we do not offer.
    parser.set_defaults(frontend=None, syntax_highlight=False)

    add = parser.add_argument
    add("input_file", nargs="?", metavar="FILE", help="the IR (default: standard input)")
    add("-o", "--output-file", metavar="FILE", help="where to write (default: standard output)")
    add("-p", "--passes", default="", help="a,b{option=1}; fuser-pipeline is all that remain")
    add("--list-passes", action="store_true", help="list the passes and their options")
    add("--emit", dest="target", choices=OUTPUTS, default="ir", help="what to write (default: ir)")
    add("--target", dest="gpu", choices=TARGETS, help="compile for this GPU, not the file's")
    add("--sizes", metavar="NAME=N,...", type=_sizes, action="extend", default=[],
        help="compile for these sizes, not the file's")  # fmt: skip
    add("--version", action="store_true", help="print the version")

    add = parser.add_argument_group("running").add_argument
    add("--run", action="store_true", help="finish the pipeline, run, and check or print results")
    add("--check-each", action="store_true", help="name the first pass that changes the result")
    add("--seed", type=_natural, default=0, help="of the random inputs (default: 0)")
    add("--input", dest="inputs", metavar="[N=]FILE.npy", action="append", default=[],
        help="the next input, or input N, in place of a random one")  # fmt: skip
    add("--device", choices=("sim", "cuda"), default="sim", help="where to run (default: sim)")

    add = parser.add_argument_group("looking inside").add_argument
    add("--report", metavar="FILE.html", help="finish the pipeline and explain it on one page")
    add("--time-passes", action="store_true", help="print each pass's time on standard error")
    add("--print-between-passes", action="store_true", help="print IR on standard error")
    add("--print-debuginfo", action="store_true", help="print each op's source location")
    add("--print-op-generic", action="store_true", help="print ops in MLIR's generic form")
    add("--line-info", action="store_true", help="tie CUDA, PTX and CUBIN to source lines")

    add = parser.add_argument_group("testing").add_argument
    add("--split-input-file", action="store_true", help="treat parts between // ----- apart")
    add("--verify-diagnostics", action="store_true", help="enforce expected-error comments")
    add("--disable-verify", action="store_true", help="verify neither the input nor after passes")
    add("--allow-unregistered-dialect", action="store_true", help="accept unknown generic ops")


def _refuse(message: str) -> NoReturn:
    raise FusionError(f"{message} (see --help)")


def _natural(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or len(text) > 18:
        raise argparse.ArgumentTypeError(f"expected a whole number below 10^18, got {text!r}")
    return int(text)


def _sizes(text: str) -> list[tuple[str, int]]:
    sizes = []
    for item in text.split(","):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not name:
            raise argparse.ArgumentTypeError(f"expected NAME=N, got {item!r}")
        sizes.append((name, -_natural(value[1:]) if value[:1] == "-" else _natural(value)))
    return sizes
