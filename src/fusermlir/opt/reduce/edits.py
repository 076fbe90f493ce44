"""The ways to make IR smaller, in families, the boldest first.

A family looks at a module and yields edits. Each is then made to a copy, which may not verify.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult
from xdsl.traits import IsTerminator

from fusermlir.dialects import host, iter_domain, statements, tensor
from fusermlir.dialects.attributes import Conditions, Plain
from fusermlir.dialects.base import Op
from fusermlir.index import ZERO, Expr, const
from fusermlir.opt.reduce import surgery

Copies: TypeAlias = Mapping[Operation, Operation]  # from each op to the copy's
Edit: TypeAlias = Callable[[Copies], None]
Family: TypeAlias = Callable[[ModuleOp], Iterator[Edit]]


def _tidily(change: Callable[..., object], *ops: Operation) -> Edit:
    """`change` on the copies of `ops`, and then what it leaves unused is dropped.

    What was unused before stays, since that may be the interesting op.
    """

    def edit(copies: Copies) -> None:
        module = copies[ops[0]].get_toplevel_object()
        assert isinstance(module, ModuleOp)
        unused = set(_unused(module))
        change(*(copies[op] for op in ops))
        surgery.tidy(module, keep=unused)

    return edit


def _unused(module: ModuleOp) -> list[Operation]:
    return [op for op in module.walk() if op.results and not any(v.first_use for v in op.results)]


def _runs(ops: Sequence[Operation]) -> Iterator[Sequence[Operation]]:
    """Halves, then quarters, down to single ops. Later ones come first, having fewer users."""
    for halvings in range(1, len(ops).bit_length() + 1):
        length = -(-len(ops) >> halvings)
        for start in reversed(range(0, len(ops), length)):
            yield ops[start : start + length]


def _is_end(op: Operation) -> bool:
    return isinstance(op, host.ReturnOp) or op.has_trait(IsTerminator, value_if_unregistered=False)


def _fewer_effects(module: ModuleOp) -> Iterator[Edit]:
    """Programs, kernels, outputs, loops and stores, outermost first."""
    parents: list[Operation] = [module]
    while parents:
        inside = [op for p in parents for r in p.regions for b in r.blocks for op in b.ops]
        for run in _runs([op for op in inside if not op.results and not _is_end(op)]):
            yield _tidily(surgery.erase_with_users, *run)
        parents = [op for op in inside if op.regions]


def _shorter_lists(module: ModuleOp) -> Iterator[Edit]:
    """One result, one axis of a nest, or one of a kernel's private buffers, fewer."""
    for op in module.body.walk():
        if surgery.returns(op) or isinstance(op, iter_domain.NestOp | host.Kernel):
            for number in range(len(op.operands)):
                yield _tidily(partial(surgery.drop_operand, number=number), op)


def _earlier_results(module: ModuleOp) -> Iterator[Edit]:
    """Return a value from half way, say."""
    for end in filter(surgery.returns, module.body.walk()):
        if len(end.operands) == 1 and not isinstance(end, host.ReturnOp):
            for op in _bisected(_producers(end)):
                yield _tidily(surgery.return_instead, end, op)


def _producers(op: Operation) -> list[Operation]:
    """The ops of its block that `op` depends on, in order."""
    needed, earlier = {op}, []
    current: Operation | None = op
    while current is not None:
        if current in needed:
            earlier.append(current)
            used = (value for inner in current.walk() for value in inner.operands)
            needed.update(value.op for value in used if isinstance(value, OpResult))
        current = current.prev_op
    return earlier[:0:-1]


def _bisected(ops: Sequence[Operation]) -> list[Operation]:
    """The middle one, then the quarters, and so on."""
    return [ops[n - 1] for n in sorted(range(1, len(ops) + 1), key=lambda n: -(n & -n))]


def _valued(module: ModuleOp) -> list[Operation]:
    return _bisected([op for op in module.walk() if any(v.first_use for v in op.results)])


def _fresh_values(module: ModuleOp) -> Iterator[Edit]:
    """An input or a constant in place of all that computes a value."""
    for op in _valued(module):
        if op.operands:
            yield _tidily(surgery.replace_by_sources, op)


def _bypasses(module: ModuleOp) -> Iterator[Edit]:
    """A value's users read something earlier of the same type."""

    def forward(op: Operation, number: int) -> None:
        op.results[0].replace_all_uses_with(op.operands[number])

    def reuse(op: Operation, earlier: Operation) -> None:
        op.results[0].replace_all_uses_with(earlier.results[0])

    for op in _valued(module):
        wanted = op.results[0].type
        assert op.parent is not None
        first = next(each for each in op.parent.ops if wanted in each.result_types[:1])
        if first is not op:
            yield _tidily(reuse, op, first)
        for number, operand in enumerate(op.operands):
            if operand.type == wanted:
                yield _tidily(partial(forward, number=number), op)


def _flatter(module: ModuleOp) -> Iterator[Edit]:
    """A loop's first iteration, one side of a branch, or a name's value where it is used."""
    for op in module.walk():
        if isinstance(op, statements.For):
            yield _tidily(partial(surgery.dissolve, values={op.variable.data: op.start.data}), op)
        elif isinstance(op, statements.If):
            yield from (_tidily(partial(surgery.dissolve, region=side), op) for side in (0, 1))
        elif isinstance(op, statements.Let):
            for value in (ZERO, op.value.data):
                yield _tidily(partial(surgery.dissolve, values={op.variable.data: value}), op)


def _fewer_unused(module: ModuleOp) -> Iterator[Edit]:
    yield _tidily(lambda _: None, module)
    for run in _runs(_unused(module)):
        yield _tidily(surgery.erase_with_users, *run)


def _peeled(module: ModuleOp) -> Iterator[Edit]:
    """Drop a last op, such as a store, and keep what it read."""

    def edit(copies: Copies, op: Operation) -> None:
        surgery.erase_with_users(copies[op])

    for op in module.walk():
        if op.operands and not any(v.first_use for v in op.results) and not _is_end(op):
            yield partial(edit, op=op)


def _plainer(module: ModuleOp) -> Iterator[Edit]:
    """Properties at their defaults, and fewer conditions."""

    def edit(copies: Copies, op: Op, name: str, value: object) -> None:
        copy = copies[op]
        assert isinstance(copy, Op)
        copy.set(**{name: value})

    for op in module.walk():
        if not isinstance(op, Op):
            continue
        for name, attribute in op.properties.items():
            default = op.get_irdl_definition().properties[name].default_value
            if attribute != default:
                plain = default.data if isinstance(default, Plain) else None
                yield partial(edit, op=op, name=name, value=plain)
            if isinstance(attribute, Conditions) and len(guard := attribute.data) > 1:
                for n in range(len(guard)):
                    yield partial(edit, op=op, name=name, value=guard[:n] + guard[n + 1 :])


def _smaller(module: ModuleOp) -> Iterator[Edit]:
    """An extent, or the example of a size, becomes smaller wherever it stands."""

    def edit(copies: Copies, old: Expr, new: Expr) -> None:
        surgery.rewrite_all(copies[module], lambda expr: new if expr is old else expr)

    found: set[Expr] = set()
    for op in module.walk():
        if isinstance(op, host.ProgramOp):
            found.update(value for _, value in op.sizes.data)
        elif isinstance(op, statements.For):
            found.add(op.extent.data)
        elif isinstance(op, tensor.TensorOp | host.InputOp | host.AllocOp):
            found.update(n for t in op.result_types if isinstance(t, Plain) for n in t.mentions())
    for old in sorted((n for n in found if not n.terms), key=lambda n: -n.offset):
        for new in dict.fromkeys((2, 8, old.offset // 2)):
            if 1 < new < old.offset:
                yield partial(edit, old=old, new=const(new))


FAMILIES: tuple[Family, ...] = (
    *(_fewer_unused, _fewer_effects, _shorter_lists, _earlier_results, _fresh_values, _bypasses),
    *(_flatter, _plainer, _smaller, _peeled),
)
