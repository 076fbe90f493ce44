"""Runs a program on the tensor evaluator, for arrays of any kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusermlir.dialects.host import CallOp, ProgramOp, ReturnOp
from fusermlir.dialects.tensor import LibraryOp, OutputOp, SizeOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.runtime.arrays.base import Argument, Library
from fusermlir.runtime.arrays.host_memory import on_host, write_back
from fusermlir.runtime.launch import library_calls
from fusermlir.scalars.dtypes import DType, Number


def evaluated(
    program: ProgramOp,
    arguments: Sequence[Any],
    sizes: Mapping[str, int],
    home: tuple[Library, int],
    updated: Sequence[int],
) -> list[Any]:
    """`home` is the kind and the device of the results, and of library calls."""
    from fusermlir.simulator import evaluate

    library, device = home
    stored = [on_host(a) if isinstance(a, Argument) else a for a in arguments]

    def call_library(
        function: str,
        options: dict[str, Number],
        operands: Sequence[Any],
        operand_dtypes: Sequence[DType],
        result_dtypes: Sequence[DType],
    ) -> list[Any]:
        given = [
            library.from_host(x, dtype, device) if isinstance(x, np.ndarray) else x
            for x, dtype in zip(operands, operand_dtypes, strict=True)
        ]
        wanted = next(calls)
        made = library_calls.call(library, device, function, options, given, wanted)
        return [on_host(result) for result in made]

    calls = iter(call_results(program, sizes))
    results = evaluate(program, stored, sizes=dict(sizes), library=call_library)
    for position in updated:
        write_back(arguments[position], stored[position])
    pairs = zip(results, returned_dtypes(program), strict=True)
    return library.returned([library.from_host(np.asarray(x), dtype, device) for x, dtype in pairs])


def call_results(
    program: ProgramOp, sizes: Mapping[str, int]
) -> list[list[tuple[tuple[int, ...], DType]]]:
    """The shapes and dtypes of each library call's results, in the order that they run."""
    known = dict(sizes)
    for named in (op for op in program.block.ops if isinstance(op, SizeOp)):
        known[named.defined_size] = int(named.value.data.evaluate(known))
    return [
        [(tuple(int(n.evaluate(known)) for n in shape_of(r)), dtype_of(r)) for r in op.results]
        for op in program.block.ops
        if isinstance(op, CallOp | LibraryOp)
    ]


def returned_dtypes(program: ProgramOp) -> list[DType]:
    returning = (op for op in program.block.ops if isinstance(op, OutputOp | ReturnOp))
    return [dtype_of(value) for op in returning for value in op.operands]
