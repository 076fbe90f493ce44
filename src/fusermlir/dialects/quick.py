"""Shorter ways through xDSL for what a compile does tens of thousands of times.

They are subclasses, and xDSL's own classes may stand beside them. They differ in two ways: an op's
`operands` are those of the moment, and a slice of values is a plain tuple. They read xDSL's private
fields, which is one reason why its version is pinned.
"""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.ir.core import BlockOps, IRWithName
from xdsl.irdl import IRDLOperation, OptionalDef, VarIRConstruct
from xdsl.irdl.operations import (
    BeforeVariadicSingleAccessor,
    OptionalPropertyAccessor,
    PropertyAccessor,
)

_NOWHERE = UnknownLoc()
_GETTERS = {
    VarIRConstruct.OPERAND: lambda place: lambda op: op._operands[place],
    VarIRConstruct.RESULT: lambda place: lambda op: op.results[place],
    VarIRConstruct.REGION: lambda place: lambda op: op.regions[place],
}


class QuickClass(ABCMeta):
    """No class is `register`ed with ours, so `isinstance` need not ask in Python."""

    __instancecheck__ = type.__instancecheck__

    def __setattr__(cls, name: str, value: Any) -> None:
        """`irdl_op_definition` installs accessors that take six calls to find an operand."""
        if type(value) is BeforeVariadicSingleAccessor:
            value = property(_GETTERS[value.construct](value.idx))
        elif getattr(value, "construct", None) in (VarIRConstruct.OPERAND, VarIRConstruct.RESULT):
            value = property(partial(_several, value))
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


class _Values(SSAValues[Any]):
    __getitem__: Any = tuple.__getitem__  # `SSAValues` overrides it in Python


def _several(accessor: Any, op: Operation) -> Any:
    """A variadic operand or result is a slice, of which xDSL asks the `types`."""
    found = accessor.__get__(op)
    return _Values(found) if type(found) is tuple else found


class _Operands(_Values):
    """Read as fast as a tuple. Assigning to one changes the op."""

    op: Operation

    def __setitem__(self, place: int, value: SSAValue) -> None:
        operands, use = list(self.op._operands), self.op._operand_uses[place]
        operands[place].remove_use(use)
        value.add_use(use)
        operands[place] = value
        self.op._operands = changed = _Operands(operands)
        changed.op = self.op


class QuickOperation(IRDLOperation, metaclass=QuickClass):
    __eq__, __hash__ = object.__eq__, object.__hash__

    def _use(self, values: Sequence[SSAValue]) -> None:
        operands, uses = _Operands(values), []
        for old, use in (
            zip(self._operands, self._operand_uses, strict=True) if self._operand_uses else ()
        ):
            old.remove_use(use)
        for number, operand in enumerate(operands):
            operand.add_use(use := Use(self, number))
            uses.append(use)
        operands.op, self._operands, self._operand_uses = self, operands, tuple(uses)

    if not TYPE_CHECKING:
        operands = property(attrgetter("_operands"), _use)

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
        op._use(operands)
        op.results = _Values([_Result(kind, op, n) for n, kind in enumerate(result_types)])
        op.properties = dict(properties)
        op.parent = op._next_op = op._prev_op = None  # or each read would search the classes
        op.regions = ()
        op.attributes, op.location = dict(attributes), _NOWHERE if location is None else location
        if successors:
            op.successors = successors
        for region in regions:
            op.add_region(region)
        op.__post_init__()
        return op

    def __post_init__(self) -> None:
        defaults, has_attributes = _defaults(type(self))
        for name, default in defaults:
            self.properties.setdefault(name, default)
        if has_attributes:
            super().__post_init__()  # type: ignore[no-untyped-call]

    def clone(self, *args: Any, **options: Any) -> Self:
        op = super().clone(*args, **options)
        for region in op.regions:  # neither class adds state
            if (block := region._first_block) is not None and block is region._last_block:
                region.__class__, block.__class__ = QuickRegion, QuickBlock
        return op

    def become(self, kind: type[QuickOperation]) -> None:
        """Turn into an op of another class with the same operands, results and properties."""
        self.__class__ = kind

    def erase(self, safe_erase: bool = True, drop_references: bool = True) -> None:
        """xDSL makes a placeholder for each result, even if nothing is left to use it."""
        is_plain = drop_references and self.parent is None
        if is_plain and all(result.first_use is None for result in self.results):
            self.drop_all_references()
        else:
            super().erase(safe_erase, drop_references)

    def parent_op(self) -> Operation | None:
        region = None if self.parent is None else self.parent.parent
        return None if region is None else region.parent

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

    def __len__(self) -> int:
        """`list` asks for it."""
        count, op = 0, self.block._first_op
        while op is not None:
            count, op = count + 1, op._next_op
        return count


class QuickBlock(Block):
    ops: Any = cached_property(_Ops)

    def add_op(self, operation: Operation) -> None:
        if (last := self._last_op) is None or operation.parent is not None or operation.regions:
            return super().add_op(operation)
        operation.parent, operation._prev_op, operation._next_op = self, last, None
        last._next_op = self._last_op = operation

    def _attach_op(self, operation: Operation) -> None:
        """Only an op with regions could hold this block."""
        if operation.parent is not None or operation.regions:
            return super()._attach_op(operation)
        operation.parent = self

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Any:
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return _walk(self._first_op, alone=False)


class QuickRegion(Region):
    """Of a single block."""

    block: Any = property(attrgetter("_first_block"))

    def __init__(self) -> None:
        self._first_block = self._last_block = block = QuickBlock()
        block.parent = self

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Any:
        if (block := self._first_block) is None or block is not self._last_block:
            return super().walk(reverse=reverse, region_first=region_first)
        return block.walk(reverse=reverse, region_first=region_first)


@cache
def _defaults(kind: type[IRDLOperation]) -> tuple[list[tuple[str, Attribute]], bool]:
    """Those of its properties, and whether it has attributes, which may have some too."""
    definition = kind.get_irdl_definition()
    defaults = [
        (name, each.default_value)
        for name, each in definition.properties.items()
        if each.default_value is not None and not isinstance(each, OptionalDef)
    ]
    return defaults, bool(definition.attributes)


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
