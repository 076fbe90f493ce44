"""Compares a compiled function with eager torch, and tells our faults from torch's own."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from fusermlir.fuzz.comparison import Mismatch
from fusermlir.fuzz.torch_programs.eager_modes import Rounding
from fusermlir.fuzz.torch_programs.observation import Model, Observation, observe
from fusermlir.fuzz.torch_programs.operands import Operand
from fusermlir.torch import backend, reports
from fusermlir.torch.rewrite import in_place

_ULPS = 4  # of a tensor's largest element, by which any element may differ
_NOISY_RUNS = 24
_SPREADS = 4  # of the noisy runs' results, by which an element may differ besides
# Torch's getting one of these wrong is no excuse for a wrong value of ours.
_HARMLESS = {"strides", "sharing", "requires_grad"}


class Difference(NamedTuple):
    aspect: str
    message: str


@dataclass
class Verdict:
    fault: Difference | None = None
    is_torchs: bool = False  # whether backend="aot_eager" has the fault too


def check(
    function: Callable[..., Sequence[Tensor]],
    calls: Sequence[Sequence[Operand]],
    *,
    device: str = "sim",
    dynamic: bool | None = None,
    as_if_large: bool = False,
    products: str = "auto",
) -> None:
    """Raises `Mismatch` if, compiled once and called with each of `calls`, it is unlike eager.

    `as_if_large` has small inputs written in place, as large ones are.
    """
    verdict = Trial(function, calls, device, dynamic, as_if_large, products).verdict()
    if verdict.fault:
        raise Mismatch(verdict.fault.message + " (as under aot_eager)" * verdict.is_torchs)


class Trial:
    """Making one runs eager torch, and passes on what that raises."""

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        calls: Sequence[Sequence[Operand]],
        device: str,
        dynamic: bool | None,
        as_if_large: bool,
        products: str = "auto",
    ) -> None:
        self._model, self._calls = Model(function), calls
        self._device = "cpu" if device == "sim" else device
        self._dynamic, self._as_if_large = dynamic, as_if_large
        self._options = {"simulate": True, "cache": False, "products": products}
        self._spreads: dict[int, dict[str, Tensor]] = {}
        with self._settings():
            self._expected = [self._observe(self._model, call) for call in range(len(calls))]

    def verdict(self) -> Verdict:
        with self._settings():
            ours = self._differences(backend=backend, options=self._options)
            if not ours:
                return Verdict()
            theirs = {fault.aspect for fault in self._differences(backend="aot_eager")}
        only_ours = [fault for fault in ours if fault.aspect not in theirs]
        if only_ours and theirs <= _HARMLESS:
            return Verdict(only_ours[0])
        return Verdict(ours[0], is_torchs=True)

    def _settings(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        cudnn = torch.backends.cudnn
        stack.enter_context(cudnn.flags(enabled=cudnn.enabled, allow_tf32=False))
        if self._as_if_large:
            stack.enter_context(patch.object(in_place, "SMALLEST_SAVING", -float("inf")))
        return stack

    def _observe(self, run: Callable[..., Any], call: int) -> Observation:
        return observe(self._model, run, self._calls[call], self._device)

    def _differences(self, **settings: Any) -> list[Difference]:
        torch.compiler.reset()
        reports(clear=True)
        run = torch.compile(self._model, dynamic=self._dynamic, **settings)
        found: list[Difference] = []
        for call in range(len(self._calls)):
            try:
                seen = self._observe(run, call)
            except Exception as error:  # of any kind: a crash is a finding
                gist = " ".join(str(error).split())[:300]
                return [Difference("error", f"call {call}: {type(error).__name__}: {gist}"), *found]
            found += (Difference(a, f"call {call}: {m}") for a, m in self._compare(seen, call))
        reasons = {entry.reason for report in reports() for entry in report.unfused}
        return found + [Difference("refusal", x) for x in reasons if x.startswith("the compiler")]

    def _compare(self, seen: Observation, call: int) -> Iterator[tuple[str, str]]:
        expected = self._expected[call]
        for name in expected.tensors | seen.tensors:
            ours, theirs = seen.tensors.get(name), expected.tensors.get(name)
            # A gradient that nothing flows to may be missing, or zero.
            if ours is None or theirs is None:
                if expected.tensors.get(name, ours).any():  # type: ignore[union-attr]
                    yield "values", f"{name} is {'missing' if ours is None else 'not zero'}"
            elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                yield "type", f"{name} is {_type_of(ours)}, not {_type_of(theirs)}"
            else:
                if wrong := self._wrong_values(name, call, ours.detach(), theirs.detach()):
                    yield "values", f"{name} has {wrong}"
                if _steps(ours) != _steps(theirs):
                    yield "strides", f"{name} has strides {ours.stride()}, not {theirs.stride()}"
                if ours.requires_grad != theirs.requires_grad:
                    yield "requires_grad", f"{name} has requires_grad={ours.requires_grad}"
        for name, place in expected.places.items():
            if seen.places.get(name, place) != place:
                yield "sharing", f"{name} is at {seen.places[name]}, not at {place}"

    def _wrong_values(self, name: str, call: int, ours: Tensor, theirs: Tensor) -> str | None:
        if not theirs.numel():
            return None
        unit = torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
        allowed = _ULPS * unit * theirs.double().abs().nan_to_num(0, 0, 0).max()
        error = _distance(ours, theirs)
        if (error <= allowed).all():
            return None
        wrong = error > allowed + _SPREADS * self._spread(call).get(name, 0)
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        return f"{ours[at]} at {at}, not {theirs[at]}; {int(wrong.sum())} of {wrong.numel()} differ"

    def _spread(self, call: int) -> dict[str, Tensor]:
        """How far rounding can move each element, as where it flips a comparison."""
        if call not in self._spreads:
            expected, spread = self._expected[call].tensors, dict[str, Tensor]()
            for seed in range(_NOISY_RUNS):
                with Rounding(seed):
                    noisy = self._observe(self._model, call).tensors
                for name in noisy.keys() & expected.keys():
                    distance = _distance(noisy[name].detach(), expected[name].detach())
                    spread[name] = distance.maximum(spread.get(name, distance))
            self._spreads[call] = spread
        return self._spreads[call]


def _distance(x: Tensor, y: Tensor) -> Tensor:
    same = (x == y) | (x.isnan() & y.isnan())
    return (x.double() - y.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _steps(x: Tensor) -> list[int]:
    """The strides that lead to an element."""
    return [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]


def _type_of(x: Tensor) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}"
