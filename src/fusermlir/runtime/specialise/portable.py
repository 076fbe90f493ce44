"""A module that can be deep-copied and pickled, however long it is and whatever its dialects.

xDSL links each op to the next, so Python's own way of copying would recurse once for every op.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue


class PortableModule(NamedTuple):
    module: ModuleOp

    def clone(self) -> ModuleOp:
        return self.module.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (_flat(self.module, {}),)


def _flat(op: Operation, numbers: dict[SSAValue, int]) -> tuple[Any, ...]:
    def defined(values: tuple[SSAValue, ...]) -> list[tuple[Any, ...]]:
        numbers.update({value: len(numbers) + place for place, value in enumerate(values)})
        return [(value.type, value.name_hint) for value in values]

    operands = [numbers[value] for value in op.operands]
    regions = [
        [
            (defined(block.args), [_flat(inner, numbers) for inner in block.ops])
            for block in r.blocks
        ]
        for r in op.regions
    ]
    fields = {"properties": op.properties, "attributes": op.attributes, "location": op.location}
    return type(op), operands, regions, defined(op.results), fields


def _rebuilt(flat: tuple[Any, ...]) -> PortableModule:
    values: list[SSAValue] = []

    def define(made: tuple[SSAValue, ...], described: list[tuple[Any, ...]]) -> None:
        for value, (_, name) in zip(made, described, strict=True):
            value.name_hint = name
            values.append(value)

    def block(arguments: list[tuple[Any, ...]], ops: list[tuple[Any, ...]]) -> Block:
        made = Block(arg_types=[kind for kind, _ in arguments])
        define(made.args, arguments)
        made.add_ops([op(*each) for each in ops])
        return made

    def op(kind: Any, operands: list[int], regions: list[Any], results: Any, fields: Any) -> Any:
        made = kind.create(
            operands=[values[number] for number in operands],
            regions=[Region([block(*each) for each in blocks]) for blocks in regions],
            result_types=[kind for kind, _ in results],
            **fields,
        )
        define(made.results, results)
        return made

    return PortableModule(op(*flat))
