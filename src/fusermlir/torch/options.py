"""What `torch.compile(..., mode=, options=)` can ask of the backend."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import _inductor as inductor
from torch._functorch._aot_autograd.autograd_cache import should_use_local_autograd_cache
from torch._inductor import config as inductor_config

from fusermlir.errors import FusionError
from fusermlir.settings import Settings, is_switched_on

_OURS = (
    "cuda_graphs",
    "channels_last",
    "pad_matmuls",
    "store_logits",
    "fallback_random",
    "cache",
    "report",
    "simulate",
)
_SETTINGS = tuple(vars(Settings()))
# Inductor's options that mean one of ours.
_HONOURED = {
    "triton.cudagraphs": "cuda_graphs",
    "layout_optimization": "channels_last",
    "shape_padding": "pad_matmuls",
    "max_autotune": "tune",
    "max_autotune_gemm": "tune",
    "max_autotune_pointwise": "tune",
    "coordinate_descent_tuning": "tune",
    "fx_graph_cache": "cache",
}
_VARIABLES = {"report": "FUSERMLIR_REPORT", "simulate": "FUSERMLIR_SIMULATE"}

# The backend is called for each graph, and the user is to hear of an option once.
_warned_of: set[str] = set()


@dataclass(frozen=True)
class Options:
    cuda_graphs: bool = False
    channels_last: bool = True
    pad_matmuls: bool = True
    store_logits: bool | None = None  # None asks the cost model
    fallback_random: bool = False
    cache: bool = True
    report: bool = False
    simulate: bool = False
    settings: Settings = field(default_factory=Settings)

    @staticmethod
    def of(mode: str | None, given: Mapping[str, Any] | None) -> Options:
        fields: dict[str, Any] = {
            name: is_switched_on(variable) for name, variable in _VARIABLES.items()
        }
        # Programs set these for the whole process, more often than as options.
        fields["fallback_random"] = inductor_config.fallback_random
        fields["cache"] = should_use_local_autograd_cache()
        fields |= _fields_of_mode(mode or "default") | _fields_of(given or {})
        settings = Settings().updated({name: fields.pop(name, None) for name in _SETTINGS})
        return Options(**fields, settings=settings)


def forget_warnings() -> None:
    _warned_of.clear()


def _fields_of_mode(mode: str) -> dict[str, bool]:
    modes = inductor.list_mode_options()
    if mode not in modes:
        raise FusionError(f"unknown mode {mode!r}; choose from {', '.join(modes)}")
    return {_HONOURED[name]: value for name, value in modes[mode].items() if name in _HONOURED}


def _fields_of(given: Mapping[str, Any]) -> dict[str, Any]:
    fields, ignored = dict[str, Any](), list[str]()
    for spelling, value in given.items():
        name = str(spelling).replace("-", "_")
        if name in _SETTINGS:
            fields[name] = value
        elif name in _OURS or name in _HONOURED:
            if not isinstance(value, bool):
                raise FusionError(f"option {spelling!r} must be True or False, got {value!r}")
            ours = _HONOURED.get(name, name)
            # Any of Inductor's ways to tune asks for ours.
            fields[ours] = value or (ours == "tune" and fields.get(ours, False))
        elif name == "force_disable_caches":
            fields |= {"cache": False} if value else {}
        elif name not in inductor.list_options():
            choices = f"{', '.join((*_OURS, *_SETTINGS))}, or Inductor's"
            raise FusionError(f"unknown option {spelling!r}; choose from {choices}")
        elif name not in _warned_of:
            ignored.append(name)
    if ignored:
        _warned_of.update(ignored)
        listed = ", ".join(ignored)
        warnings.warn(f"fusermlir ignores these options of Inductor's: {listed}", stacklevel=1)
    return fields
