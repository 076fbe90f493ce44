"""JAX's arrays: DLPack's, but immutable, and by default never of 64 bits."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import Argument
from fusermlir.runtime.arrays.dlpack_arrays import DLPack
from fusermlir.scalars.dtypes import DType, Kind

jax: Any = importlib.import_module("jax")
_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


class Jax(DLPack):
    """Within a call all dtypes exist. What it takes and returns follows the caller's mode."""

    def describe(self, value: Any) -> Argument:
        if isinstance(value, jax.core.Tracer):
            raise FusionError(
                "is a tracer, which has no data: call the fusion outside jit and grad"
            )
        if value.is_deleted():
            raise FusionError("has been deleted or donated, and so has no data")
        return super().describe(value)._replace(writable=False)

    def calling(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = _enable_x64(True)
        return context

    def standing_for(self, value: Any, dtype: DType) -> Any:
        name = dtype.long_name
        if (
            dtype.kind is Kind.INTEGER
            and value.dtype == jax.dtypes.canonicalize_dtype(name) != name
        ):
            with self.calling():
                return value.astype(name)
        return value

    def returned(self, results: list[Any]) -> list[Any]:
        if jax.config.jax_enable_x64:
            return results
        return [self._narrowed(number, result) for number, result in enumerate(results)]

    def _narrowed(self, number: int, result: Any) -> Any:
        narrow = jax.dtypes.canonicalize_dtype(result.dtype)
        if narrow == result.dtype:
            return result
        remedy = "cast it in the fusion, or turn on jax_enable_x64"
        if narrow.kind not in "iu":
            raise FusionError(f"output {number} is a {result.dtype} array: {remedy}")
        with self.calling():
            narrowed = result.astype(narrow)
            if (narrowed.astype(result.dtype) != result).any():
                raise FusionError(f"output {number} has values that {narrow} cannot hold: {remedy}")
        return narrowed


JAX = Jax(jax.numpy)
