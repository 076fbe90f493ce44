"""`arith` and `math`. xDSL lacks some ops and flags, and its casts and tests take no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import (
    AnyFloat,
    IndexType,
    IntegerAttr,
    IntegerType,
    TensorType,
    UnitAttr,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import IRDLOperation, opt_prop_def, result_def, traits_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.type import get_element_type_or_self

from fusermlir.dialects.upstream.patching import defined, patched

# In the order of their numbers.
PREDICATES = {
    "arith.cmpi": arith.CMPI_COMPARISON_OPERATIONS,
    "arith.cmpf": arith.CMPF_COMPARISON_OPERATIONS,
}
ROUNDINGS = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")

_SWITCHES = {"exact": "isExact", "nneg": "nonNeg"}
_KINDS: dict[str, tuple[str, Any]] = {
    "f": ("a float", (AnyFloat,)),
    "i": ("an integer", (IntegerType,)),
    "x": ("an integer or an index", (IntegerType, IndexType)),
    "a": ("anything", (Attribute,)),
}


def _like(type: Attribute, element: Attribute) -> Attribute:
    return TensorType(element, type.get_shape()) if isinstance(type, TensorType) else element


class ElementwiseOp(IRDLOperation):
    """`name [predicate,] operands flags attributes : types`"""

    TAKES: ClassVar[str]  # the kind of each operand, as a key of `_KINDS`
    GIVES: ClassVar[str]  # a cast's kind, then < or > if the width must change; `b` for a test

    inputs = var_operand_def()
    result = result_def()
    predicate = opt_prop_def(IntegerAttr)
    roundingmode = opt_prop_def(IntegerAttr)
    fastmath = opt_prop_def(arith.FastMathFlagsAttr)
    overflow = opt_prop_def(arith.IntegerOverflowAttr, prop_name="overflowFlags")
    exact = opt_prop_def(UnitAttr, prop_name="isExact")
    nneg = opt_prop_def(UnitAttr, prop_name="nonNeg")
    traits = traits_def(Pure())

    def __post_init__(self) -> None:
        """MLIR's generic form spells out flags that are empty, and the custom one does not."""
        super().__post_init__()  # type: ignore[no-untyped-call]
        for name, flags in (("fastmath", self.fastmath), ("overflowFlags", self.overflow)):
            if flags is not None and not flags.data:
                del self.properties[name]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        if predicates := PREDICATES.get(cls.name):
            word = parser.parse_optional_str_literal() or parser.parse_identifier()
            if word not in predicates:
                parser.raise_error(f"expected one of {', '.join(predicates)}, got {word}")
            properties["predicate"] = IntegerAttr(predicates.index(word), i64)
            parser.parse_punctuation(",")
        start, some = parser.pos, parser.Delimiter.NONE
        names = parser.parse_comma_separated_list(some, parser.parse_unresolved_operand)
        if cls.name == "math.clampf":
            parser.parse_keyword("to")
            square = parser.Delimiter.SQUARE
            names += parser.parse_comma_separated_list(square, parser.parse_unresolved_operand)
        properties |= _parse_flags(parser)
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types: list[Attribute] = [parser.parse_type()] * len(names)
        result = _like(types[0], i1) if cls.GIVES == "b" else types[0]
        if cls.name == "arith.select":
            if parser.parse_optional_punctuation(","):
                result = parser.parse_type()
                types = [types[0], result, result]
            else:
                types = [i1, result, result]
        elif cls.GIVES not in ("", "b"):
            parser.parse_keyword("to")
            result = parser.parse_type()
        operands = parser.resolve_operands(names, types, start)
        return cls.create(
            operands=operands, result_types=[result], properties=properties, attributes=attributes
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {predicate_of(self)}, " if self.name in PREDICATES else " ")
        if self.name == "math.clampf":
            printer.print_operand(self.inputs[0])
            printer.print_string(" to ")
            with printer.in_square_brackets():
                printer.print_list(self.inputs[1:], printer.print_operand)
        else:
            printer.print_list(self.inputs, printer.print_operand)
        if self.roundingmode is not None:
            printer.print_string(f" {ROUNDINGS[self.roundingmode.value.data]}")
        for word, name in _SWITCHES.items():
            printer.print_string(f" {word}" * (name in self.properties))
        for word, flags in (("overflow", self.overflow), ("fastmath", self.fastmath)):
            if flags is not None and flags.data:
                printer.print_string(f" {word}")
                flags.print_parameter(printer)
        printer.print_op_attributes(self.attributes)
        first, result = self.inputs[0].type, self.result.type
        if self.name == "arith.select":
            printer.print_string(f" : {result}" if first == i1 else f" : {first}, {result}")
        else:
            printer.print_string(f" : {first}" + f" to {result}" * (self.GIVES not in ("", "b")))

    def verify_(self) -> None:
        types, result = list(self.inputs.types), self.result.type
        if len(types) != len(self.TAKES):
            raise VerifyException(f"expected {len(self.TAKES)} operands, got {len(types)}")
        for type, kind in zip(types, self.TAKES, strict=True):
            _verify_kind(type, kind)
        if self.name == "arith.select" and types.pop(0) not in (i1, _like(result, i1)):
            raise VerifyException(f"the condition must be {_like(result, i1)} or i1")
        if len(set(types)) > 1:
            raise VerifyException(f"expected one type, got {', '.join(map(str, types))}")
        if self.name in PREDICATES:
            number = -1 if self.predicate is None else self.predicate.value.data
            if not 0 <= number < len(PREDICATES[self.name]):
                raise VerifyException("needs a valid predicate")
        element = {"": types[0], "b": i1}.get(self.GIVES, result)
        if result != (wanted := _like(types[0], get_element_type_or_self(element))):
            raise VerifyException(f"expected the result {wanted}, got {result}")
        if self.GIVES not in ("", "b"):
            self._verify_cast(get_element_type_or_self(types[0]), get_element_type_or_self(result))

    def _verify_cast(self, old: Attribute, new: Attribute) -> None:
        _verify_kind(new, self.GIVES[0])
        growth = getattr(new, "bitwidth", 0) - getattr(old, "bitwidth", 0) if self.GIVES[1:] else 0
        if (self.GIVES[1:] == ">" and growth <= 0) or (self.GIVES[1:] == "<" and growth >= 0):
            change = "wider" if self.GIVES[1] == ">" else "narrower"
            raise VerifyException(f"{new} must be {change} than {old}")


def _verify_kind(type: Attribute, kind: str) -> None:
    words, classes = _KINDS[kind]
    if not isinstance(get_element_type_or_self(type), classes):
        raise VerifyException(f"expected {words}, got {type}")


def _parse_flags(parser: Parser) -> dict[str, Attribute]:
    flags: dict[str, Attribute] = {}
    while word := parser.parse_optional_keyword_in(
        (*ROUNDINGS, *_SWITCHES, "fastmath", "overflow")
    ):
        if word in ROUNDINGS:
            flags["roundingmode"] = IntegerAttr(ROUNDINGS.index(word), i32)
        elif word in _SWITCHES:
            flags[_SWITCHES[word]] = UnitAttr()
        elif word == "fastmath":
            flags[word] = arith.FastMathFlagsAttr(arith.FastMathFlagsAttr.parse_parameter(parser))
        else:
            overflow = arith.IntegerOverflowAttr
            flags["overflowFlags"] = overflow(overflow.parse_parameter(parser))
    return flags


def predicate_of(op: Operation) -> str:
    number = op.properties["predicate"]
    assert isinstance(number, IntegerAttr)
    return PREDICATES[op.name][number.value.data]


def _ops(dialect: str, **signatures: str) -> list[type[ElementwiseOp]]:
    return [
        defined(f"{dialect}.{name}", ElementwiseOp, TAKES=takes, GIVES=gives)
        for name, (takes, _, gives) in ((n, s.partition(":")) for n, s in signatures.items())
    ]


# fmt: off
ARITH = patched(arith.Arith, _ops(
    "arith", cmpi="xx:b", cmpf="ff:b", select="aaa", remf="ff",
    divsi="xx", divui="xx", shrsi="xx", shrui="xx",
    extf="f:f>", truncf="f:f<", extsi="i:i>", extui="i:i>", trunci="i:i<",
    fptosi="f:i", fptoui="f:i", sitofp="i:f", uitofp="i:f", index_cast="x:x", index_castui="x:x",
))
MATH = patched(math.Math, _ops(
    "math", erfc="f", clampf="fff", isnan="f:b", isinf="f:b", isfinite="f:b",
))
# fmt: on

_BY_NAME = {op.name: op for op in (*ARITH.operations, *MATH.operations)}


def scalar_op(name: str, operands: Sequence[SSAValue], result: Attribute) -> Operation:
    """For the regions that `linalg`'s short forms leave out. A `KeyError` if there is none."""
    return _BY_NAME[name].create(operands=operands, result_types=[result])
