"""The entries under one key. Traces may assume things of dynamic sizes, so there are several."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fusermlir.runtime.cache import disk
from fusermlir.torch.cache.entries import Entry, pickled, unpickled
from fusermlir.torch.cache.keys import Uncacheable
from fusermlir.torch.dynamo_graph import example_of
from fusermlir.torch.partition.symbols import hint


class Stored(NamedTuple):
    key: str
    guards: str | None  # a Python expression of the graph's sizes
    entry: Entry

    def write(self) -> None:
        """The entry as it is now, which may have more cuts of its backward graph than before."""
        header = json.dumps(self.guards).encode()
        disk.write(f"{self.key}-{disk.digest(header)}", header + b"\n" + pickled(self.entry))


class StoredGraphs:
    """Made before the trace, so that it can tell which guards the trace adds."""

    def __init__(self, key: str, module: fx.GraphModule) -> None:
        self._key, self._context = key, TracingContext.get()
        self._shapes = cast(Any, self._context.fake_mode).shape_env
        self._known_guards = len(self._shapes.guards)
        examples = map(example_of, module.graph.find_nodes(op="placeholder"))
        sizes = (x for x in examples if isinstance(x, torch.SymInt))
        self._sizes = [size for size in sizes if not free_unbacked_symbols(size)]

    def find(self) -> Stored | None:
        """One whose guards hold. Dynamo will check them at each call, as it would after a trace."""
        for payload in disk.variants(self._key):
            header, _, rest = payload.partition(b"\n")
            try:
                guards = json.loads(header)
                if not self._hold(guards, list(map(hint, self._sizes))):
                    continue
                entry = unpickled(rest)
            except Exception:  # as when it needs a module that is gone
                continue
            self._hold(guards, self._sizes)
            return Stored(self._key, guards, entry)
        return None

    def add(self, entry: Entry) -> Stored:
        stored = Stored(self._key, self._guards_of_trace(), entry)
        stored.write()
        return stored

    def _hold(self, guards: str | None, sizes: list[Any]) -> bool:
        return not guards or bool(self._shapes.evaluate_guards_expression(guards, sizes))

    def _guards_of_trace(self) -> str | None:
        if self._context.guards_context.aotautograd_guards:
            raise Uncacheable("it changes inputs that share memory")
        symbols = {symbol for size in self._sizes for symbol in size.node._expr.free_symbols}
        for guard in self._shapes.guards[self._known_guards :]:
            if not guard.expr.free_symbols <= symbols:
                raise Uncacheable(f"its trace assumes {guard.expr}, which is not about its sizes")
        pruned = self._shapes.get_pruned_guards(self._sizes)
        guards: str | None = self._shapes.produce_guards_expression(self._sizes, guards=pruned)
        return guards
