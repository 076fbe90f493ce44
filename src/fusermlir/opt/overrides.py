"""`--target`, `--sizes` and the shapes of `--input`, which replace what the file says."""

from __future__ import annotations

from argparse import Namespace

from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Operation

from fusermlir.dialects.host import programs
from fusermlir.dialects.upstream import SIZES, TARGET, upstream_ops
from fusermlir.errors import FusionError
from fusermlir.index import const


def override(module: ModuleOp, args: Namespace) -> None:
    sizes = dict(args.sizes)
    declared = [name for program in programs(module) for name in program.example()]
    for function in upstream_ops(module):
        declared += _override_function(function, args)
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


def _override_function(function: Operation, args: Namespace) -> list[str]:
    """Leaves attributes for the conversion to read, and gives the names of the sizes."""
    from xdsl.dialects.func import FuncOp

    from fusermlir.upstream.functions import size_names

    if not isinstance(function, FuncOp):
        return []
    names, given = size_names(function), {}
    if args.inputs:
        from fusermlir.opt.inputs import load_files

        files = load_files(args.inputs)
        for name, (position, axis) in names.items():
            if (array := files.get(position)) is None:
                continue
            if axis is not None and axis < array.ndim:
                given[name] = array.shape[axis]
            elif axis is None and array.ndim == 0 and array.dtype.kind in "iu":
                given[name] = int(array)
    given |= {name: value for name, value in args.sizes if name in names}
    if given:
        stated = function.attributes.get(SIZES)
        sizes = dict(stated.data) if isinstance(stated, DictionaryAttr) else {}
        sizes |= {name: IntegerAttr(value, i64) for name, value in given.items()}
        function.attributes[SIZES] = DictionaryAttr(sizes)
    if args.gpu:
        function.attributes[TARGET] = StringAttr(args.gpu.name)
    return list(names)
