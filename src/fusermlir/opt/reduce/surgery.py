"""Changes to IR of any level that keep its values defined, whatever they do to its meaning."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusermlir.dialects import host, iter_domain, scalar, tensor
from fusermlir.dialects.attributes import Int, Plain
from fusermlir.dialects.base import Op
from fusermlir.dialects.types import BufferType, ScalarType, TensorType
from fusermlir.index import Expr, const


def returns(op: Operation) -> bool:
    return isinstance(op, host.ReturnOp | tensor.OutputOp) or op.name == "func.return"


def erase_with_users(*ops: Operation) -> None:
    pending = list(ops)
    while pending:
        op = pending.pop()
        if op.parent is None:
            continue
        for use in [use for result in op.results for use in result.uses]:
            user = use.operation
            if returns(user) and not isinstance(user, tensor.OutputOp):
                user.operands = [value for value in user.operands if value.owner is not op]
            else:
                pending.append(user)
        Rewriter.erase_op(op, safe_erase=False)


def drop_operand(op: Operation, number: int) -> None:
    op.operands = [value for n, value in enumerate(op.operands) if n != number]


def return_instead(end: Operation, producer: Operation) -> None:
    end.operands = producer.results[:1]
    end.properties.pop("order", None)


def replace_by_sources(op: Operation) -> None:
    for result in op.results:
        if result.first_use is not None:
            result.replace_all_uses_with(_source(result, op))


def _source(like: SSAValue, before: Operation) -> SSAValue:
    """A value of the same type that depends on nothing, or else `like` itself."""
    parent, types = before.parent_op(), [like.type]
    assert parent is not None and before.parent is not None
    made: Op
    if parent.name == "func.func":
        return before.parent.insert_arg(like.type, len(before.parent.args))
    if isinstance(parent, host.ProgramOp) and isinstance(like.type, TensorType | BufferType):
        kind = tensor.InputOp if isinstance(like.type, TensorType) else host.InputOp
        made = kind.make((), types, position=len(_inputs(parent)))
    elif isinstance(like.type, TensorType):
        made = tensor.ConstantOp.make((), types, value=1)
    elif isinstance(like.type, ScalarType):
        inside = isinstance(parent, iter_domain.KernelOp)
        made = (iter_domain.ConstantOp if inside else scalar.ConstantOp).make((), types, value=1)
    else:
        return like
    made.location, made.results[0].name_hint = before.location, like.name_hint
    before.parent.insert_op_before(made, before)
    return made.results[0]


def dissolve(op: Operation, region: int = 0, values: Mapping[str, Expr] | None = None) -> None:
    """Put one of its regions, if it has any, where `op` is. `values` replace the names it bound."""
    scope = [op]
    while not op.regions and (following := scope[-1].next_op) is not None:
        scope.append(following)
    for each in scope:
        rewrite_all(each, lambda expr: expr.substitute(values or {}))
    if op.regions:
        block = op.regions[region].block
        if op.results and (end := block.last_op) is not None:
            for result, value in zip(op.results, end.operands, strict=True):
                result.replace_all_uses_with(value)
            Rewriter.erase_op(end)
        Rewriter.inline_block(block, InsertPoint.before(op))
    Rewriter.erase_op(op)


def rewrite_all(root: Operation, rewrite: Callable[[Expr], Expr]) -> None:
    """Each index expression in the properties and types of `root` and of all that it holds."""
    for op in root.walk():
        if isinstance(op, Op):
            op.rewrite_expressions(rewrite)
        for result in op.results:
            old = result.type
            if isinstance(old, Plain) and (data := old.rewritten(rewrite)) != old.data:
                Rewriter.replace_value_with_new_type(result, type(old)(data))


def tidy(module: ModuleOp, keep: Container[Operation]) -> None:
    """Drop what nothing reads: values, inputs, arguments and sizes."""
    named: set[str] = set()  # an axis is also read by its name
    for op in list(module.body.walk(reverse=True, region_first=True)):
        read = any(value.first_use or value.name_hint in named for value in op.results)
        if op.results and not read and op not in keep:
            Rewriter.erase_op(op)
        elif isinstance(op, host.ProgramOp):
            _tidy_program(op)
        elif op.name == "func.func" and op.regions[0].blocks:
            _tidy_function(op, op.regions[0].block)
        elif isinstance(op, host.Kernel):
            named.clear()
        elif isinstance(op, Op):
            named |= op.variables()


def _inputs(program: host.ProgramOp) -> list[Operation]:
    return [op for op in program.block.ops if isinstance(op, tensor.InputOp | host.InputOp)]


def _tidy_program(program: host.ProgramOp) -> None:
    for position, op in enumerate(_inputs(program)):
        op.properties["position"] = Int(position)
    attributes = (
        each for op in program.body.walk() for each in (*op.properties.values(), *op.result_types)
    )
    mentioned = (n for each in attributes if isinstance(each, Plain) for n in each.mentions())
    used = frozenset[str]().union(*(expr.variables for expr in mentioned))
    program.set(
        sizes=tuple((name, const(n)) for name, n in program.example().items() if name in used),
        assumed=tuple(each for each in program.assumed.data if each.variables <= used),
    )


def _tidy_function(function: Operation, body: Block) -> None:
    for argument in reversed(body.args):
        if argument.first_use is None:
            body.erase_arg(argument)
    results = body.last_op.operand_types if body.last_op else ()
    signature = FunctionType.from_lists(body.arg_types, results)
    if signature != function.properties["function_type"]:
        function.properties["function_type"] = signature
        for name in ("arg_attrs", "res_attrs"):
            function.properties.pop(name, None)
