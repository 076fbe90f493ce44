"""`--verify-roundtrip`: IR must print and parse back, in its custom form and the generic one."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fusermlir.dialects.base import describe
from fusermlir.dialects.text import InvalidIR, parse_module, print_module
from fusermlir.errors import FusionError


def check_round_trip(module: ModuleOp, context: Context) -> None:
    for form in ("custom", "generic"):
        failure = f"--verify-roundtrip: the {form} form"
        try:
            text = print_module(module, generic=form == "generic")
            again = parse_module(text, context=context, verify=False)
        except InvalidIR as error:
            raise FusionError(f"{failure} does not parse: {error.complaint}") from None
        for op, old, new in zip_longest(module.walk(), _contents(module), _contents(again)):
            if old != new:
                op = op or module
                raise FusionError(describe(op, f"{failure} of {op.name} parses to something else"))


def _contents(module: ModuleOp) -> Iterator[object]:
    """Of each op. Attributes are compared as text, in which a NaN equals itself."""
    numbers: dict[SSAValue, int] = {}
    for op in module.walk():
        made = [*op.results, *(a for region in op.regions for b in region.blocks for a in b.args)]
        fields = {name: str(value) for name, value in (op.attributes | op.properties).items()}
        yield op.name, [numbers.get(v) for v in op.operands], fields, [str(v.type) for v in made]
        numbers.update({value: len(numbers) + n for n, value in enumerate(made)})
