"""The way in from upstream MLIR. The conversion itself is imported only when there is some."""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects.upstream import upstream_ops


class ConvertLinalgToFtensor(ModulePass):
    """Turn each `func.func` of upstream `linalg` on tensors into a program of `ftensor`.

    `fuser-pipeline` begins with it where there is one. See [upstream MLIR](upstream.md).
    """

    name = "convert-linalg-to-ftensor"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if upstream_ops(op):
            from fusermlir.upstream.functions import convert_module

            convert_module(op)
