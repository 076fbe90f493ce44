"""`--emit`: a module as IR, CUDA, PTX or a CUBIN."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    DictionaryAttr,
    ModuleOp,
)
from xdsl.ir import Attribute

from fusermlir.analysis.names import Names
from fusermlir.dialects import gpu
from fusermlir.dialects.host import ProgramOp, programs
from fusermlir.dialects.text import print_module
from fusermlir.dialects.upstream import upstream_ops
from fusermlir.errors import FusionError
from fusermlir.passes.base import LEVELS, kernels, level_of, refuse_foreign


def printed(module: ModuleOp, args: Namespace) -> str:
    if args.most_elements is not None:
        module = module.clone()
        for op in module.walk():
            for fields in (op.properties, op.attributes):
                fields |= {name: _elided(each, args.most_elements) for name, each in fields.items()}
    return print_module(module, locations=args.print_debuginfo, generic=args.print_op_generic)


def _elided(value: Attribute, most: int) -> Attribute:
    if isinstance(value, DenseIntOrFPElementsAttr) and len(value) > most:
        return DenseResourceAttr.from_params("__elided__", value.type)
    if isinstance(value, ArrayAttr):
        return ArrayAttr(_elided(each, most) for each in value)
    if isinstance(value, DictionaryAttr):
        return DictionaryAttr({name: _elided(each, most) for name, each in value.data.items()})
    return value


def emit(module: ModuleOp, args: Namespace) -> bytes:
    if args.target == "ir":
        return printed(module, args).encode()
    if upstream_ops(module):
        raise FusionError(f"--emit={args.target} needs the gpu level: add -p fuser-pipeline")
    found = list(programs(module))
    if not found or (args.target == "cubin" and len(found) > 1):
        raise FusionError(f"--emit={args.target} needs one fuser.program, got {len(found)}")
    return b"".join(_compiled(program, args.target, args.line_info) for program in found)


def _compiled(program: ProgramOp, kind: str, line_info: bool) -> bytes:
    from fusermlir.backend_nvptx import compile_cuda, emit_cuda, emit_program
    from fusermlir.backend_nvptx.spills import assemble

    refuse_foreign(program.walk(), f"--emit={kind}")
    if (level := level_of(program)) not in (None, "gpu"):
        raise FusionError(
            f"--emit={kind} needs the gpu level, but {program.title.data} is at the {level} level "
            f"({LEVELS[str(level)]}): add -p fuser-pipeline"
        )
    with suppress(FusionError):  # as the runtime does. The CUDA needs no NVRTC
        for kernel in kernels(program, gpu.KernelOp):
            assemble(kernel)
    if kind == "cuda" and not line_info:
        return emit_program(program).encode()
    if kind != "cuda":  # one binary holds them all
        names = Names()
        for kernel in kernels(program, gpu.KernelOp):
            kernel.set(title=names.fresh(kernel.title.data))
    units = [emit_cuda(kernel, line_info=line_info) for kernel in kernels(program, gpu.KernelOp)]
    if kind == "cuda":
        return "\n".join(units).encode()
    # Each kernel's text defines the helpers that it uses.
    source = "".join(f"namespace unit{n} {{\n{unit}}}\n" for n, unit in enumerate(units))
    binary = compile_cuda(source, program.target.data.arch, line_info=line_info)
    return binary.cubin if kind == "cubin" else binary.ptx.encode()
