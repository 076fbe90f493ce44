"""Comparing a fusion's outputs with references, to a tolerance that follows from the fusion."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import product
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.host_memory import on_host
from fusermlir.runtime.specialise.layouts import only_program
from fusermlir.runtime.specialise.signature import Signature
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array, decode

# Two units in the last place for narrow floats; for the others, room for a chain of ops.
_TOLERANCES = {
    DType.F8E8M0: 1.0,
    DType.F8E5M2: 0.5,
    DType.F8E4M3: 0.25,
    DType.BF16: 2**-6,
    DType.F16: 2**-9,
    DType.F32: 1e-5,
    DType.C64: 1e-5,
    DType.F64: 1e-10,
    DType.C128: 1e-10,
}


@contextmanager
def random_state_kept(inputs: Sequence[Any]) -> Iterator[None]:
    """Whatever is drawn inside is drawn again afterwards."""
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules:
            torch = sys.modules["torch"]
            tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
            gpus = {x.device.index for x in tensors if x.is_cuda}
            if not tensors and torch.cuda.is_available():  # the results are then on the GPU
                gpus = {torch.cuda.current_device()}
            stack.enter_context(torch.random.fork_rng(sorted(gpus)))
        yield


def copied(array: Any) -> Any:
    argument = arrays.describe(array)
    return argument.library.copy(argument)


def _terms(op: Operation, sizes: dict[str, int]) -> int:
    """At most how many numbers `op` adds up for one element."""
    if isinstance(op, ft.ReduceOp | ft.ScanOp):
        return int(product(op.domain[axis] for axis in op.axes.data).evaluate(sizes))
    if isinstance(op, ft.LibraryOp | ft.ScatterOp) and op.operands:
        return max((n.evaluate(sizes) for n in shape_of(op.operands[0])), default=1)
    return 1


def tolerances(module: ModuleOp, inputs: Sequence[Any]) -> tuple[list[float], list[float]]:
    """Relative and absolute, for each output and then each update.

    They follow from the coarsest float and the longest sum on the way to that result.
    """
    program = only_program(module)
    signature = Signature.of(program)
    sizes = signature.bind(signature.accept(inputs), layouts=False)
    found: dict[object, tuple[float, int]] = {}
    for op in program.block.ops:
        before = [found[value.owner] for value in op.operands]
        rounded = () if isinstance(op, ft.InputOp) else op.results
        own = (_TOLERANCES.get(dtype_of(value), 0.0) for value in rounded)
        coarsest = max((*own, *(relative for relative, _ in before)), default=0.0)
        found[op] = coarsest, max((_terms(op, sizes), *(terms for _, terms in before)))
    kinds = (ft.OutputOp, ft.UpdateOp)
    results = [found[op] for kind in kinds for op in program.block.ops if isinstance(op, kind)]
    # Sums are formed in at least Float.
    absolute = [max(r, min(r, _TOLERANCES[DType.F32]) * math.sqrt(terms)) for r, terms in results]
    return [relative for relative, _ in results], absolute


def _values(array: Any) -> Array:
    argument = arrays.describe(array if hasattr(array, "shape") else np.asarray(array))
    return decode(on_host(argument), argument.layout.dtype)


def compare(
    outputs: Sequence[Any], references: Sequence[Any], relative: list[float], absolute: list[float]
) -> None:
    if len(outputs) != len(references):
        raise FusionError(f"the fusion gave {len(outputs)} outputs, expected {len(references)}")
    for number, pair in enumerate(zip(outputs, references, strict=True)):
        found, wanted = map(_values, pair)
        if found.shape != wanted.shape:
            shapes = f"{list(found.shape)}, expected {list(wanted.shape)}"
            raise FusionError(f"output {number} has shape {shapes}")
        if found.dtype.kind in "fc":
            right = np.isclose(found, wanted, relative[number], absolute[number], equal_nan=True)
        else:
            right = found == wanted
        if not np.all(right):
            first = tuple(np.argwhere(~right)[0].tolist())
            raise FusionError(
                f"output {number} differs from its reference in {np.sum(~right)} of {found.size}"
                f" elements: at {list(first)} it is {found[first]}, expected {wanted[first]}"
            )
