"""Writes the Python that tells whether torch tensors are like those a launcher was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.runtime.arrays.base import Argument, Run
from fusermlir.runtime.launch import faults
from fusermlir.runtime.python_source import PythonSource
from fusermlir.runtime.specialise import overlap
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.scalars.dtypes import Kind


class Guards:
    """All that the general path looks at, save for overlap, as expressions of `names`."""

    def __init__(self, signature: Signature) -> None:
        self.names = [f"x{parameter.position:d}" for parameter in signature.parameters]
        self.tensors: list[str] = []
        self.metadata: list[str] = []  # of the tensors
        self.types: list[str] = []  # of the scalars
        self.values: list[str] = []  # what may differ between calls that agree in all the rest
        for x, parameter in zip(self.names, signature.parameters, strict=True):
            if not parameter.scalar:
                self.tensors.append(x)
                self.values.append(f"{x}.data_ptr() % {WIDEST_ACCESS}")
                self.metadata += [f"type({x})", f"{x}.dtype", f"{x}.device", f"{x}.shape"]
                self.metadata += [f"{x}.stride()", f"{x}.is_neg()"]
                self.metadata += [f"{x}.is_conj()"] * (parameter.dtype.kind is Kind.COMPLEX)
                continue
            self.types.append(f"type({x})")
            if parameter.equals is not None:
                is_float = parameter.dtype.kind is Kind.FLOAT  # whose == errs on NaN and -0.0
                self.values.append(f"float({x}).hex()" if is_float else x)
            elif parameter.dtype.kind is Kind.INTEGER:
                low, high = parameter.dtype.limits
                self.values.append(f"({low} <= {x} <= {high})")

    def differences(self, arguments: Sequence[Any]) -> str:
        """A test of whether any of `values` is not as in these arguments."""
        examples = [_Example(a.address) if isinstance(a, Argument) else a for a in arguments]
        read = PythonSource().define(", ".join(self.names), [f"return [{', '.join(self.values)}]"])
        pairs = zip(self.values, read(*examples), strict=True)
        return " or ".join(f"{value} != {expected!r}" for value, expected in pairs)


class _Example:
    """A tensor that may be fake, and so have no pointer to read."""

    def __init__(self, address: int) -> None:
        self.data_ptr = lambda: address


def entry_point(parameters: str, body: Sequence[str], **names: object) -> Callable[..., list[Any]]:
    """A function that begins, as every call does, by raising what an earlier kernel reported."""
    body = ["if pages:", "    check_faults()", *body]
    function: Callable[..., list[Any]] = PythonSource().define(
        parameters, body, pages=faults.pages, check_faults=faults.check, **names
    )
    return function


def unless_overlapping(
    run: Run, arguments: Sequence[Any], updated: Sequence[int], otherwise: Run
) -> Run:
    """For torch tensors like `arguments`, of which those at `updated` must overlap no other."""
    if not updated:
        return run
    spans = {p: a.layout.span() for p, a in enumerate(arguments) if isinstance(a, Argument)}
    written = frozenset(updated)
    cleared: list[int] = []

    def guarded(inputs: Sequence[Any]) -> list[Any]:
        nonlocal cleared
        addresses = [inputs[position].data_ptr() for position in spans]
        if addresses != cleared:
            starts = zip(spans.items(), addresses, strict=True)
            placed = {p: (start + low, start + high) for (p, (low, high)), start in starts}
            if any(overlap.clashes(placed, written)):
                return otherwise(inputs)
            cleared = addresses
        return run(inputs)

    return guarded
