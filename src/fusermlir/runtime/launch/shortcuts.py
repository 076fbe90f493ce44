"""Recognises torch tensors like those of an earlier call, in about a microsecond."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from fusermlir.runtime.arrays.base import Run
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.launch.guards import Guards, entry_point
from fusermlir.runtime.python_source import PythonSource, tuple_text
from fusermlir.runtime.specialise.signature import Signature


class _Entry(NamedTuple):
    alike: Callable[..., bool] | None  # whether tensors have the same metadata
    rest: Hashable  # the part of the key that `alike` does not cover
    run: Run


def _tensor_guard(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """Dynamo compares types, dtypes, devices, shapes, strides and lazy signs in one C++ call."""
    try:
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        guard = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guard.check
    except (AttributeError, TypeError):  # it is private to torch, and the key works without it
        return None
    return check


class Shortcuts:
    """Its keys hold all that the general path looks at, save for overlap.

    `execute` tries the latest hit, then a key, and then the `general` path.
    """

    def __init__(
        self, signature: Signature, capacity: int, general: Callable[[Any, Any], list[Any]]
    ) -> None:
        self._entries: BoundedCache[Hashable, _Entry] = BoundedCache(capacity)
        self._tensors = [p.position for p in signature.parameters if not p.scalar]
        guards = Guards(signature)
        unpack = f"{tuple_text(guards.names)} = inputs"
        rest = tuple_text(["type(inputs)", "device", *guards.types, *guards.values])
        metadata = tuple_text(guards.metadata)
        self._key = PythonSource().define("inputs, device", [unpack, f"return {rest}, {metadata}"])
        body = [
            "global latest",
            "try:",
            f"    {unpack}",
            f"    rest = {rest}",
            "    alike, expected, run = latest",
            f"    if not (rest == expected and alike and alike{tuple_text(guards.tensors)}):",
            f"        entry = get((rest, {metadata}))",
            "        run = entry and entry.run",
            "        latest = entry or latest",
            "except Exception:  # not torch tensors, or wrong ones: the general path knows which",
            "    run = None",
            "return run(inputs) if run else general(inputs, device)",
        ]
        names = {"get": self._entries.get, "latest": (None, None, None), "general": general}
        self.execute = entry_point("inputs, *, device=None", body, **names)

    def add(self, inputs: Sequence[Any], device: Any, run: Run) -> None:
        key = self._key(inputs, device)
        alike = _tensor_guard([inputs[position] for position in self._tensors])
        self._entries.put(key, _Entry(alike, key[0], run))
