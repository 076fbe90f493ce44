"""Attributes that wrap one plain Python value. An op's own syntax prints them bare."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fusermlir.dialects.expression_parser import parse_condition, parse_expr
from fusermlir.dialects.hardware import Binding, CacheHint, Scope, Shuffle, Space
from fusermlir.dialects.quick import QuickClass
from fusermlir.dialects.target import OLDEST_ARCH, Target, target_named
from fusermlir.index import Expr, Guard, Index
from fusermlir.scalars.dtypes import Number

T = TypeVar("T")
E = TypeVar("E", bound=enum.StrEnum)


class Plain(Data[T], Generic[T], metaclass=QuickClass):
    """`text` and `read` are the bare form; the generic form adds angle brackets."""

    @abstractmethod
    def text(self) -> str: ...

    @classmethod
    @abstractmethod
    def read(cls, parser: AttrParser) -> T: ...

    def mentions(self) -> Iterable[Expr]:
        """The index expressions inside."""
        return ()

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> T:
        """The value with `rewrite` applied to each index expression inside."""
        return self.data

    def __init__(self, data: T) -> None:
        """Nothing to verify, and compiling makes thousands."""
        object.__setattr__(self, "data", data)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.text()}>")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.read(parser)


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def read_list(parser: AttrParser, item: Callable[[], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, item))


def quoted(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:02X}" for b in text.encode()) + '"'


def _read_pairs(
    parser: AttrParser, key: Callable[[], Any], value: Callable[[], T]
) -> tuple[tuple[Any, T], ...]:
    def pair() -> tuple[Any, T]:
        name = key()
        parser.parse_punctuation("=")
        return name, value()

    return tuple(parser.parse_comma_separated_list(parser.Delimiter.PAREN, pair))


def _pairs_text(pairs: Iterable[tuple[object, object]]) -> str:
    return f"({', '.join(f'{key} = {value}' for key, value in pairs)})"


@irdl_attr_definition
class Flag(Plain[bool]):
    """True where its keyword is present."""

    name = "fuser.flag"

    def text(self) -> str:
        return "" if self.data else "false"

    @classmethod
    def read(cls, parser: AttrParser) -> bool:
        return parser.parse_optional_keyword("false") is None


@irdl_attr_definition
class Int(Plain[int]):
    name = "fuser.int"

    def text(self) -> str:
        return str(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False)


@irdl_attr_definition
class Ints(Plain[tuple[int, ...]]):
    name = "fuser.ints"

    def text(self) -> str:
        return listed(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[int, ...]:
        return read_list(parser, lambda: Int.read(parser))


@irdl_attr_definition
class Name(Plain[str]):
    name = "fuser.name"

    def text(self) -> str:
        return self.data

    @classmethod
    def read(cls, parser: AttrParser) -> str:
        return parser.parse_optional_identifier() or parser.raise_error("expected a name")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{quoted(self.data)}>")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            name = Text.read(parser)
            if not re.fullmatch(r"[A-Za-z_][\w$.]*", name, re.ASCII):
                parser.raise_error(f"expected a name, got {quoted(name)}")
            return name


@irdl_attr_definition
class Names(Plain[tuple[str, ...]]):
    name = "fuser.names"

    def text(self) -> str:
        return listed(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[str, ...]:
        return read_list(parser, lambda: Name.read(parser))


@irdl_attr_definition
class Text(Plain[str]):
    name = "fuser.text"

    def text(self) -> str:
        return quoted(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> str:
        data = parser.parse_optional_bytes_literal()
        return parser.parse_str_literal() if data is None else data.decode(errors="replace")


def _number_text(value: Number) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, complex):
        return f"complex({_number_text(value.real)}, {_number_text(value.imag)})"
    text = repr(value)
    # MLIR's lexer wants a point before an exponent.
    return text.replace("e", ".0e") if "e" in text and "." not in text else text


def _read_number(parser: AttrParser) -> Number:
    if parser.parse_optional_keyword("complex"):
        with parser.in_parens():
            real = _read_number(parser)
            parser.parse_punctuation(",")
            return complex(real.real, _read_number(parser).real)
    if (truth := parser.parse_optional_boolean()) is not None:
        return truth
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    if word := parser.parse_optional_keyword_in(("inf", "nan")):
        return sign * math.inf if word == "inf" else math.nan
    return sign * parser.parse_number()


@irdl_attr_definition
class Literal(Plain[Number]):
    """A constant element. Two are equal if they print alike, so 0.0 is not -0.0."""

    name = "fuser.literal"

    def text(self) -> str:
        return _number_text(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> Number:
        return _read_number(parser)


def _prints_alike(self: Any, other: object) -> bool:
    return isinstance(other, Literal) and self.text() == other.text()


def _hash_of_text(self: Any) -> int:
    return hash(self.text())


# Set after the decorator, which would replace them with a dataclass's.
Literal.__eq__ = _prints_alike  # type: ignore[method-assign]
Literal.__hash__ = _hash_of_text  # type: ignore[method-assign]


@irdl_attr_definition
class Value(Plain[Expr]):
    """One index expression."""

    name = "fuser.expr"

    def text(self) -> str:
        return str(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> Expr:
        return parse_expr(parser)

    def mentions(self) -> Iterable[Expr]:
        return (self.data,)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Expr:
        return rewrite(self.data)


@irdl_attr_definition
class Values(Plain[Index]):
    """An index expression for each axis."""

    name = "fuser.exprs"

    def text(self) -> str:
        return listed(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> Index:
        return read_list(parser, lambda: parse_expr(parser))

    def mentions(self) -> Iterable[Expr]:
        return self.data

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Index:
        return tuple(map(rewrite, self.data))


@irdl_attr_definition
class Conditions(Plain[Guard]):
    """A guard: all of these hold."""

    name = "fuser.guard"

    def text(self) -> str:
        return f"({', '.join(map(str, self.data))})"

    @classmethod
    def read(cls, parser: AttrParser) -> Guard:
        paren = parser.Delimiter.PAREN
        return tuple(parser.parse_comma_separated_list(paren, lambda: parse_condition(parser)))

    def mentions(self) -> Iterable[Expr]:
        return (condition.expr for condition in self.data)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Guard:
        return tuple([condition.with_expr(rewrite(condition.expr)) for condition in self.data])


class _Pairs(Plain[tuple[tuple[T, Expr], ...]], Generic[T]):
    def text(self) -> str:
        return _pairs_text(self.data)

    def mentions(self) -> Iterable[Expr]:
        return (expr for _, expr in self.data)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> tuple[tuple[T, Expr], ...]:
        return tuple((key, rewrite(expr)) for key, expr in self.data)


@irdl_attr_definition
class Assignments(_Pairs[str]):
    """`(name = expression, ...)`."""

    name = "fuser.assignments"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[tuple[str, Expr], ...]:
        return _read_pairs(parser, lambda: Name.read(parser), lambda: parse_expr(parser))


@irdl_attr_definition
class Launch(_Pairs[Binding]):
    """The extent of each hardware dimension in use: `(grid.x = m, block.x = 128)`."""

    name = "fuser.launch"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[tuple[Binding, Expr], ...]:
        return _read_pairs(parser, lambda: BindingAttr.read(parser), lambda: parse_expr(parser))


@irdl_attr_definition
class Options(Plain[tuple[tuple[str, Number], ...]]):
    """`(name = constant, ...)`."""

    name = "fuser.options"

    def text(self) -> str:
        return _pairs_text((key, _number_text(value)) for key, value in self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[tuple[str, Number], ...]:
        return _read_pairs(parser, lambda: Name.read(parser), lambda: _read_number(parser))


@irdl_attr_definition
class TargetAttr(Plain[Target]):
    """`sm_90`, with any figures that differ from that architecture's: `sm_90(sms = 114)`."""

    name = "fuser.target"

    def text(self) -> str:
        usual = dataclasses.asdict(target_named(self.data.name))
        own = [pair for pair in dataclasses.asdict(self.data).items() if pair not in usual.items()]
        return self.data.name + (_pairs_text(own) if own else "")

    @classmethod
    def read(cls, parser: AttrParser) -> Target:
        name = Name.read(parser)
        arch = name.removeprefix("sm_")
        if arch == name or not arch.isdecimal() or int(arch) < OLDEST_ARCH:
            parser.raise_error(f"expected a target from sm_80 up, got {name}")
        usual = target_named(name)
        if parser.lexer.input.content[parser.pos : parser.pos + 1] != "(":
            return usual
        fields = [field.name for field in dataclasses.fields(Target)]
        own = _read_pairs(parser, lambda: parser.parse_keyword_in(fields), lambda: Int.read(parser))
        if any(figure < 1 for _, figure in own):
            parser.raise_error("a target's figures must be positive")
        return dataclasses.replace(usual, **dict(own))


class _Keyword(Plain[E], Generic[E]):
    choices: ClassVar[type[enum.StrEnum]]

    def text(self) -> str:
        return self.data.value

    @classmethod
    def read(cls, parser: AttrParser) -> Any:
        return cls.choices(parser.parse_keyword_in([choice.value for choice in cls.choices]))


@irdl_attr_definition
class BindingAttr(_Keyword[Binding]):
    name = "fuser.binding"
    choices = Binding


@irdl_attr_definition
class SpaceAttr(_Keyword[Space]):
    name = "fuser.space"
    choices = Space


@irdl_attr_definition
class ScopeAttr(_Keyword[Scope]):
    name = "fuser.scope"
    choices = Scope


@irdl_attr_definition
class HintAttr(_Keyword[CacheHint]):
    name = "fuser.hint"
    choices = CacheHint


@irdl_attr_definition
class ShuffleAttr(_Keyword[Shuffle]):
    name = "fuser.shuffle"
    choices = Shuffle


@irdl_attr_definition
class Dimensions(Plain[tuple[Binding, ...]]):
    name = "fuser.dimensions"

    def text(self) -> str:
        return listed(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Binding, ...]:
        return read_list(parser, lambda: BindingAttr.read(parser))


ATTRIBUTES: tuple[type[Plain[Any]], ...] = (
    *(Flag, Int, Ints, Name, Names, Text, Literal, Value, Values, Conditions, Assignments, Launch),
    *(Options, TargetAttr, BindingAttr, SpaceAttr, ScopeAttr, HintAttr, ShuffleAttr, Dimensions),
)
