"""Plans on disk as JSON, so that a later process runs no pass and parses no MLIR."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue

from fusermlir.dialects import iter_domain
from fusermlir.dialects.attributes import Plain
from fusermlir.dialects.base import source_line
from fusermlir.dialects.scalar import ApplyOp
from fusermlir.dialects.target import Target
from fusermlir.dialects.tensor import MapOp
from fusermlir.index import Condition, Expr, Relation, call, product, total, var
from fusermlir.runtime.cache import disk, versions
from fusermlir.runtime.specialise.layouts import Layouts
from fusermlir.runtime.specialise.plan import Allocate, Buffer, Call, Input, Launch, Plan
from fusermlir.scalars.dtypes import DTYPES, DType
from fusermlir.scalars.functions import FUNCTIONS
from fusermlir.settings import Settings

Ranks: TypeAlias = tuple[tuple[str, int], ...]  # schedulers that pass over their first choice


class Entry(NamedTuple):
    plan: Plan
    cuda: tuple[str, ...]  # of each launch
    example: tuple[tuple[str, int], ...]  # the sizes that the passes saw
    lines: str | None  # the user's source lines, if the plan's messages cite any
    ranks: Ranks  # that tuning found


class Fingerprint(NamedTuple):
    """Of a fusion. Its source lines are apart, so that editing a script recompiles little."""

    ops: str
    lines: str

    @staticmethod
    def of(module: ModuleOp) -> Fingerprint:
        numbers: dict[SSAValue, int] = {}
        ops, lines = list[object](), []
        for op in module.walk():
            attributes = [
                (k, _text(v)) for k, v in (*op.properties.items(), *op.attributes.items())
            ]
            results = [(result.name_hint, _text(result.type)) for result in op.results]
            ops.append((op.name, [numbers[value] for value in op.operands], attributes, results))
            if isinstance(op, MapOp | ApplyOp | iter_domain.MapOp):
                ops.append(_definition_of(op.function.data))
            lines.append(source_line(op))
            for result in op.results:
                numbers[result] = len(numbers)
        return Fingerprint(disk.digest(ops), disk.digest(lines))


def _definition_of(function: str) -> str:
    """Another process may give the name of a user's function another meaning."""
    return FUNCTIONS[function].template if function in FUNCTIONS else ""


def _text(attribute: Attribute) -> str:
    return attribute.text() if isinstance(attribute, Plain) else str(attribute)


class StoredPlans(NamedTuple):
    """The plans for one fusion, layout, target and settings. They assume different sizes."""

    key: str
    lines: str

    @staticmethod
    def of(
        fusion: Fingerprint, layouts: Layouts, target: Target, settings: Settings
    ) -> StoredPlans:
        tools = versions.compiler(), versions.nvrtc()  # its spills decide the launch bounds
        key = disk.digest("plan", fusion.ops, layouts, target, settings, tools)
        return StoredPlans(key, fusion.lines)

    def store(
        self, plan: Plan, cuda: tuple[str, ...], example: dict[str, int], ranks: Ranks
    ) -> None:
        cites = any(launch.faults for launch in plan.launches)
        entry = Entry(plan, cuda, tuple(example.items()), self.lines if cites else None, ranks)
        variant = disk.digest(plan.assumed, entry.lines)
        disk.write(f"{self.key}-{variant}", json.dumps(_encode(entry)).encode())

    def entries(self) -> Iterator[Entry]:
        for payload in disk.variants(self.key):
            try:
                entry = _decode(json.loads(payload))
            except (ValueError, TypeError, LookupError, AttributeError):
                continue
            if isinstance(entry, Entry) and entry.lines in (None, self.lines):
                yield entry


_RECORDS = (Entry, Plan, Buffer, Input, Allocate, Call, Launch, Condition)


def _encode(value: Any) -> Any:
    """Whatever is not a JSON atom becomes a list that starts with the name of its kind."""
    if isinstance(value, Expr):
        terms = [
            (coefficient, *((atom.name, *atom.args) for atom in monomial))
            for monomial, coefficient in value.terms
        ]
        return ["Expr", value.offset, *map(_encode, terms)]
    if isinstance(value, tuple):
        return [type(value).__name__, *map(_encode, value)]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, DType):
        return ["DType", value.text]
    return ["Relation", value.value] if isinstance(value, Relation) else value


def _expr(offset: int, *terms: tuple[Any, ...]) -> Expr:
    products = (
        product(call(name, *args) if args else var(name) for name, *args in atoms) * coefficient
        for coefficient, *atoms in terms
    )
    return total([offset, *products])


_DECODERS: dict[str, Any] = {
    "Expr": _expr,
    "tuple": lambda *items: items,
    "complex": complex,
    "DType": DTYPES.__getitem__,
    "Relation": Relation,
} | {record.__name__: record for record in _RECORDS}


def _decode(value: Any) -> Any:
    return _DECODERS[value[0]](*map(_decode, value[1:])) if isinstance(value, list) else value
