"""Compares a workload's results with the same function in float32."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bench.workloads import Workload

Run = Callable[[Sequence[Tensor]], list[Tensor]]

# By the result's bytes an element. Eager rounds after every op, and has to pass as well.
_TOLERANCE = {2: 2**-5, 4: 2e-4, 8: 2e-4}
_TIMES_EAGERS = 3
_LEAST_DISTANCE = {torch.bfloat16: 2**-8, torch.float32: 2e-4}
_HUGE = 1e12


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
    declared = results  # their dtypes set the floor
    with suppress(RuntimeError):  # eager refuses some mixtures of dtypes that compilers take
        declared = as_list(workload.function(*inputs))
    if [x.dtype for x in results] != [x.dtype for x in declared]:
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


def compare_beside_eager(
    results: Sequence[Tensor], eagers: Sequence[Tensor], exact: Sequence[Tensor]
) -> None:
    """For work that rounds on the way, where a compiler may round less, and a ReLU then flip.

    Each result's distance from the `exact` one may be a few times that of eager's.
    """
    for number, (result, eager, wide) in enumerate(zip(results, eagers, exact, strict=True)):
        if (result.shape, result.dtype) != (eager.shape, eager.dtype):
            raise AssertionError(f"output {number} is {result.dtype} of {list(result.shape)}")
        ours, its = _distance(result, wide), _distance(eager, wide)
        if not ours <= _TIMES_EAGERS * its + _LEAST_DISTANCE.get(result.dtype, 0):
            raise AssertionError(f"output {number} is off by {ours:.2g}, and eager's by {its:.2g}")


def _distance(result: Tensor, exact: Tensor) -> float:
    """The share of integers that differ, or the error's norm as a share of the exact norm."""
    if not result.is_floating_point():
        return int((result != exact).sum()) / max(result.numel(), 1)
    # Attention masks hold the least float, whose square would overflow.
    result, exact = (x.float().clamp(-_HUGE, _HUGE) for x in (result, exact))
    return float(result.sub_(exact).norm()) / max(float(exact.norm()), 1e-30)
