"""Converts the `plan` option, the `repr` of some named tuples, to `fschedule` ops."""

import ast
from functools import cache
from typing import Any

from xdsl.ir import Region

from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import UNKNOWN
from fusermlir.dialects.schedule import MatchOp
from fusermlir.errors import FusionError
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain, ScheduleWriter, Step


def convert_plan(text: str, program: ProgramOp) -> Region:
    """Nothing in `text` is executed."""
    writer = ScheduleWriter(program)

    def step(name: str, kind: Any, leaves: Any, space: str, inline: Any, strict: bool) -> Step:
        reducing = tuple(number for number, (_, reduced) in enumerate(leaves) if reduced)
        axes, limit = [axis for axis, _ in leaves], None if inline is None else int(inline)
        return Step(name, kind, axes, reducing, Space(space), limit, strict)

    def chain(values: Any, combining: Any, steps: Any) -> Chain:
        name, roots = combining or values[0]
        made = Chain(MatchOp.make(roots, tensor=name, optional=True), [*steps], dict(values))
        writer.write(made, steps[made.own])
        return made

    root = cache(lambda number: writer.axes.root(UNKNOWN, f"i{number}"))
    makers: dict[str, Any] = {
        "Root": lambda number: root(number),  # the cache tells a keyword from a position
        "Merged": lambda outer, inner: writer.axes.merge([outer, inner]),
        "Part": lambda source, factor, inner_split, is_inner: writer.axes.split(
            source, factor, outer=not inner_split
        )[is_inner],
        "Leaf": lambda axis, binding, reduced: (writer.bind(axis, Binding(binding)), reduced),
        "Named": lambda name, roots: (name, tuple(map(root, roots))),
        "Step": step,
        "Chain": chain,
    }

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple):
            return tuple(map(read, node.elts))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            keywords = {str(keyword.arg): read(keyword.value) for keyword in node.keywords}
            return makers[node.func.id](*map(read, node.args), **keywords)
        return ast.literal_eval(node)

    try:
        if not all(isinstance(item, Chain) for item in read(ast.parse(text, mode="eval").body)):
            raise TypeError("expected a tuple of Chain")
        (ops := writer.finish()).verify()
    except Exception as error:  # text of any shape comes here
        raise FusionError(f"not a schedule's plan: {' '.join(repr(error).split())}") from None
    return ops
