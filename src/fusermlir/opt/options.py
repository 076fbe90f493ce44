"""The command line of `fuser-opt`."""

from __future__ import annotations

import argparse
from typing import NoReturn

from fusermlir.analysis.products import MAKERS
from fusermlir.dialects.target import Target, target_named
from fusermlir.errors import FusionError
from fusermlir.opt.source import SEPARATOR
from fusermlir.passes.base import LEVELS

OUTPUTS = ("ir", "cuda", "ptx", "cubin")

# Each asks for what `fuser-opt` does anyway.
_NEEDLESS = (
    *("--mlir-print-ir-module-scope", "--mlir-print-local-scope", "--mlir-disable-threading"),
    *("--mlir-print-assume-verified", "--mlir-pretty-debuginfo", "--mlir-print-op-on-diagnostic"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prog = "fuser-opt"
    parser.usage = "%(prog)s [FILE] [-p PASSES] [--PASS[=OPTIONS] ...] [options]"
    parser.epilog = "As in mlir-opt, one dash will do, and a switch also takes =true or =false."
    parser.allow_abbrev = False
    parser.error = _refuse  # type: ignore[method-assign]
    # xDSL's driver reads these. We offer neither of the first two, and skip verifying ourselves.
    parser.set_defaults(frontend=None, syntax_highlight=False, disable_verify=False)
    _add_compiling(parser)
    _add_running(parser)
    _add_looking_inside(parser)
    _add_testing(parser)
    parser.add_argument(*_NEEDLESS, action="store_true", help=argparse.SUPPRESS)


# fmt: off
def _add_compiling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input_file", nargs="?", metavar="FILE", help="the IR (default: standard input)")
    add("-o", "--output-file", metavar="FILE", help="where to write (default: standard output)")
    add("-p", "--passes", "--pass-pipeline", action="append", default=[],
        help="a,b{option=1} or builtin.module(a,b); fuser-pipeline is all that remain")
    add("--stop-at", metavar="LEVEL", type=_level,
        help=f"go on with the pipeline as far as one of {', '.join(LEVELS)}")
    add("--tune", action="store_true",
        help="time the schedulers' best candidates on the GPU, and take the fastest")
    add("--products", choices=MAKERS,
        help="generate matrix products, or call a library (default: ask the cost model)")
    add("--attention", choices=MAKERS, help="the same, for attention")
    add("--emit", dest="target", choices=OUTPUTS, default="ir", help="what to write (default: ir)")
    add("--target", dest="gpu", type=_target, metavar="sm_N",
        help="compile for this GPU, not the file's")
    add("--sizes", metavar="NAME=N,...", type=_sizes, action="extend", default=[],
        help="compile for these sizes, not the file's")
    add("--list-passes", action="store_true", help="list the passes and their options")
    add("--show-dialects", action="store_true", help="list the dialects")
    add("--version", action="store_true", help="print the version")


def _add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--run", action="store_true", help="finish the pipeline, run, and check or print results")
    add("--check-each", action="store_true", help="name the first pass that changes the result")
    add("--seed", type=_natural, default=0, help="of the random inputs (default: 0)")
    add("--input", dest="inputs", metavar="[N=]FILE.npy", action="append", default=[],
        help="the next input, or input N, in place of a random one")
    add("--device", choices=("sim", "cuda"), default="sim", help="where to run (default: sim)")


def _add_looking_inside(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("looking inside").add_argument
    add("--remarks", action="store_true", help="say why each decision fell as it did")
    add("--report", metavar="FILE.html", help="finish the pipeline and explain it on one page")
    for when in ("before", "after"):
        add(f"--mlir-print-ir-{when}", metavar="PASS,...", type=_names, action="extend", default=[],
            help=f"print the IR {when} these passes, on standard error")
        add(f"--mlir-print-ir-{when}-all", action="store_true", help=f"... {when} every pass")
    add("--mlir-print-ir-after-change", action="store_true", help="... only if it changed")
    add("--mlir-print-ir-after-failure", action="store_true", help="... only if the pass failed")
    add("--mlir-print-ir-tree-dir", metavar="FOLDER", help="... into a file for each")
    add("--print-between-passes", action="store_true", help="the IR after each, as xdsl-opt does")
    add("--mlir-print-debuginfo", "--print-debuginfo", dest="print_debuginfo", action="store_true",
        help="print each op's source location")
    add("--mlir-print-op-generic", "--print-op-generic", dest="print_op_generic",
        action="store_true", help="print ops in MLIR's generic form")
    add("--mlir-elide-elementsattrs-if-larger", dest="most_elements", metavar="N", type=_natural,
        help="leave out the data of larger constants")
    add("--dump-pass-pipeline", action="store_true", help="print the passes that will run")
    add("--mlir-timing", action="store_true", help="print MLIR's report of where the time went")
    add("--mlir-timing-display", choices=("tree", "list"), help="... in order, or longest first")
    add("--mlir-output-format", choices=("text", "json"), help="... as a table, or as JSON")
    add("--time-passes", action="store_true", help="print each pass's time on standard error")
    add("--line-info", action="store_true", help="tie CUDA, PTX and CUBIN to source lines")


def _add_testing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("testing").add_argument
    add("--reduce", metavar="COMMAND", help="shrink the IR while COMMAND, given a file, exits 0")
    add("--split-input-file", nargs="?", metavar="=MARKER", const=SEPARATOR,
        help=f"treat the parts between {SEPARATOR} lines apart")
    add("--output-split-marker", metavar="MARKER", default=SEPARATOR, help="... and join them so")
    add("--verify-diagnostics", nargs="?", metavar="=only-expected", const="all",
        choices=("all", "only-expected"), help="enforce expected-error comments and their kin")
    add("--verify-each", action=argparse.BooleanOptionalAction, default=True,
        help="verify the IR after each pass, which is the default")
    add("--verify-roundtrip", action="store_true", help="check that the IR prints and parses back")
    add("--disable-verify", dest="verify", action="store_false",
        help="verify neither the input nor after passes")
    add("--allow-unregistered-dialect", action="store_true", help="accept unknown generic ops")
# fmt: on


def _refuse(message: str) -> NoReturn:
    raise FusionError(f"{message} (see --help)")


def _natural(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or len(text) > 18:
        raise argparse.ArgumentTypeError(f"expected a whole number below 10^18, got {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _level(text: str) -> str:
    for level, dialect in LEVELS.items():
        if text in (level, dialect):
            return level
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(LEVELS)}, got {text!r}")


def _target(text: str) -> Target:
    try:
        return target_named(text)
    except FusionError as error:
        raise argparse.ArgumentTypeError(f"invalid choice: {error}") from None


def _sizes(text: str) -> list[tuple[str, int]]:
    sizes = []
    for item in text.split(","):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not name:
            raise argparse.ArgumentTypeError(f"expected NAME=N, got {item!r}")
        sizes.append((name, -_natural(value[1:]) if value[:1] == "-" else _natural(value)))
    return sizes
