"""What all ops of our dialects share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import FileLineColLoc, LocationAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import OptionalDef
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from fusermlir.dialects import syntax
from fusermlir.dialects.attributes import Plain
from fusermlir.dialects.quick import QuickOperation, QuickRegion
from fusermlir.index import Expr

_OUR_DIALECTS = frozenset({"builtin", "fuser", "ftensor", "fschedule", "fiter", "floop", "fgpu"})


class BrokenRule(VerifyException):
    """Names the op at fault, which may lie inside the one being verified."""

    def __init__(self, op: Operation, complaint: str) -> None:
        super().__init__(f"{op.name}: {complaint}")
        self.op = op


class Op(QuickOperation):
    """An op with a `SYNTAX` line, whose properties and types are all `Plain` attributes."""

    SYNTAX: ClassVar[str]

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] | None = None,
        /,
        *,
        location: LocationAttr | None = None,
        **properties: Any,
    ) -> Self:
        """Build the op, with empty regions. Properties are given as plain values."""
        classes, regions = _property_classes(cls), _needed_regions(cls)
        return cls.create(
            operands=operands,
            result_types=cls.implied_types(operands) if types is None else types,
            properties={k: classes[k](v) for k, v in properties.items() if v is not None},
            regions=[QuickRegion() for _ in regions] if regions else (),
            location=location,
        )

    @classmethod
    def implied_types(cls, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        """The result types of an op whose syntax does not spell them."""
        return ()

    def set(self, **properties: Any) -> None:
        """Change properties, given as plain values; `None` removes an optional one."""
        classes = _property_classes(type(self))
        for name, value in properties.items():
            if value is None:
                self.properties.pop(name, None)
            else:
                self.properties[name] = classes[name](value)

    def expressions(self) -> Iterator[Expr]:
        """The index expressions in the op's properties."""
        for name in _indexing_properties(type(self)):
            if isinstance(attribute := self.properties.get(name), Plain):
                yield from attribute.mentions()

    def variables(self) -> frozenset[str]:
        return frozenset().union(*[expr.variables for expr in self.expressions()])

    def rewrite_expressions(self, rewrite: Callable[[Expr], Expr]) -> None:
        """Apply `rewrite` to each index expression in the op's properties."""
        for name in _indexing_properties(type(self)):
            if isinstance(attribute := self.properties.get(name), Plain) and attribute.data:
                data = attribute.rewritten(rewrite)
                if data is not attribute.data and data != attribute.data:
                    self.properties[name] = type(attribute)(data)

    def substitute(self, values: Mapping[str, Expr]) -> None:
        """Replace index variables, here and in the ops inside."""
        for op in self.walk():
            if isinstance(op, Op):
                op.rewrite_expressions(lambda expr: expr.substitute(values))

    def put_before(self, anchor: Operation) -> Self:
        """Insert the op there, or move it."""
        assert anchor.parent is not None
        anchor.parent.insert_op_before(self.parent.detach_op(self) if self.parent else self, anchor)
        return self

    def expect(self, holds: object, complaint: str) -> None:
        """For verifiers."""
        if not holds:
            raise BrokenRule(self, complaint)

    def verify_axes(self, axes: Sequence[int], rank: int) -> None:
        distinct = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
        self.expect(distinct, f"expected distinct axes below {rank}, got {list(axes)}")

    def print(self, printer: Printer) -> None:
        syntax.print_op(self, self.SYNTAX, printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        definition = cls.get_irdl_definition()
        parsed = syntax.parse_op(definition, cls.SYNTAX, parser)
        operands = [v for name, _ in definition.operands for v in parsed.operands.get(name, ())]
        extra = parser.parse_optional_attr_dict_with_keyword()
        return cls.create(
            operands=operands,
            result_types=cls.implied_types(operands) if parsed.types is None else parsed.types,
            properties=parsed.properties,
            attributes=extra.data if extra else {},
            regions=[
                parsed.regions[name] for name, _ in definition.regions if name in parsed.regions
            ],
        )


@cache
def _property_classes(op: type[Op]) -> dict[str, type[Plain[Any]]]:
    definitions = op.get_irdl_definition().properties
    return {name: syntax.plain_class(definition) for name, definition in definitions.items()}


@cache
def _needed_regions(op: type[Op]) -> list[str]:
    regions = op.get_irdl_definition().regions
    return [name for name, kind in regions if not isinstance(kind, OptionalDef)]


@cache
def _indexing_properties(op: type[Op]) -> list[str]:
    classes = _property_classes(op)
    return sorted(name for name, kind in classes.items() if kind.mentions is not Plain.mentions)


def is_foreign(op: Operation | type[Operation]) -> bool:
    """Whether `op` is of another package's dialect. It may stand anywhere until it is lowered."""
    return _is_foreign(op.name)


@cache
def _is_foreign(name: str) -> bool:
    return name.partition(".")[0] not in _OUR_DIALECTS or name == "builtin.unregistered"


def named(value: SSAValue, name: str | None) -> SSAValue:
    value.name_hint = name
    return value


def source_line(op: Operation) -> str | None:
    """`file:line` of the user's call that made `op`."""
    if isinstance(op.location, FileLineColLoc):
        return f"{op.location.filename.data}:{op.location.line.data}"
    return None


def describe(op: Operation, complaint: str) -> str:
    """An error message that ends with the user's line, where it is known."""
    line = source_line(op)
    return f"{complaint} (at {line})" if line else complaint
