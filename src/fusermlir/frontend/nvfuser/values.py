"""A definition as a graph to walk: its values, and the user's calls that make and read them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fusermlir.frontend.recording import Call, RecordedOps, Recorder


class Value:
    """What nvFuser lets one ask of a tensor or a scalar. Scheduling changes no answer."""

    _ops: RecordedOps

    def is_tensor(self) -> bool:
        return hasattr(type(self), "ndim")

    def is_symbolic(self) -> bool:
        """Whether it is not a constant."""
        return getattr(self, "_constant", None) is None

    def definition(self) -> RecordedOp | None:
        """None for an input or a constant."""
        made = (op for op in _ops_of(self._ops._recorder) if _is_among(self, op.outputs()))
        return next((op for op in made if not _is_among(self, op.inputs())), None)

    def uses(self) -> list[RecordedOp]:
        return [op for op in _ops_of(self._ops._recorder) if _is_among(self, op.inputs())]


@dataclass(frozen=True, eq=False)
class RecordedOp:
    """One call on `fd.ops`. Its inputs are the handles among its arguments, in their order."""

    _call: Call

    def inputs(self) -> list[Any]:
        return list(values_in([*self._call.args, *self._call.kwargs.values()]))

    def outputs(self) -> list[Any]:
        return list(values_in([self._call.result]))

    def input(self, index: int) -> Any:
        return self.inputs()[index]

    def output(self, index: int) -> Any:
        return self.outputs()[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordedOp) and other._call is self._call

    def __hash__(self) -> int:
        return id(self._call)

    def __repr__(self) -> str:
        return f"{self._call.method.__name__}({', '.join(map(repr, self.inputs()))})"


def values_in(items: Iterable[object]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, list):
            yield from values_in(item)


def _is_among(value: Value, others: Iterable[Value]) -> bool:
    return any(other is value for other in others)  # since a handle's == is an op


def _ops_of(recorder: Recorder) -> Iterator[RecordedOp]:
    for call in recorder.calls:
        if call.result is not None and not call.method.__name__.startswith("define_"):
            yield RecordedOp(call)
