"""Ops of other packages' dialects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusermlir.dialects.base import is_foreign
from fusermlir.dialects.tensor import TensorOp
from fusermlir.errors import FusionError
from fusermlir.frontend.handles import Tensor
from fusermlir.frontend.ops.family import Family
from fusermlir.frontend.recording import recorded


class PluginOps(Family):
    @recorded
    def emit(self, op: type[TensorOp], operands: Sequence[Tensor], **properties: Any) -> Any:
        """The results have the op's `implied_types`. A pass among `passes=` must lower it."""
        if not isinstance(op, type) or not issubclass(op, TensorOp):
            raise TypeError(f"expected a subclass of TensorOp, got {op!r}")
        if unknown := sorted(properties.keys() - op.get_irdl_definition().properties.keys()):
            raise FusionError(f"{op.name} has no property {unknown[0]!r}")
        values = [self._tensor(operand)._value for operand in operands]
        made = self._graph.insert(op.make(values, **properties))
        if not is_foreign(made):
            raise FusionError(f"{op.name} is no plugin's op: use the other methods of fd.ops")
        made.verify()
        results = tuple(map(self._wrap, made.results))
        return results[0] if len(results) == 1 else results
