"""`tensor`. xDSL lacks `generate`, and refuses valid mixtures of static and dynamic extents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IndexType, TensorType, i64
from xdsl.dialects.utils import parse_dynamic_index_list_without_types
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import Pure

from fusermlir.dialects.upstream.patching import patched


class ReshapeOp(tensor.ReshapeOp):
    def verify_(self) -> None:
        """The conversion checks the extents, which it knows."""


class PadOp(tensor.PadOp):
    def verify_(self) -> None:
        """The conversion checks the extents, which it knows."""


class ExpandShapeOp(tensor.ExpandShapeOp):
    """Before 2024 it had no `output_shape`, and each group had at most one dynamic extent."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source, groups = parser.parse_unresolved_operand(), parser.parse_attribute()
        names: Sequence[UnresolvedOperand] = ()
        shape: Sequence[int] | None = None
        if parser.parse_optional_keyword("output_shape"):
            names, shape = parse_dynamic_index_list_without_types(parser, DYNAMIC_INDEX)
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        operands = [parser.resolve_operand(source, parser.parse_type())]
        operands += [parser.resolve_operand(name, IndexType()) for name in names]
        parser.parse_keyword("into")
        if not isinstance(result := parser.parse_type(), TensorType):
            parser.raise_error(f"expected a tensor of known rank, got {result}")
        extents = DenseArrayBase.from_list(i64, result.get_shape() if shape is None else shape)
        return cls.create(
            operands=operands,
            result_types=[result],
            properties={"reassociation": groups, "static_output_shape": extents},
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        if self.dynamic_output_shape or DYNAMIC_INDEX not in self.static_output_shape.get_values():
            super().print(printer)
            return
        printer.print_string(" ")
        printer.print_operand(self.src)
        printer.print_string(f" {self.reassociation}")
        printer.print_op_attributes(self.attributes)
        printer.print_string(f" : {self.src.type} into {self.result.type}")

    def verify_(self) -> None:
        """The conversion checks the extents, which it knows."""


@irdl_op_definition
class GenerateOp(IRDLOperation):
    name = "tensor.generate"
    extents = var_operand_def(IndexType)
    body = region_def("single_block")
    result = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = "$extents $body attr-dict `:` type($result)"


TENSOR = patched(tensor.Tensor, [ReshapeOp, PadOp, ExpandShapeOp, GenerateOp])
