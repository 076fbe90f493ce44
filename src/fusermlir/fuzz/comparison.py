"""One call of a fusion, compared with the tensor evaluator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from fusermlir.dialects import tensor
from fusermlir.dialects.host import ProgramOp, programs
from fusermlir.dialects.target import target_named
from fusermlir.dialects.text import make_context
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import data_type_of, element_type
from fusermlir.frontend.definition import FusionDefinition
from fusermlir.fuzz.inputs import Arrays, Input
from fusermlir.opt.leeway import Leeway, unrounded
from fusermlir.opt.tolerance import distance, radii
from fusermlir.passes.remarks import listening
from fusermlir.passes.tensor.chain_contractions import CHAINED, ChainContractions
from fusermlir.runtime.program import Kernel, Program
from fusermlir.runtime.specialise.placement import target_for
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.scalars.numpy_types import Array


class Mismatch(FusionError):
    """A compiled fusion gave an answer that rounding cannot explain."""


class Refused(FusionError):
    """The evaluator refuses the call, so there is no right answer to compare with."""


class Tally(NamedTuple):
    """The elements compared, and how many of them had no finite tolerance, and what ran."""

    elements: int
    undecided: int
    kernels: Sequence[Kernel]


def check(
    fd: FusionDefinition,
    inputs: Sequence[Input | Number],
    *,
    device: str = "sim",
    torch: bool = False,
    sms: int | None = None,
    arch: int | None = None,
    passes: Sequence[ModulePass] | None = None,
    compile_only: bool = False,
) -> Tally:
    """Runs `fd` on `device`, and raises `Mismatch` unless it does what the evaluator does.

    That covers the results, the inputs that it updates, and all other memory of the inputs.
    `torch` passes torch tensors in place of NumPy arrays. With `sms` it is scheduled for a GPU of
    that many multiprocessors, and with `arch` the simulator is such a GPU. `passes` replaces the
    pipeline. With `compile_only` nothing runs, so the tensors may be of any size.
    """
    target = target_named(f"sm_{arch}") if arch and device == "sim" else None
    target = target if sms is None else replace(target or target_for(()), sms=sms)
    if compile_only:
        blank = _Call(Arrays(torch=torch, filled=False), inputs).arguments
        return Tally(0, 0, fd.compile(blank, target=target, passes=passes).kernels)
    program = next(programs(fd.module()))
    with _refusing():
        reference = _Call(Arrays(torch=torch), inputs)
        reference.finish(fd.evaluate(reference.arguments))
    call = _Call(Arrays(torch=torch, device=device), inputs)
    compiled = fd.compile(call.arguments, target=target, passes=passes)
    chained = _chained(compiled)
    with _refusing():
        fresh = _Call(Arrays(), inputs).arguments
        allowed = radii(program, fresh, sizes := _sizes(program, fresh), chained)
        # Over many keys, a chain's bound is as large as its result.
        exact = unrounded(program, fresh, sizes) if chained else [None] * len(allowed)
    runner = fd if passes is None and target is None else compiled
    call.finish(runner.execute(call.arguments, device=device))

    if len(call.results) != len(reference.results):
        raise Mismatch(f"expected {len(reference.results)} results, got {len(call.results)}")
    results = enumerate(zip(call.results, reference.results, strict=True))
    sinks = (op for op in program.block.ops if isinstance(op, tensor.OutputOp | tensor.UpdateOp))
    for op, leeway in zip(sinks, map(Leeway, allowed, exact), strict=True):
        if isinstance(op, tensor.OutputOp):
            number, (got, expected) = next(results)
            _compare(f"result {number}", dtype_of(op.value), got, expected, leeway)
        else:
            assert isinstance(op.input.owner, tensor.InputOp)
            position = op.input.owner.position.data
            got, expected = call.tensors[position], reference.tensors[position]
            _compare(f"updated input {position}", dtype_of(op.value), got, expected, leeway)
            got[...] = expected
    for position, memory in call.memories.items():
        if memory.tobytes() != reference.memories[position].tobytes():
            raise Mismatch(f"wrong write: the memory of input {position} changed where it must not")
    undecided = sum(int(np.isinf(r).sum()) for r in allowed)
    return Tally(sum(r.size for r in allowed), undecided, compiled.kernels)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except FusionError as error:
        raise Refused(str(error)) from error


def _chained(compiled: Program) -> set[int]:
    """The positions of the products that end a chain. Sizes, target and settings decide that."""
    if not any(kernel.scheduler == "chains" for kernel in compiled.kernels):
        return set()
    module, context = compiled.source, make_context()
    positions = {op: at for at, op in enumerate(next(programs(module)).block.ops)}
    heard: set[tuple[Operation, str]] = set()
    with listening(lambda op, text: heard.add((op, text))):
        for step in compiled.passes:
            step.apply(context, module)
            if isinstance(step, ChainContractions):
                break
    return {at for op, at in positions.items() if (op, CHAINED) in heard}


class _Call:
    """Fresh arguments, and after `finish` all that the call left behind, on the host."""

    def __init__(self, arrays: Arrays, inputs: Sequence[Input | Number]) -> None:
        self._arrays = arrays
        self._specs = {at: spec for at, spec in enumerate(inputs) if isinstance(spec, Input)}
        self._placed = {at: arrays.place(spec) for at, spec in self._specs.items()}
        self.arguments = [
            self._placed[at][1] if at in self._placed else given for at, given in enumerate(inputs)
        ]

    def finish(self, results: Sequence[Any]) -> None:
        def stored(array: Any) -> Array:
            return self._arrays.stored(array, element_type(data_type_of(array.dtype)))

        self.results = [stored(result).copy() for result in results]
        self.memories = {at: stored(memory) for at, (memory, _) in self._placed.items()}
        self.tensors = {at: spec.view(self.memories[at]) for at, spec in self._specs.items()}


def _sizes(program: ProgramOp, arguments: Sequence[Any]) -> dict[str, int]:
    sizes = {}
    for op in program.block.ops:
        if isinstance(op, tensor.InputOp):
            argument = arguments[op.position.data]
            pairs = list(zip(shape_of(op.result), np.shape(argument), strict=True))
            for extent, value in pairs if op.equals is None else [(op.equals.data, argument)]:
                if extent.name is not None:
                    sizes[extent.name] = int(value)
    return sizes


def _compare(what: str, dtype: DType, got: Array, expected: Array, leeway: Leeway) -> None:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise Mismatch(
            f"wrong type: {what} is {got.dtype}{list(got.shape)}, "
            f"expected {expected.dtype}{list(expected.shape)}"
        )
    got, expected = numpy_types.decode(got, dtype), numpy_types.decode(expected, dtype)
    wrong = distance(got, expected) > leeway.radius
    if wrong.any():
        at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        raise Mismatch(
            f"wrong values: {wrong.sum()} of {wrong.size} in {what}; at {list(at)} "
            f"got {got[at]}, expected {expected[at]} within {leeway.radius[at]:.3g}"
        )
    if complaint := leeway.inaccuracy(expected, got):
        raise Mismatch(f"wrong values: {what} has {complaint}")
