"""Finds where a trace is wrong for sizes of 0 and 1. It takes each to be 2 or more, unasked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree

from fusermlir.torch.partition.symbols import symbol_hint


def least_sizes(program: ExportedProgram) -> Iterator[tuple[Any, int]]:
    """Each symbol at whose least values some shape would be another, with its lower bound."""
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = (size for x in inputs for size in getattr(x, "shape", [x]))
    symbolic = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = {
        s: symbol_hint(size.shape_env, s) for size in symbolic for s in size.expr.free_symbols
    }
    for symbol in sorted(symbols, key=str):
        bounds = program.range_constraints.get(symbol)
        for small in (1, 0) if bounds is None or bounds.lower <= 2 else ():
            if not _Rerun(program.graph_module, symbols | {symbol: small}).agrees(inputs):
                yield symbol, small + 1
                break


class _Rerun(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, values: dict[Any, int]) -> None:
        super().__init__(module)
        self.extra_traceback, self._values = False, values

    def agrees(self, inputs: list[Any]) -> bool:
        with FakeTensorMode(shape_env=ShapeEnv()):
            try:
                self.run(*map(self._example, inputs))
            except GuardOnDataDependentSymNode:
                pass  # it agrees as far as can be told
            except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
                return False
        return True

    def _example(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty(list(map(self._size, x.shape)), dtype=x.dtype, device=x.device)
        return self._size(x) if isinstance(x, torch.SymInt) else x

    def _size(self, size: Any) -> Any:
        """None if it depends on data."""
        if isinstance(size, int):
            return size
        known = size.node.expr.free_symbols <= self._values.keys()
        return int(size.node.expr.subs(self._values)) if known else None

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        for found, traced in zip(
            *map(pytree.tree_leaves, (result, n.meta.get("val"))), strict=False
        ):
            if isinstance(found, Tensor) and isinstance(traced, Tensor):
                pairs = zip(found.shape, map(self._size, traced.shape), strict=True)
                if any(isinstance(a, int) and b is not None and a != b for a, b in pairs):
                    raise ValueError(f"{n} has another shape")
        return result
