"""What `torch.compile(..., mode=, options=)` can ask of the backend."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fusermlir.errors import FusionError

_MODES = {"default": False, "reduce-overhead": True}  # whether each means CUDA graphs


@dataclass(frozen=True)
class Options:
    cuda_graphs: bool = False
    channels_last: bool = True
    pad_matmuls: bool = True
    report: bool = False

    @staticmethod
    def of(mode: str | None, given: Mapping[str, Any] | None) -> Options:
        if (mode or "default") not in _MODES:
            raise FusionError(f"unknown mode {mode!r}; choose from {', '.join(_MODES)}")
        known = [field.name for field in fields(Options)]
        for name, value in (given or {}).items():
            if name not in known:
                raise FusionError(f"unknown option {name!r}; choose from {', '.join(known)}")
            if not isinstance(value, bool):
                raise FusionError(f"option {name!r} must be True or False, got {value!r}")
        report = os.environ.get("FUSERMLIR_REPORT", "0") not in ("", "0")
        return Options(
            **{"cuda_graphs": _MODES[mode or "default"], "report": report, **(given or {})}
        )
