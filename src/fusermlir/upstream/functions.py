"""Each function that no other calls becomes a program, with those that it calls inlined."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IndexType,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    TensorType,
)
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, BlockArgument, Operation
from xdsl.rewriter import Rewriter

from fusermlir.dialects.base import describe
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.target import Target, target_named
from fusermlir.dialects.tensor import InputOp, OutputOp, ViewOp
from fusermlir.dialects.text import verify_module
from fusermlir.dialects.upstream import CONSTANTS, SIZES, TARGET, upstream_ops
from fusermlir.errors import FusionError
from fusermlir.index import at_least, const, var
from fusermlir.upstream import constants, scalar_ops, structured, tensor_ops
from fusermlir.upstream.example import example_sizes
from fusermlir.upstream.scope import Converter, Scope, Value
from fusermlir.upstream.types import Unsupported, dtype_for, extents_of

MAX_CALL_DEPTH = 64
_CONVERTERS = (
    constants.CONVERTERS | scalar_ops.CONVERTERS | structured.CONVERTERS | tensor_ops.CONVERTERS
)
# By how many of an argument's extents are dynamic, so that a run on the simulator stays short.
_GUESSES = {1: 64, 2: 64, 3: 16, 4: 8}
_INDEX_GUESS = 2


def convert_module(module: ModuleOp) -> None:
    functions = {}
    for op in upstream_ops(module):
        if not isinstance(op, FuncOp):
            raise FusionError(
                describe(op, f"{op.name}: expected a func.func at the top of the module")
            )
        functions[op.sym_name.data] = op
    called = {op.callee.root_reference.data for op in module.walk() if isinstance(op, CallOp)}
    defined = [op for op in functions.values() if not op.is_declaration]
    roots = [op for op in defined if op.sym_name.data not in called] or defined[:1]
    public = [op for op in roots if op.sym_visibility in (None, StringAttr("public"))]
    for op in list(functions.values())[:1] if not defined else ():
        raise FusionError(describe(op, f"func.func: @{op.sym_name.data} has no body"))
    programs: dict[Operation, ProgramOp] = {}
    held: dict[str, Attribute] = {}
    for op in public or roots:
        programs[op], data = _program(op, functions)
        if data:
            held[programs[op].title.data] = ArrayAttr(data)
    if held:
        module.attributes[CONSTANTS] = DictionaryAttr(held)
    for op in list(module.ops):
        if isinstance(op, FuncOp) or (programs and op.name == "ml_program.global"):
            # To read a global is refused, so these are unused. torch-mlir leaves one for a seed.
            Rewriter.replace_op(op, [programs[op]] if op in programs else [], [])
    verify_module(module)


def size_names(function: FuncOp) -> dict[str, tuple[int, int | None]]:
    """For each size, its argument and its axis; an integer that may become an extent has none."""
    names: dict[str, tuple[int, int | None]] = {}
    for argument in function.args if not function.is_declaration else ():
        shape = argument.type.get_shape() if isinstance(argument.type, TensorType) else ()
        axes = [axis for axis, extent in enumerate(shape) if extent < 0]
        names |= {f"arg{argument.index}_{axis}": (argument.index, axis) for axis in axes}
        casts = any(use.operation.name == "arith.index_cast" for use in argument.uses)
        if isinstance(argument.type, IndexType) or (
            casts and not isinstance(argument.type, TensorType)
        ):
            names[f"arg{argument.index}"] = (argument.index, None)
    return names


def _program(function: FuncOp, functions: dict[str, FuncOp]) -> tuple[ProgramOp, list[Attribute]]:
    """Also gives the data of the inputs that follow the function's own."""
    title = re.sub(r"^(?=\d|$)|\W", "_", function.sym_name.data, flags=re.ASCII)
    program = ProgramOp.make(location=function.location, title=title)
    call: Converter = partial(_call, functions=functions, active=[])
    scope = Scope(program, len(function.args), _CONVERTERS | {"func.call": call})
    names = size_names(function)
    with scope.at(function):
        arguments = [_input(scope, argument, names) for argument in function.args]
        results = _body(scope, function, arguments)
        with scope.at(function.body.block.last_op or function):
            _return(scope, results)
        scope.close()
        _erase_unused(program)
        sizes = example_sizes(program, _guesses(names), _given_sizes(function, names))
        program.set(sizes=tuple((name, const(value)) for name, value in sizes.items()))
        if (target := function.attributes.get(TARGET)) is not None:
            program.set(target=_target(target))
    return program, list(scope.held)


def _target(name: Attribute) -> Target:
    try:
        return target_named(name.data if isinstance(name, StringAttr) else str(name))
    except FusionError as error:
        raise Unsupported(f"{TARGET}: {error}") from None


def _input(
    scope: Scope, argument: BlockArgument, names: dict[str, tuple[int, int | None]]
) -> Value:
    name, extents = f"arg{argument.index}", extents_of(argument.type)
    shape = [var(f"{name}_{axis}") if n is None else const(n) for axis, n in enumerate(extents)]
    scope.facts = scope.facts.assume(*(at_least(n, 0) for n in shape if n.terms))
    dtype, size = dtype_for(argument.type), var(name) if name in names else None
    is_scalar = not isinstance(argument.type, TensorType)
    made = scope.build.make(
        InputOp, (), shape, dtype, position=argument.index, scalar=is_scalar, equals=size
    )
    return Value(made, size)


def _body(scope: Scope, function: FuncOp, arguments: Sequence[Value]) -> list[Value]:
    blocks = function.body.blocks
    for argument, value in zip(blocks[0].args, arguments, strict=True):
        scope.define(argument, value)
    *ops, end = blocks[0].ops or [function]
    scope.convert(ops)
    if end.name != "func.return" or len(blocks) > 1:
        with scope.at(end):
            raise Unsupported("a function must be one block, which ends in func.return")
    return [scope[operand] for operand in end.operands]


def _call(
    scope: Scope, op: Operation, functions: dict[str, FuncOp], active: list[FuncOp]
) -> list[Value]:
    assert isinstance(op, CallOp)
    callee = functions.get(name := op.callee.root_reference.data)
    if callee is None or callee.is_declaration:
        raise Unsupported(f"@{name} has no body here")
    if callee in active or len(active) >= MAX_CALL_DEPTH:
        raise Unsupported(f"@{name} calls itself, or calls nest more than {MAX_CALL_DEPTH} deep")
    active.append(callee)
    results = _body(scope, callee, [scope[operand] for operand in op.operands])
    active.pop()
    return results


def _return(scope: Scope, results: Sequence[Value]) -> None:
    """MLIR's tensors are values: each result is dense, and shares memory with nothing."""
    build, bases = scope.build, set()
    for result in results:
        base = tensor = scope.checked(result.tensor, scope.checks)
        while isinstance(base.owner, ViewOp):
            base = base.owner.source
        if isinstance(base.owner, InputOp) or base in bases:
            tensor = build.copy(tensor)
        bases.add(base)
        order = tuple(range(len(result.shape)))
        build.insert(OutputOp.make([tensor], order=order or None))


def _erase_unused(program: ProgramOp) -> None:
    for op in reversed(list(program.block.ops)):
        if op.results and not isinstance(op, InputOp) and not any(v.first_use for v in op.results):
            Rewriter.erase_op(op)


def _guesses(names: dict[str, tuple[int, int | None]]) -> dict[str, int]:
    arguments = [argument for argument, _ in names.values()]
    extent = _GUESSES.get(max(map(arguments.count, arguments), default=1), 4)
    return {name: _INDEX_GUESS if axis is None else extent for name, (_, axis) in names.items()}


def _given_sizes(function: FuncOp, names: dict[str, tuple[int, int | None]]) -> dict[str, int]:
    stated, sizes = function.attributes.get(SIZES, DictionaryAttr({})), {}
    if not isinstance(stated, DictionaryAttr):
        raise Unsupported(f"{SIZES} must be a dictionary, got {stated}")
    for name, value in stated.data.items():
        if name not in names or not isinstance(value, IntegerAttr):
            known = ", ".join(names) or "none"
            raise Unsupported(
                f"{SIZES} gives integers to its sizes ({known}), got {name} = {value}"
            )
        sizes[name] = value.value.data
    return sizes
