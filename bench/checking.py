"""Compares a workload's results with the same function in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.workloads import Workload

Run = Callable[[Sequence[Tensor]], list[Tensor]]

# By the result's bytes an element. Eager rounds after every op, and has to pass as well.
_TOLERANCE = {2: 2**-5, 4: 2e-4, 8: 2e-4}


def as_list(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def check(workload: Workload, inputs: Sequence[Tensor], run: Run) -> list[Tensor]:
    """The results of `run`. Raises `AssertionError` unless they are right."""

    def seeded(arguments: Sequence[Tensor]) -> list[Tensor]:
        torch.manual_seed(0)
        return run(arguments)

    def rerun(*makers: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return seeded([make(x) for make, x in zip(makers, inputs, strict=True)])

    results = seeded(inputs)
    wide = [x.float() if x.is_floating_point() and x.element_size() < 4 else x for x in inputs]
    expected = workload.replay(rerun, *wide) if workload.replay else workload.function(*wide)
    declared = as_list(workload.function(*inputs))
    if [x.dtype for x in results] != [x.dtype for x in declared]:  # they set the floor
        raise AssertionError(f"the results' dtypes are {[x.dtype for x in results]}")
    for number, pair in enumerate(zip(results, as_list(expected), strict=True)):
        _compare(f"output {number}", *pair)
    return results


def _compare(what: str, result: Tensor, expected: Tensor) -> None:
    if result.shape != expected.shape:
        raise AssertionError(f"{what} has shape {list(result.shape)}, not {list(expected.shape)}")
    if not result.is_floating_point():
        if wrong := int((result != expected).sum()):
            raise AssertionError(f"{what}: {wrong} of {result.numel()} elements are wrong")
        return
    size = expected.float().abs()
    # Sums cancel, so an element may also be off by a share of the typical one.
    allowed = size.add_(size.mean()).mul_(_TOLERANCE[result.element_size()])
    if result.dtype is torch.float16:
        allowed += 2**-24  # its least subnormal
    error = (result.float() - expected).abs_()
    wrong = error.numel() - int((error <= allowed).sum())
    if wrong:
        raise AssertionError(
            f"{what}: {wrong} of {error.numel()} elements are wrong, by up to {error.max():.3g}"
        )
