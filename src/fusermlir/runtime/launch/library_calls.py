"""The runtime's side of a library call: operands in the caller's kind, results checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusermlir.errors import FusionError
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import Argument, Ints, Library
from fusermlir.scalars.dtypes import DType, Number


def call(
    library: Library,
    device: int,
    function: str,
    options: Mapping[str, Number],
    operands: Sequence[Any],
    results: Sequence[tuple[Ints, DType]],
) -> list[Argument]:
    from fusermlir.runtime.library import call_library

    namespace = library.namespace(device)
    with library.calling():
        made = call_library(function, dict(options), list(operands), list(results), namespace)
    described = [arrays.describe(np.asarray(m) if np.isscalar(m) else m) for m in made]
    found = [(result.layout.shape, result.layout.dtype) for result in described]
    if found != list(results):
        raise FusionError(f"{function} should give {_text(results)}, but gave {_text(found)}")
    return described


def _text(results: Sequence[tuple[Ints, DType]]) -> str:
    return ", ".join(f"{dtype.long_name}{list(shape)}" for shape, dtype in results)
