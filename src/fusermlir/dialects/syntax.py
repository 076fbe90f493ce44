"""Prints and parses an op from its `SYNTAX` line.

xDSL's `assembly_format` would spell the type of every operand, a whole buffer type on each load.
Here operands are defined before they are used, so they need none. In a syntax line:

- `$name` is an operand, a property or a region of the op, and `$types` the types of its results;
- `<<word $name>>` is left out where the field is absent, empty or at its default;
- everything else, spaces too, stands for itself.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import BaseAttr, IRDLOperation, OpDef, OptionalDef, VariadicDef
from xdsl.parser import Parser
from xdsl.printer import Printer

from fusermlir.dialects.attributes import Flag, Plain

_TOKEN = re.compile(r" ?<<.*?>>|\$?\w+|->|.")


def plain_class(constraint: Any) -> type[Plain[Any]]:
    """The attribute class that a property or result is declared with."""
    while not isinstance(constraint, BaseAttr):
        constraint = getattr(constraint, "constr", None) or constraint.constraint
    assert issubclass(constraint.attr, Plain)
    return constraint.attr


@dataclass
class Parsed:
    operands: dict[str, list[SSAValue]] = field(default_factory=dict)
    properties: dict[str, Attribute] = field(default_factory=dict)
    regions: dict[str, Region] = field(default_factory=dict)
    types: list[Attribute] | None = None


@cache
def _tokens(syntax: str) -> list[str]:
    return _TOKEN.findall(syntax)


def _clause(token: str) -> tuple[list[str], str] | None:
    """The tokens of an optional clause, and the name of its field."""
    if "<<" not in token:
        return None
    tokens = _tokens(token.strip()[2:-2])
    return tokens, next(part[1:] for part in tokens if part[0] == "$")


def print_op(op: IRDLOperation, syntax: str, printer: Printer) -> None:
    definition = op.get_irdl_definition()
    _print_tokens(op, definition, _tokens(syntax), printer)
    printer.print_op_attributes(op.attributes, print_keyword=True)


def _print_tokens(
    op: Operation, definition: OpDef, tokens: Sequence[str], printer: Printer
) -> None:
    for token in tokens:
        if clause := _clause(token):
            value = op.results if clause[1] == "types" else getattr(op, clause[1])
            if clause[1] in definition.properties:
                present = value != definition.properties[clause[1]].default_value
            elif isinstance(dict(definition.regions).get(clause[1]), OptionalDef):
                present = value is not None
            else:
                present = bool(value.block.first_op if isinstance(value, Region) else value)
            if present:
                shown = clause[0][:1] if isinstance(value, Flag) else clause[0]
                _print_tokens(op, definition, [" ", *shown], printer)
        elif token == "$types":
            printer.print_string(", ".join(_bare(result.type) for result in op.results))
        elif token[0] != "$":
            printer.print_string(token)
        elif isinstance(value := getattr(op, token[1:]), Region):
            # Each kernel numbers its own values.
            printer.enter_scope()
            printer.print_region(value, print_empty_block=False)
            printer.exit_scope()
        elif isinstance(value, Attribute):
            printer.print_string(_bare(value))
        else:
            printer.print_list(
                [value] if isinstance(value, SSAValue) else value, printer.print_operand
            )


def _bare(attribute: Attribute) -> str:
    return attribute.text() if isinstance(attribute, Plain) else str(attribute)


def parse_op(definition: OpDef, syntax: str, parser: Parser) -> Parsed:
    parsed = Parsed()
    _parse_tokens(definition, _tokens(syntax), parser, parsed)
    for name, kind in definition.regions:
        if name in parsed.regions or not isinstance(kind, OptionalDef):
            region = parsed.regions.setdefault(name, Region())
            if not region.blocks:
                region.add_block(Block())
    return parsed


def _parse_tokens(definition: OpDef, tokens: Sequence[str], parser: Parser, parsed: Parsed) -> None:
    operands = dict(definition.operands)
    for token in tokens:
        name = token[1:]
        if clause := _clause(token):
            if parser.parse_optional_characters(clause[0][0]):
                _parse_tokens(definition, clause[0][1:], parser, parsed)
        elif token == "$types":
            kind = plain_class(definition.results[0][1])
            parsed.types = [kind(kind.read(parser))]
            while parser.parse_optional_punctuation(","):
                parsed.types.append(kind(kind.read(parser)))
        elif token[0] != "$":
            if token != " ":
                parser.parse_characters(token)
        elif name in definition.properties:
            kind = plain_class(definition.properties[name])
            parsed.properties[name] = kind(kind.read(parser))
        elif name in operands:
            parsed.operands[name] = _parse_operands(parser, isinstance(operands[name], VariadicDef))
        else:
            parsed.regions[name] = parser.parse_region()


def _parse_operands(parser: Parser, many: bool) -> list[SSAValue]:
    values: list[SSAValue] = []
    while operand := parser.parse_optional_unresolved_operand():
        defined = parser.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(defined):
            parser.raise_error(f"%{operand.operand_name} is not defined here", operand.span)
        values.append(defined[operand.index])
        if not many or not parser.parse_optional_punctuation(","):
            return values
    if values or not many:
        parser.raise_error("expected an operand")
    return values
