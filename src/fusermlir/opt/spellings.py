"""Turns what an `mlir-opt` user types into what `argparse` reads."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

from fusermlir import catalog
from fusermlir.errors import FusionError
from fusermlir.opt.options import add_arguments

_FLAG = re.compile(r"(--?)([A-Za-z][\w-]+)(?:=(.*))?", re.DOTALL)
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def respelled(arguments: Sequence[str]) -> Iterator[str]:
    """A pass as a flag becomes `--passes`, which keeps the passes in the order given."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    known = parser._option_string_actions
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            yield from (argument, *rest)
        elif not (found := _FLAG.fullmatch(argument)):
            yield argument
        else:
            dashes, name, value = found[1], found[2].replace("_", "-"), found[3]
            if f"--{name}" in known:
                yield from _option(name, value, known)
            elif catalog.find(name):
                options = (value or "").strip()
                yield f"--passes={name}" + (options if options[:1] == "{" else f"{{{options}}}")
            elif name.startswith("mlir-pass-statistics"):
                raise FusionError(
                    f"--{name} is not supported, as no pass keeps statistics: --remarks says what"
                    " each decided, and --mlir-timing what it cost"
                )
            elif dashes == "-" and argument[:2] in ("-o", "-p"):  # with its value attached
                yield argument
            else:
                close = get_close_matches(name, [*(k[2:] for k in known), *catalog.names()], 1, 0.7)
                hint = f"did you mean --{close[0]}?" if close else "see --help and --list-passes"
                raise FusionError(f"unrecognized arguments: {argument} ({hint})")


def _option(name: str, value: str | None, known: Mapping[str, argparse.Action]) -> Iterator[str]:
    action = known[f"--{name}"]
    if action.nargs == "?":  # `argparse` would take the file that follows for its value
        yield f"--{name}={value or action.const}"
    elif value is None:
        yield f"--{name}"
    elif action.nargs != 0:
        yield f"--{name}={value}"
    elif value.lower() not in _TRUTHS:
        raise FusionError(f"--{name} takes =true or =false, got {value!r}")
    elif _TRUTHS[value.lower()]:
        yield f"--{name}"
    elif f"--no-{name}" in known:
        yield f"--no-{name}"
