"""Comparing a fusion's outputs with references, to a tolerance that follows from the fusion."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import product
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.host_memory import on_host
from fusermlir.runtime.signature import Signature
from fusermlir.runtime.specialize import only_program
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


def tolerances(module: ModuleOp, inputs: Sequence[Any]) -> tuple[float, float]:
    """Relative and absolute: by the coarsest float computed, and the longest sum."""
    program = only_program(module)
    signature = Signature.of(program)
    sizes = signature.bind(signature.accept(inputs), layouts=False)
    computed = [op for op in program.block.ops if not isinstance(op, ft.InputOp)]
    dtypes = [dtype_of(value) for op in computed for value in op.results]
    relative = max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    terms = 1
    for op in computed:
        if isinstance(op, ft.ReduceOp | ft.ScanOp):
            terms = max(terms, product(op.domain[a] for a in op.axes.data).evaluate(sizes))
        elif isinstance(op, ft.LibraryOp | ft.ScatterOp) and op.operands:
            terms = max([terms, *(n.evaluate(sizes) for n in shape_of(op.operands[0]))])
    # Sums are formed in at least Float.
    return relative, max(relative, min(relative, _TOLERANCES[DType.F32]) * math.sqrt(terms))


def _values(array: Any) -> Array:
    argument = arrays.describe(array if hasattr(array, "shape") else np.asarray(array))
    return decode(on_host(argument), argument.layout.dtype)


def compare(
    outputs: Sequence[Any], references: Sequence[Any], relative: float, absolute: float
) -> None:
    if len(outputs) != len(references):
        raise FusionError(f"the fusion gave {len(outputs)} outputs, expected {len(references)}")
    for number, pair in enumerate(zip(outputs, references, strict=True)):
        found, wanted = map(_values, pair)
        if found.shape != wanted.shape:
            shapes = f"{list(found.shape)}, expected {list(wanted.shape)}"
            raise FusionError(f"output {number} has shape {shapes}")
        if found.dtype.kind in "fc":
            right = np.isclose(found, wanted, relative, absolute, equal_nan=True)
        else:
            right = found == wanted
        if not np.all(right):
            first = tuple(np.argwhere(~right)[0].tolist())
            raise FusionError(
                f"output {number} differs from its reference in {np.sum(~right)} of {found.size}"
                f" elements: at {list(first)} it is {found[first]}, expected {wanted[first]}"
            )
