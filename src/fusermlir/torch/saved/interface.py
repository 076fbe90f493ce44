"""What an exported model takes and gives, and the checks of a call against that.

A *tree* is a nest of tuples, lists and dicts, whose leaves are numbered.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.index import Expr, Index
from fusermlir.torch.run.sequence import laid_out
from fusermlir.torch.saved.values import (
    constant_named,
    decoded,
    decoded_conditions,
    decoded_size,
    device_of_type,
)

_SEQUENCES = {"tuple": tuple, "list": list}


def built(tree: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    ((kind, parts),) = tree.items()
    if kind == "dict":
        return {key: built(part, leaves) for key, part in parts}
    return _SEQUENCES[kind](built(part, leaves) for part in parts)


def _leaves(tree: Any, given: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, int):
        yield name, given
        return
    ((kind, parts),) = tree.items()
    if kind == "dict":
        keys = [key for key, _ in parts]
        if not isinstance(given, Mapping) or set(given) != set(keys):
            found = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise FusionError(f"{name} must have the keys {keys}, got {found}")
    elif not isinstance(given, tuple | list) or len(given) != len(parts):
        found = str(len(given)) if isinstance(given, tuple | list) else f"a {type(given).__name__}"
        raise FusionError(f"{name} must have {len(parts)} items, got {found}")
    for key, part in parts if kind == "dict" else enumerate(parts):
        yield from _leaves(part, given[key], f"{name}[{key!r}]")


class _Sizes(dict[str, int]):
    """The symbols' values in one call, and where each is from."""

    def __init__(self) -> None:
        self.origins: dict[str, str] = {}

    def match(self, expected: Expr, found: int, what: str) -> None:
        for symbol in expected.variables - self.keys():  # torch allows only `a * symbol + b`
            start, next_up = (expected.evaluate({symbol: n}) for n in (0, 1))
            self[symbol], self.origins[symbol] = (found - start) // (next_up - start), what
        if (value := expected.evaluate(self)) != found:
            why = f"{expected}, {self.explain(expected)}" if expected.variables else value
            raise FusionError(f"{what} must be {why}, got {found}")

    def explain(self, *sizes: Expr) -> str:
        symbols = sorted({symbol for size in sizes for symbol in size.variables})
        return "where " + " and ".join(f"{s} = {self[s]} by {self.origins[s]}" for s in symbols)


class _Tensor(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: Index
    order: tuple[int, ...]
    changed: bool
    strided: bool

    def accept(self, x: Any, name: str, sizes: _Sizes) -> torch.Tensor:
        """Gives it, or a copy, laid out as the saved code expects."""
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
            raise FusionError(f"{name} must be a dense tensor, got a {type(x).__name__}")
        for what, expected, found in (
            ("have dtype", self.dtype, x.dtype),
            ("be on", self.device, x.device),
            ("have rank", len(self.shape), x.ndim),
        ):
            if found != expected:
                raise FusionError(f"{name} must {what} {expected}, got {found}")
        for axis, (extent, size) in enumerate(zip(self.shape, x.shape, strict=True)):
            sizes.match(extent, size, f"{name}.size({axis})")
        plain = laid_out(x.resolve_conj().resolve_neg(), self.order)
        if self.strided and (plain is not x or x.storage_offset()):
            raise FusionError(
                f"{name} is read by its strides, so it must be laid out as its example, from the"
                " start of its storage"
            )
        if not self.changed:
            return plain.clone() if plain.data_ptr() % WIDEST_ACCESS else plain
        if plain is not x:
            raise FusionError(f"{name} is changed in place, so it must be laid out as its example")
        return x


def _parameter(entry: dict[str, Any]) -> Any:
    if "dtype" not in entry:
        return decoded(entry["equals"], ())
    dtype, device = constant_named(entry["dtype"]), device_of_type(entry["device"])
    shape = tuple(map(decoded_size, entry["shape"]))
    return _Tensor(
        dtype, device, shape, tuple(entry["order"]), entry["changed"], entry.get("strided", False)
    )


class Interface:
    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self._args, self._kwargs = manifest["args"], manifest["kwargs"]
        self.parameters = list(map(_parameter, manifest["inputs"]))
        self.symbols = list(map(str, manifest["symbols"]))
        self._guards = list(map(decoded_conditions, manifest["guards"]))
        self._default_dtype = manifest.get("default_dtype") and constant_named(
            manifest["default_dtype"]
        )
        self._changed = [
            at for at, x in enumerate(self.parameters) if isinstance(x, _Tensor) and x.changed
        ]

    def accept(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The leaves, and then the values of the symbols."""
        named = [*_leaves(self._args, args, "args"), *_leaves(self._kwargs, kwargs, "kwargs")]
        sizes, leaves = _Sizes(), []
        if self._default_dtype not in (None, torch.get_default_dtype()):
            raise FusionError(
                f"an op of the model gives torch's default dtype, which must be"
                f" {self._default_dtype}, as when it was exported"
            )
        for (name, x), expected in zip(named, self.parameters, strict=True):
            if isinstance(expected, _Tensor):
                x = expected.accept(x, name, sizes)
            elif isinstance(expected, Expr):
                if type(x) is not int:
                    raise FusionError(f"{name} must be an int, got a {type(x).__name__}")
                sizes.match(expected, x, name)
            elif type(x) is not type(expected) or repr(x) != repr(expected):
                raise FusionError(f"{name} must be {expected!r}, as when it was exported")
            leaves.append(x)
        for guard in self._guards:
            if not any(condition.evaluate(sizes) for condition in guard):
                where = sizes.explain(*(condition.expr for condition in guard))
                needed = " or ".join(map(str, guard))
                raise FusionError(f"the model needs {needed}, which is not so {where}")
        for at in self._changed:
            for other, x in enumerate(leaves):
                if other != at and isinstance(x, torch.Tensor) and _overlap(leaves[at], x):
                    pair = f"{named[at][0]} is changed in place, and overlaps {named[other][0]}"
                    raise FusionError(pair)
        return [*leaves, *(sizes[symbol] for symbol in self.symbols)]


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of dense tensors."""
    starts = a.data_ptr(), b.data_ptr()
    return max(starts) < min(starts[0] + a.nbytes, starts[1] + b.nbytes)
