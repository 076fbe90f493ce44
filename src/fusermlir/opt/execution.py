"""Runs a program on NumPy arrays in storage dtypes, and compares what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects import host
from fusermlir.dialects.hardware import Space
from fusermlir.opt.inputs import parameters
from fusermlir.opt.leeway import Leeway
from fusermlir.opt.tolerance import distance
from fusermlir.runtime import load
from fusermlir.runtime.arrays.base import HOST
from fusermlir.runtime.arrays.numpy_arrays import NUMPY
from fusermlir.runtime.evaluation import call_results, returned_dtypes
from fusermlir.runtime.launch import library_calls
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.scalars.numpy_types import Array, decode, encode
from fusermlir.simulator import Library, evaluate, simulate

# Of an element's size plus its tensor's typical one. A narrow float may round the other way, and
# a wide one may be summed in another order.
_TOLERANCE = {
    **{DType.F8E8M0: 0.5, DType.F8E5M2: 2**-3, DType.F8E4M3: 2**-4},
    **{DType.BF16: 2**-7, DType.F16: 2**-10},
    **dict.fromkeys((DType.F32, DType.C64), 5e-5),
    **dict.fromkeys((DType.F64, DType.C128), 1e-11),
}


class Result(NamedTuple):
    """An output, or an input that the program changed."""

    dtype: DType
    values: Array

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.values.shape)}"


Results = dict[str, Result]


def execute(module: ModuleOp, arguments: list[Any], engine: str) -> Results:
    """`engine` is "evaluator", "sim" or "cuda"."""
    (program,) = host.programs(module)
    dtypes = returned_dtypes(program)
    inputs = {
        position: (buffer.dtype, arguments[position].tobytes())
        for position, (buffer, _) in parameters(program).items()
        if buffer.space is Space.GLOBAL
    }
    if engine == "cuda":
        outputs = load(module).execute_stored(arguments, device=engine)
    else:
        interpret = evaluate if engine == "evaluator" else simulate
        outputs = interpret(program, arguments, library=_numpy_library(program))
    results = {
        f"output {number}": Result(dtype, decode(output, dtype))
        for number, (dtype, output) in enumerate(zip(dtypes, outputs, strict=True))
    }
    for position, (dtype, before) in inputs.items():
        if arguments[position].tobytes() != before:
            results[f"input {position}"] = Result(dtype, decode(arguments[position], dtype))
    return results


def _numpy_library(program: host.ProgramOp) -> Library:
    """Library calls in NumPy, with narrow floats computed as float32."""
    calls = iter(call_results(program, program.example()))

    def call(
        function: str,
        options: dict[str, Number],
        operands: list[Any],
        operand_dtypes: list[DType],
        result_dtypes: list[DType],
    ) -> Sequence[Any]:
        given = [
            decode(x, dtype) if isinstance(x, np.ndarray) else x
            for x, dtype in zip(operands, operand_dtypes, strict=True)
        ]
        wanted = [(shape, dtype.widened) for shape, dtype in next(calls)]
        made = library_calls.call(NUMPY, HOST, function, options, given, wanted)
        return [encode(x.value, dtype) for x, dtype in zip(made, result_dtypes, strict=True)]

    return call


def difference(
    expected: Results, found: Results, leeway_of: Callable[[str], Leeway | None] = lambda _: None
) -> str | None:
    """The first way in which `found` is wrong. A leeway is costly, so it is asked for last."""
    for label in {**expected, **found}:
        if label not in expected or label not in found:
            missing = label in expected
            if label.startswith("input"):
                return f"{label} is {'not updated' if missing else 'overwritten'}"
            return f"{label} is {'missing' if missing else 'not expected'}"
        want, got = expected[label], found[label]
        if str(want) != str(got):
            return f"{label} is {got}, expected {want}"
        wrong = ~_close(want.values, got.values, want.dtype)
        if wrong.any() and (leeway := leeway_of(label)):
            wrong &= distance(got.values, want.values) > leeway.radius
            if not wrong.any() and (complaint := leeway.inaccuracy(want.values, got.values)):
                return f"{label} has {complaint}"
        if wrong.any():
            at = np.unravel_index(np.argmax(wrong), wrong.shape)
            return (
                f"{label}{[int(i) for i in at]} is {got.values[at]!s}, expected {want.values[at]!s}"
                f" ({wrong.sum()} of {wrong.size} elements differ)"
            )
    return None


def _close(want: Array, got: Array, dtype: DType) -> Array:
    if dtype.kind <= Kind.INTEGER:
        return np.asarray(want == got)
    sizes = np.abs(want[np.isfinite(want)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    tolerance = _TOLERANCE[dtype]
    with np.errstate(all="ignore"):
        return np.asarray(np.isclose(got, want, tolerance, tolerance * typical, equal_nan=True))
