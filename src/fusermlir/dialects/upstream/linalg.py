"""`linalg`, in the syntax that MLIR prints. xDSL has few of its ops, and not all their forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects import linalg
from xdsl.dialects.builtin import (
    I64,
    AffineMapAttr,
    ArrayAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerAttr,
    StringAttr,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.linalg.abstract_ops import NamedOperation
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.ir import Attribute, Block, Data, Operation, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.type import get_element_type_or_self

from fusermlir.dialects.upstream.elementwise import scalar_op
from fusermlir.dialects.upstream.linalg_names import NAMED, Named, implied_block, indexing_maps
from fusermlir.dialects.upstream.patching import defined, patched
from fusermlir.dialects.upstream.structure import rank_of, structure_of


class Choice(Data[str]):
    """One word, as in `#linalg.type_fn<cast_unsigned>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.parse_identifier()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def _parse_operands(parser: Parser, keyword: str) -> list[SSAValue]:
    if not parser.parse_optional_keyword(keyword):
        return []
    with parser.in_parens():
        start, some = parser.pos, parser.Delimiter.NONE
        first = parser.parse_optional_unresolved_operand()
        if first is None:
            return []
        names = [first]
        while parser.parse_optional_punctuation(","):
            names.append(parser.parse_unresolved_operand())
        parser.parse_punctuation(":")
        types = parser.parse_comma_separated_list(some, parser.parse_type)
    return list(parser.resolve_operands(names, types, start))


def _print_operands(
    printer: Printer, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]
) -> None:
    for keyword, values in (("ins", inputs), ("outs", outputs)):
        if values:
            printer.print_string(f" {keyword}(")
            printer.print_list(values, printer.print_operand)
            printer.print_string(f" : {', '.join(str(value.type) for value in values)})")


def _parse_results(parser: Parser) -> list[Attribute]:
    if not parser.parse_optional_punctuation("->"):
        return []
    listed = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    return [
        *(listed or parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type))
    ]


def _print_results(printer: Printer, op: Operation) -> None:
    printer.print_string("".join(f" -> {result.type}" for result in op.results))


def _elements(values: Sequence[SSAValue]) -> list[Attribute]:
    return [get_element_type_or_self(value.type) for value in values]


def _verify_structure(op: Operation) -> None:
    try:
        structure_of(op)
    except ValueError as error:
        raise VerifyException(str(error)) from None


def _created(
    kind: Any,
    operands: tuple[list[SSAValue], list[SSAValue]],
    results: Sequence[Attribute],
    fields: Mapping[str, Attribute],
    region: Region,
) -> Any:
    """Those of `fields` that are no properties become attributes."""
    known = kind.get_irdl_definition().properties
    sizes = {"operandSegmentSizes": DenseArrayBase.from_list(i32, [*map(len, operands)])}
    return kind.create(
        operands=operands[0] + operands[1],
        result_types=results,
        properties={name: value for name, value in {**fields, **sizes}.items() if name in known},
        attributes={name: value for name, value in fields.items() if name not in known},
        regions=[region],
    )


class Generic(GenericOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        fields = parser.parse_optional_attr_dict()
        if isinstance(kinds := fields.get("iterator_types"), ArrayAttr):
            fields["iterator_types"] = ArrayAttr(
                IteratorTypeAttr(IteratorType(kind.data)) if isinstance(kind, StringAttr) else kind
                for kind in kinds
            )
        operands = _parse_operands(parser, "ins"), _parse_operands(parser, "outs")
        if parser.parse_optional_keyword("attrs"):
            parser.parse_punctuation("=")
            fields |= parser.parse_optional_attr_dict()
        region = parser.parse_region()
        made: Self = _created(cls, operands, _parse_results(parser), fields, region)
        return made

    def verify_(self) -> None:
        _verify_structure(self)
        if len(self.iterator_types) != self.get_num_loops():
            raise VerifyException(f"expected {self.get_num_loops()} iterator types")


class NamedOp(NamedOperation):
    """`name [kind=...] [indexing_maps = ...] attributes ins(...) outs(...) -> type`"""

    MEANING: ClassVar[Named]

    indexing_maps = opt_prop_def(ArrayAttr[AffineMapAttr])
    strides = opt_prop_def(DenseIntOrFPElementsAttr)
    dilations = opt_prop_def(DenseIntOrFPElementsAttr)
    cast = opt_prop_def(Choice)
    fun = opt_prop_def(Choice)
    kind = opt_prop_def(Choice)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        fields: dict[str, Attribute] = {}
        while name := parser.parse_optional_keyword_in(("kind", "indexing_maps")):
            parser.parse_punctuation("=")
            fields[name] = parser.parse_attribute()
        start = parser.pos
        fields |= parser.parse_optional_attr_dict()
        inputs, outputs = _parse_operands(parser, "ins"), _parse_operands(parser, "outs")
        results = _parse_results(parser)
        try:
            if len(outputs) != 1:
                raise ValueError(f"expected 1 output, got {len(outputs)}")
            region = cls._region([*inputs, *outputs], fields)
        except ValueError as error:
            parser.raise_error(f"{cls.name}: {error}", start)
        made: Self = _created(cls, (inputs, outputs), results, fields, region)
        return made

    @classmethod
    def _region(cls, operands: Sequence[SSAValue], fields: Mapping[str, Attribute]) -> Region:
        words = {name: value.data for name, value in fields.items() if isinstance(value, Choice)}
        function = cls.MEANING.function or words.get("kind") or words.get("fun")
        function = function or ("add" if cls.name == "linalg.elemwise_binary" else "exp")
        cast = words.get("cast", "cast_signed") if cls.MEANING.casts else None
        return Region(implied_block(function, _elements(operands), cast))

    @classmethod
    def get_hidden_region(cls, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> Region:
        return cls._region([*inputs, *outputs], {})

    def print(self, printer: Printer) -> None:
        fields = self.attributes | self.properties
        del fields["operandSegmentSizes"]
        for name in ("kind", "indexing_maps"):
            if name in fields:
                printer.print_string(f" {name} = {fields.pop(name)}")
        printer.print_op_attributes(fields)
        _print_operands(printer, self.inputs, self.outputs)
        _print_results(printer, self)

    def get_default_indexing_maps(self) -> Sequence[AffineMap]:
        if self.indexing_maps is not None:
            return [each.data for each in self.indexing_maps]
        if self.MEANING.axes:
            steps: Any = (self.strides, self.dilations)
            return indexing_maps(self.MEANING.axes, *(s.get_values() if s else () for s in steps))
        rank = rank_of(self.operands[-1])
        whole, scalar = AffineMap.identity(rank), AffineMap(rank, 0, ())
        return [whole if rank_of(operand) else scalar for operand in self.operands]

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        written = self.get_default_indexing_maps()[-1]
        kept = (AffineDimExpr(loop) in written.results for loop in range(written.num_dims))
        kinds = (IteratorType.PARALLEL if each else IteratorType.REDUCTION for each in kept)
        return ArrayAttr(map(IteratorTypeAttr, kinds))

    def verify_(self) -> None:
        _verify_structure(self)


class PrimitiveOp(IRDLOperation):
    """`name [{ op }] ins(...) outs(...) [list = [...]] attributes [(arguments) region]`"""

    LIST: ClassVar[str]  # the name of its list of axes, if it has one
    MOVES: ClassVar[bool]  # its region yields its input, and is never written

    arguments = var_operand_def()
    values = var_result_def(TensorType)
    body = region_def("single_block")
    dimensions = opt_prop_def(DenseArrayBase)
    permutation = opt_prop_def(DenseArrayBase)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, payload = parser.pos, None
        if not cls.MOVES and parser.parse_optional_punctuation("{"):
            payload = (
                parser.parse_identifier(context_msg=" of an op"),
                parser.parse_optional_attr_dict(),
            )
            parser.parse_punctuation("}")
        fields = parser.parse_optional_attr_dict()
        inputs, outputs = _parse_operands(parser, "ins"), _parse_operands(parser, "outs")
        if len(outputs) != (wanted := max(len(inputs), 1) if cls.name == "linalg.reduce" else 1):
            parser.raise_error(f"{cls.name}: expected {wanted} outputs, got {len(outputs)}", start)
        if cls.LIST:
            parser.parse_keyword(cls.LIST)
            parser.parse_punctuation("=")
            axes = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
            fields[cls.LIST] = DenseArrayBase.from_list(i64, axes)
        fields |= parser.parse_optional_attr_dict()
        if cls.MOVES or payload:
            region = Region(Block(arg_types=_elements(inputs + outputs)))
            try:
                cls._fill(region.block, payload)
            except KeyError as error:
                parser.raise_error(f"{error.args[0]} is not supported in {cls.name}", start)
        else:
            region = parser.parse_region(
                parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: _argument(parser))
            )
        results = [each.type for each in outputs if isinstance(each.type, TensorType)]
        made: Self = _created(cls, (inputs, outputs), results, fields, region)
        return made

    @classmethod
    def _fill(cls, block: Block, payload: tuple[str, dict[str, Attribute]] | None) -> None:
        *inputs, output = block.args
        value: SSAValue = block.args[0]
        if payload:
            operands = [output, *inputs] if cls.name == "linalg.reduce" else inputs
            block.add_op(op := scalar_op(payload[0], operands, output.type))
            op.properties |= payload[1]
            value = op.results[0]
        block.add_op(YieldOp(value))

    def print(self, printer: Printer) -> None:
        count = len(self.operands) // 2 if self.name == "linalg.reduce" else 1
        _print_operands(printer, self.operands[:-count], self.operands[-count:])
        if axes := self.dimensions or self.permutation:
            printer.print_string(f" {self.LIST} = {list(axes.get_values())}")
        elif self.LIST:
            printer.print_string(f" {self.LIST} = []")
        printer.print_op_attributes(self.attributes)
        if not self.MOVES:
            printer.print_string(" (")
            printer.print_list(self.body.block.args, printer.print_block_argument)
            printer.print_string(") ")
            printer.print_region(self.body, print_entry_block_args=False)

    def verify_(self) -> None:
        _verify_structure(self)


def _argument(parser: Parser) -> Parser.Argument:
    argument = parser.parse_argument()
    parser.parse_optional_location()
    return argument


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    name = "linalg.softmax"
    input = operand_def(TensorType)
    output = operand_def(TensorType)
    dimension = prop_def(IntegerAttr[I64])
    result = result_def(TensorType)
    assembly_format = (
        "attr-dict `dimension` `(` $dimension `)` `ins` `(` $input `:` type($input) `)`"
        " `outs` `(` $output `:` type($output) `)` `->` type($result)"
    )


@irdl_op_definition
class IndexOp(IRDLOperation):
    """xDSL allows it only in a `linalg.generic`."""

    name = "linalg.index"
    dim = prop_def(IntegerAttr[I64])
    result = result_def(IndexType)
    assembly_format = "$dim attr-dict `:` type($result)"


LINALG = patched(
    linalg.Linalg,
    [
        *(Generic, SoftmaxOp, IndexOp),
        *(defined(f"linalg.{name}", NamedOp, MEANING=named) for name, named in NAMED.items()),
        defined("linalg.map", PrimitiveOp, LIST="", MOVES=False),
        defined("linalg.reduce", PrimitiveOp, LIST="dimensions", MOVES=False),
        defined("linalg.broadcast", PrimitiveOp, LIST="dimensions", MOVES=True),
        defined("linalg.transpose", PrimitiveOp, LIST="permutation", MOVES=True),
    ],
    [
        irdl_attr_definition(type("Choice", (Choice,), {"name": f"linalg.{name}"}))
        for name in ("type_fn", "unary_fn", "binary_fn", "elementwise_kind")
    ],
)
