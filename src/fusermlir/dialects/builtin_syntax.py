"""Builtin syntax that MLIR writes and xDSL does not read, or misreads."""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import (
    AnyFloat,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    StringAttr,
    UnknownLoc,
    i1,
)
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr, AffineMap
from xdsl.parser import AffineParser, Parser
from xdsl.utils.mlir_lexer import MLIRToken, MLIRTokenKind

MAX_CONSTANT_BYTES = 1 << 30
_BLOB_HEADER = 4  # bytes that give the blob's alignment
_BY_SYMBOL = {
    "*": AffineBinaryOpKind.Mul,
    "mod": AffineBinaryOpKind.Mod,
    "floordiv": AffineBinaryOpKind.FloorDiv,
    "ceildiv": AffineBinaryOpKind.CeilDiv,
}


class _SemiAffineParser(AffineParser):
    """Also takes a product of two symbols, which is the extent of two dynamic axes collapsed."""

    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: MLIRToken) -> AffineExpr:
        try:
            return super()._create_binop_expr(lhs, rhs, binop)
        except NotImplementedError:
            return AffineBinaryOpExpr(_BY_SYMBOL[binop.text], lhs, rhs)


class MlirParser(Parser):
    """Reads a location as the first file position in it, and a resource as a `dense` attribute."""

    def parse_affine_map(self) -> AffineMap:
        return _SemiAffineParser(self._parser_state).parse_affine_map()

    def _parse_location(self) -> LocationAttr:
        parts: list[LocationAttr] = []
        if alias := self._parse_optional_token(MLIRTokenKind.HASH_IDENT):
            return self._location_called(alias.text)
        if (name := self.parse_optional_str_literal()) is not None:
            if self.parse_optional_punctuation(":"):
                return self._parse_position(name)
            if self.parse_optional_punctuation("("):
                parts.append(self._parse_location())
                self.parse_punctuation(")")
        elif self.parse_optional_keyword("callsite"):
            with self.in_parens():
                parts.append(self._parse_location())
                self.parse_keyword("at")
                parts.append(self._parse_location())
        elif self.parse_optional_keyword("fused"):
            if self.parse_optional_punctuation("<"):
                self.parse_attribute()
                self.parse_punctuation(">")
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
        else:
            self.parse_keyword("unknown", " or another location")
        return next((part for part in parts if isinstance(part, FileLineColLoc)), UnknownLoc())

    def _parse_position(self, filename: str) -> FileLineColLoc:
        line = self.parse_integer(False, False)
        column = self.parse_integer(False, False) if self.parse_optional_punctuation(":") else 0
        if self.parse_optional_keyword("to"):
            self.parse_optional_integer()
            self.parse_punctuation(":")
            self.parse_integer()
        return FileLineColLoc(StringAttr(filename), IntAttr(line), IntAttr(column))

    def _location_called(self, alias: str) -> LocationAttr:
        """MLIR defines most of these at the end of the file."""
        if alias not in self._locations:
            if alias not in self._location_starts:
                self.raise_error(f"{alias} is no location's alias")
            here = self.pos
            self._resume_from(self._location_starts[alias])
            self._locations[alias] = self._parse_location()
            self._resume_from(here)
        return self._locations[alias]

    @cached_property
    def _locations(self) -> dict[str, LocationAttr]:
        return {}

    @cached_property
    def _location_starts(self) -> dict[str, int]:
        found = re.finditer(r"(?m)^\s*(#[\w$.-]+)\s*=\s*loc\s*\(", self.lexer.input.content)
        return {each[1]: each.end() for each in found}

    def _parse_builtin_dense_attr(self) -> DenseIntOrFPElementsAttr:
        """xDSL takes the bits `0xFF800000` for a number, and makes a list of a splat's elements."""
        start = self.pos
        with self.in_angle_brackets():
            kind = self._current_token.kind
            is_listed = kind not in (MLIRTokenKind.STRING_LIT, MLIRTokenKind.GREATER)
            elements, shape = self._parse_tensor_literal() if is_listed else ([], [])
            digits = self.parse_optional_str_literal()
        self.parse_punctuation(":", " in dense attribute")
        type: Any = self._parse_dense_literal_type()
        count = math.prod(type.get_shape())
        if count * type.element_type.compile_time_size > MAX_CONSTANT_BYTES:
            self.raise_error(
                f"a constant is above the limit of {MAX_CONSTANT_BYTES >> 30} GiB", start
            )
        if digits and type.element_type == i1 and len(digits) - 2 == 2 * -(-count // 8):
            packed = bytes.fromhex(digits[2:])  # older MLIR writes eight to a byte
            bits = bytes(packed[n // 8] >> n % 8 & 1 for n in range(count))
            return DenseIntOrFPElementsAttr(type, BytesAttr(bits))
        if not elements or (shape and tuple(shape) != type.get_shape()):
            self._resume_from(start)
            return super()._parse_builtin_dense_attr()
        data = b"".join(self._bytes_of(element, type.element_type) for element in elements)
        return DenseIntOrFPElementsAttr(type, BytesAttr(data if shape else data * count))

    def _bytes_of(self, element: Parser._TensorLiteralElement, type: Any) -> bytes:
        value = element.to_type(self, type)
        if isinstance(type, AnyFloat):
            if element.span.text[:2] in ("0x", "0X"):
                return int(element.span.text, 16).to_bytes(type.compile_time_size, "little")
        elif hasattr(type, "get_normalized_value"):
            value = type.get_normalized_value(value)
        return bytes(type.pack([value]))

    def _parse_builtin_dense_resource_attr(self) -> Any:
        """xDSL keeps blobs for the whole process, by name, so one file would see another's."""
        with self.in_angle_brackets():
            key = self.parse_optional_str_literal() or self.parse_identifier(
                context_msg=" of a resource"
            )
        self.parse_punctuation(":", " in dense_resource attribute")
        start, type = self.pos, self._parse_dense_literal_type()
        if key not in self._blobs:
            return DenseResourceAttr.from_params(key, type)
        data = bytes.fromhex(self._blobs[key])[_BLOB_HEADER:]
        if len(data) != math.prod(type.get_shape()) * type.element_type.compile_time_size:
            self.raise_error(f"the resource {key} has {len(data)} bytes, which is no {type}", start)
        return DenseIntOrFPElementsAttr(type, BytesAttr(data))

    @cached_property
    def _blobs(self) -> dict[str, str]:
        metadata = self.lexer.input.content.rpartition("{-#")[2]
        found = re.findall(r'[{,]\s*(?:"([^"\n]*)"|([\w$.]+))\s*:\s*"0x(\w*)"', metadata)
        return {quoted or bare: digits for quoted, bare, digits in found}

    def _parse_file_metadata_dictionary(self) -> None:
        if (end := self.lexer.input.content.find("#-}", self.pos)) < 0:
            self.raise_error("expected #-} to close this")
        self._resume_from(end + len("#-}"))
