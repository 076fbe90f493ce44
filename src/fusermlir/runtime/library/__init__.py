"""The functions that a fusion leaves to the caller's array library.

Each is a method of `Calls`. Its required operands come first, in order; an option `x_at = 3` says
that operand 3 is the optional argument `x`; every other option is a keyword argument.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import Namespace
from fusermlir.runtime.library.calls import FUNCTIONS, Calls, Result
from fusermlir.scalars.dtypes import Number


def call_library(
    name: str,
    options: Mapping[str, Number],
    arrays: Sequence[Any],
    results: Sequence[Result],
    namespace: Namespace,
) -> list[Any]:
    if name not in FUNCTIONS:
        raise FusionError(f"unknown library function {name}; known are {', '.join(FUNCTIONS)}")
    places = {key: int(at.real) for key, at in options.items() if key.endswith("_at")}
    keywords = {key: option for key, option in options.items() if key not in places}
    keywords |= {key.removesuffix("_at"): arrays[at] for key, at in places.items()}
    if not 0 <= (share := keywords.get("dropout_p", 0).real) <= 1:
        raise FusionError(f"{name}: dropout_p must be between 0 and 1, got {share}")
    if namespace.kind == "torch":
        from fusermlir.runtime.library.torch_calls import TorchCalls

        calls: Calls = TorchCalls(namespace, results)
    elif namespace.kind == "cupy":
        from fusermlir.runtime.library.cupy_calls import CuPyCalls

        calls = CuPyCalls(namespace, results)
    else:
        calls = Calls(namespace, results)
    calls.admit(name)
    made = getattr(calls, name)(*arrays[: len(arrays) - len(places)], **keywords)
    return [calls.cast(array, dtype) for array, (_, dtype) in zip(made, results, strict=True)]
