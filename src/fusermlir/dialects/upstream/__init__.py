"""MLIR's own dialects: xDSL's definitions, with what they lack or get wrong replaced.

Each is imported when a parser first meets one of its ops.
"""

from functools import partial
from pkgutil import resolve_name

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

# Attributes of a function, for what `sizes` and `target` say of a program.
SIZES, TARGET = "fuser.sizes", "fuser.target"
# An attribute of a module: for each program's title, the data of its last inputs.
CONSTANTS = "fuser.constants"

_DIALECTS = {
    "affine": f"{__name__}.affine:AFFINE",
    "arith": f"{__name__}.elementwise:ARITH",
    "cf": "xdsl.dialects.cf:Cf",
    "func": "xdsl.dialects.func:Func",
    "linalg": f"{__name__}.linalg:LINALG",
    "math": f"{__name__}.elementwise:MATH",
    "tensor": f"{__name__}.tensor:TENSOR",
}


def register(context: Context) -> None:
    for name, path in _DIALECTS.items():
        context.register_dialect(name, partial(resolve_name, path))


def is_borrowed(kind: type[Operation]) -> bool:
    """Whether it is of one of xDSL's other dialects, which a plugin's pass may take."""
    ours = kind.dialect_name() in (*_DIALECTS, "builtin")
    return not ours and kind.__module__.startswith("xdsl.")


def upstream_ops(module: ModuleOp) -> list[Operation]:
    """The ops at the top of `module` that are upstream MLIR, or a module that holds some."""
    return [
        op
        for op in module.regions[0].block.ops
        if op.dialect_name() in _DIALECTS or (isinstance(op, ModuleOp) and upstream_ops(op))
    ]
