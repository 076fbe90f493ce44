"""Recognises torch tensors like those of an earlier call, in about a microsecond."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.runtime.arrays.base import Run
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.launch import faults
from fusermlir.runtime.python_source import PythonSource, tuple_text
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.scalars.dtypes import Kind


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
        rest, metadata = ["type(inputs)", "device"], []
        for parameter in signature.parameters:
            x = f"x{parameter.position:d}"
            if not parameter.scalar:
                rest.append(f"{x}.data_ptr() % {WIDEST_ACCESS}")
                metadata += [f"type({x})", f"{x}.dtype", f"{x}.device", f"{x}.shape"]
                metadata += [f"{x}.stride()", f"{x}.is_neg()"]
                metadata += [f"{x}.is_conj()"] * (parameter.dtype.kind is Kind.COMPLEX)
                continue
            rest.append(f"type({x})")
            if parameter.equals is not None:
                rest.append(x)
            elif parameter.dtype.kind is Kind.INTEGER:
                low, high = parameter.dtype.limits
                rest.append(f"{low} <= {x} <= {high}")
        unpack = tuple_text(f"x{p.position:d}" for p in signature.parameters) + " = inputs"
        tensors = tuple_text(f"x{position:d}" for position in self._tensors)
        keys = [unpack, f"return {tuple_text(rest)}, {tuple_text(metadata)}"]
        self._key = PythonSource().define("inputs, device", keys)
        body = [
            "global latest",
            "if pages:",
            "    check_faults()",
            "try:",
            f"    {unpack}",
            f"    rest = {tuple_text(rest)}",
            "    alike, expected, run = latest",
            f"    if not (rest == expected and alike and alike{tensors}):",
            f"        entry = get((rest, {tuple_text(metadata)}))",
            "        run = entry and entry.run",
            "        latest = entry or latest",
            "except Exception:  # not torch tensors, or wrong ones: the general path knows which",
            "    run = None",
            "return run(inputs) if run else general(inputs, device)",
        ]
        self.execute: Callable[..., list[Any]] = PythonSource().define(
            "inputs, *, device=None",
            body,
            pages=faults.pages,
            check_faults=faults.check,
            get=self._entries.get,
            latest=(None, None, None),
            general=general,
        )

    def add(self, inputs: Sequence[Any], device: Any, run: Run) -> None:
        key = self._key(inputs, device)
        alike = _tensor_guard([inputs[position] for position in self._tensors])
        self._entries.put(key, _Entry(alike, key[0], run))
