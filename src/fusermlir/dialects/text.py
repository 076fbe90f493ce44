"""IR as text: parsing, verifying and printing, with errors that say where."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Mapping
from io import StringIO
from itertools import accumulate

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr, UnknownLoc
from xdsl.ir import Operation, OpResult
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Location

from fusermlir.dialects import DIALECTS, upstream
from fusermlir.dialects.base import BrokenRule, Op
from fusermlir.dialects.builtin_syntax import MlirParser
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.plugins import PluginContext
from fusermlir.errors import FusionError

MAX_NESTING = 64


class InvalidIR(FusionError):
    """Malformed or invalid IR."""

    def __init__(self, complaint: str, location: Location | None) -> None:
        super().__init__(f"{location}: error: {complaint}" if location else complaint)
        self.complaint = complaint
        self.location = location


def make_context() -> PluginContext:
    context = PluginContext()
    for dialect in DIALECTS:
        context.load_dialect(dialect)
    upstream.register(context)
    return context


def parse_module(
    text: str,
    filename: str = "<text>",
    *,
    context: Context | None = None,
    first_line: int = 1,
    verify: bool = True,
) -> ModuleOp:
    """Parse and verify `text`. An op without a `loc` gets its own position in the file."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    parser = _LocatingParser(context or make_context(), text, filename, first_line)
    module = parser.parse_all()
    if verify:
        verify_module(module, parser.positions)
    return module


def verify_module(module: ModuleOp, positions: Mapping[Operation, Location] | None = None) -> None:
    """`module.verify()`, but the error names the position of the op and fits on a line."""

    def locate(op: Operation) -> Location | None:
        return (positions or {}).get(op) or location_of(op)

    # An op's verifier may look at the ops around it, so those must at least have their fields.
    parents = [
        (op, _verify_structure) for op in module.walk() if op.regions or op.parent_op() is module
    ]
    for op, check in (*parents, *((op, _verify_alone) for op in module.walk(region_first=True))):
        try:
            check(op)
        except BrokenRule as error:
            raise InvalidIR(str(error), locate(error.op)) from None
        except (DiagnosticException, FusionError) as error:
            complaint = " ".join(str(error).split())
            if op.name not in complaint:
                complaint = f"{op.name}: {complaint}"
            raise InvalidIR(complaint, locate(op)) from None
        except Exception as error:
            complaint = f"cannot verify {op.name}: {error!r}"
            raise InvalidIR(complaint, locate(op)) from error


def _verify_structure(op: Operation) -> None:
    if isinstance(op, Op):
        top = isinstance(op.parent_op(), ModuleOp)
        op.expect(top or not isinstance(op, ProgramOp), "cannot be inside another op")
        op.expect(not top or isinstance(op, ProgramOp), "must be inside a fuser.program")
        op.get_irdl_definition().verify(op)
        op.expect(not any(region.block.args for region in op.regions), "takes no block arguments")


def _verify_alone(op: Operation) -> None:
    op.verify(verify_nested_ops=False)


def location_of(op: Operation) -> Location | None:
    if not isinstance(where := op.location, FileLineColLoc):
        return None
    return Location(where.filename.data, where.line.data, where.column.data)


def print_module(op: Operation, *, locations: bool = False, generic: bool = False) -> str:
    stream = StringIO()
    Printer(stream, print_debuginfo=locations, print_generic_format=generic).print_op(op)
    return stream.getvalue() + "\n"


class _LocatingParser(MlirParser):
    """Remembers where each op starts, and bounds how deep ops nest."""

    def __init__(self, context: Context, text: str, filename: str, first_line: int) -> None:
        self.positions: dict[Operation, Location] = {}
        self._filename = StringAttr(filename)
        self._first_line = first_line
        self._line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
        self._open: list[type[Operation] | None] = []  # the ops being read, outermost first
        try:
            super().__init__(context, text, filename)
        except ParseError as error:  # the lexer reads one token ahead
            raise self._refusal(error) from None

    def parse_all(self) -> ModuleOp:
        try:
            return self.parse_module()
        except ParseError as error:
            raise self._refusal(error) from None
        except InvalidIR:
            raise
        except RecursionError:
            raise InvalidIR("nested too deeply", self._locate(self.pos)) from None
        except (DiagnosticException, FusionError, ValueError, ArithmeticError) as error:
            # Attributes check themselves as they are built.
            raise InvalidIR(" ".join(str(error).split()), self._locate(self.pos)) from None
        except Exception as error:
            raise InvalidIR(f"cannot parse this: {error!r}", self._locate(self.pos)) from error

    def parse_operation(self) -> Operation:
        where = self._locate(self.pos)
        if len(self._open) > MAX_NESTING:
            self.raise_error(f"ops nest more than {MAX_NESTING} deep")
        self._open.append(None)
        try:
            op = super().parse_operation()
        except ParseError as error:
            if (kind := self._open[-1]) is None or not upstream.is_borrowed(kind):
                raise
            # xDSL reads less than MLIR does, and mending the text would not help.
            complaint = f"{kind.name}: this op is not supported, nor can xDSL read it: {error.msg}"
            raise InvalidIR(complaint, where) from None
        finally:
            self._open.pop()
        if isinstance(op, Op) and not all(isinstance(v, OpResult) for v in op.operands):
            raise InvalidIR(f"{op.name}: an operand is not the result of an earlier op", where)
        self.positions[op] = where
        if isinstance(op.location, UnknownLoc):
            op.location = FileLineColLoc(self._filename, IntAttr(where.line), IntAttr(where.col))
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        kind = self._open[-1] = super()._get_op_by_name(name)
        return kind

    def parse_optional_str_literal(self) -> str | None:
        """xDSL prints other text than ASCII with escapes, and then lexes that as bytes."""
        escaped = self.parse_optional_bytes_literal()
        if escaped is None:
            return super().parse_optional_str_literal()
        return escaped.decode(errors="replace")

    def _refusal(self, error: ParseError) -> InvalidIR:
        complaint, text = " ".join(error.msg.split()), error.span.text[:40]
        if complaint == "Could not parse entire input!":
            found = repr(text) if text else "the end of the input"
            complaint = f"expected a fuser.program, got {found}"
        elif unknown := re.fullmatch(r"Operation (\S+) is not registered", complaint):
            # The parser has moved on to the next token, which may be on another line.
            start = error.span.input.content.rfind(unknown[1], 0, error.span.start)
            complaint = f"{unknown[1]} is not registered: it is unknown, or not supported"
            return InvalidIR(complaint, self._locate(error.span.start if start < 0 else start))
        elif complaint.startswith("Unexpected character"):
            complaint = f"unexpected character {text!a}"  # it may be invisible
        return InvalidIR(complaint, self._locate(error.span.start))

    def _locate(self, position: int) -> Location:
        line = bisect_right(self._line_starts, position) - 1
        column = position - self._line_starts[line] + 1
        return Location(self._filename.data, self._first_line + line, column)
