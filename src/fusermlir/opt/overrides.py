"""`--target`, `--sizes` and the shapes of `--input`, which replace what the file says."""

from __future__ import annotations

from argparse import Namespace

from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects.host import programs
from fusermlir.errors import FusionError
from fusermlir.index import const


def override(module: ModuleOp, args: Namespace) -> None:
    sizes = dict(args.sizes)
    declared = [name for program in programs(module) for name in program.example()]
    if unknown := [name for name in sizes if name not in declared]:
        known = ", ".join(dict.fromkeys(declared)) or "none"
        raise FusionError(f"--sizes: no size is called {unknown[0]} (there are: {known})")
    for program in programs(module):
        given = sizes
        if args.inputs:
            from fusermlir.opt.inputs import load_files, sizes_of

            given = sizes_of(program, load_files(args.inputs)) | sizes
        values = ((name, given.get(name, old)) for name, old in program.example().items())
        program.set(sizes=tuple((name, const(value)) for name, value in values))
        if args.gpu:
            program.set(target=args.gpu)
