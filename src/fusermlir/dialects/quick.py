"""Shorter ways through xDSL for what a compile does tens of thousands of times.

They are subclasses that change no meaning, so xDSL's own classes may stand beside them. They read
its private fields, which is one reason why its version is pinned.
"""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.ir.core import BlockOps, IRWithName, OpOperands
from xdsl.irdl import IRDLOperation, OptionalDef, VarIRConstruct
from xdsl.irdl.operations import (
    BeforeVariadicSingleAccessor,
    OptionalPropertyAccessor,
    PropertyAccessor,
)

_NOWHERE = UnknownLoc()
_item: Any = tuple.__getitem__  # `SSAValues` overrides it in Python
_GETTERS = {
    VarIRConstruct.OPERAND: lambda number: lambda op: _item(op._operands, number),
    VarIRConstruct.RESULT: lambda number: lambda op: _item(op.results, number),
    VarIRConstruct.REGION: lambda number: lambda op: op.regions[number],
}


class QuickClass(ABCMeta):
    """No class is `register`ed with ours, so `isinstance` need not ask in Python."""

    __instancecheck__ = type.__instancecheck__

    def __setattr__(cls, name: str, value: Any) -> None:
        """`irdl_op_definition` installs accessors that take six calls to find an operand."""
        if type(value) is BeforeVariadicSingleAccessor:
            value = property(_GETTERS[value.construct](value.idx))
        elif type(value) is PropertyAccessor:
            key = value.property_name
            value = property(lambda op: op.properties[key], value.__set__)
        elif type(value) is OptionalPropertyAccessor:
            key, default = value.property_name, value.default_value
            value = property(lambda op: op.properties.get(key, default), value.__set__)
        super().__setattr__(name, value)


class _Result(OpResult[Any]):
    __eq__, __hash__ = object.__eq__, object.__hash__
    type: Any = property(attrgetter("_type"))
    owner: Any = property(attrgetter("op"))
    name_hint: Any = property(attrgetter("_name"), vars(IRWithName)["name_hint"].fset)
    extract_valid_name: Any = staticmethod(lru_cache(1 << 10)(OpResult.extract_valid_name))


class _Operands(OpOperands):
    def __getitem__(self, place: Any) -> Any:
        found = _item(self._op._operands, place)
        return SSAValues(found) if type(place) is slice else found


class QuickOperation(IRDLOperation, metaclass=QuickClass):
    __eq__, __hash__ = object.__eq__, object.__hash__
    if not TYPE_CHECKING:
        operands = property(_Operands, Operation.operands.fset)

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op = cls.__new__(cls)
        op._operands = SSAValues(operands)
        uses: list[Use] = []
        for number, operand in enumerate(op._operands):
            operand.add_use(use := Use(op, number))
            uses.append(use)
        op._operand_uses = tuple(uses)
        op.results = SSAValues([_Result(kind, op, n) for n, kind in enumerate(result_types)])
        op.properties = dict(properties)
        op.attributes, op.location = dict(attributes), _NOWHERE if location is None else location
        if successors:
            op.successors = successors
        for region in regions:
            op.add_region(region)
        op.__post_init__()
        return op

    def __post_init__(self) -> None:
        for name, default in _default_properties(type(self)):
            self.properties.setdefault(name, default)
        if self.get_irdl_definition().attributes:
            super().__post_init__()  # type: ignore[no-untyped-call]

    def clone(self, *args: Any, **options: Any) -> Self:
        op = super().clone(*args, **options)
        for region in op.regions:
            for block in region.blocks:
                block.__class__ = QuickBlock  # which adds no state
        return op

    @classmethod
    @cache
    def dialect_name(cls) -> str:
        return super().dialect_name()

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return _walk(self, alone=True) if self.regions else iter((self,))


class _Ops(BlockOps):
    def __iter__(self) -> Any:
        following = self.block._first_op
        while (op := following) is not None:
            following = op._next_op
            yield op


class QuickBlock(Block):
    ops: Any = property(_Ops)

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Any:
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return _walk(self._first_op, alone=False)


@cache
def _default_properties(kind: type[IRDLOperation]) -> list[tuple[str, Attribute]]:
    return [
        (name, definition.default_value)
        for name, definition in kind.get_irdl_definition().properties.items()
        if definition.default_value is not None and not isinstance(definition, OptionalDef)
    ]


def _walk(first: Operation | None, *, alone: bool) -> Iterator[Operation]:
    """One generator, where xDSL nests three for each level. The op just given may be erased."""
    pending = [first]
    while pending:
        op = pending.pop()
        while op is not None:
            following = None if alone and op is first else op._next_op
            yield op
            if op.regions:
                pending.append(following)
                for region in reversed(op.regions):
                    block = region._last_block
                    while block is not None:
                        pending.append(block._first_op)
                        block = block._prev_block
                break
            op = following
