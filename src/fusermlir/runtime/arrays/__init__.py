"""Arrays in and out. Each library's adapter is imported when its first array arrives."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from typing import Any

import numpy as np

from fusermlir.backend_nvptx import driver
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays import dlpack
from fusermlir.runtime.arrays.base import HOST, Allocator, Argument, Library
from fusermlir.runtime.arrays.dlpack_arrays import DLPack
from fusermlir.runtime.arrays.host_memory import array_at
from fusermlir.runtime.arrays.numpy_arrays import NUMPY, numpy_dtype
from fusermlir.runtime.arrays.staging import HostAllocator, StagingAllocator
from fusermlir.scalars.dtypes import DType

_ADAPTERS = (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array"))


@cache
def _adapter(name: str) -> Library:
    module = importlib.import_module(f"{__name__}.{name}_arrays")
    library: Library = getattr(module, name.upper())
    return library


@cache
def _dlpack_adapter(namespace: Any) -> Library:
    return DLPack(namespace)


def describe(value: Any, wanted: DType | None = None) -> Argument:
    """Its errors continue a sentence that begins with the input's name."""
    if isinstance(value, Argument):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY.describe(value)
    for name, array_class in _ADAPTERS:
        if isinstance(value, getattr(sys.modules.get(name), array_class, ())):
            library = _adapter(name)
            return library.describe(library.standing_for(value, wanted) if wanted else value)
    if not hasattr(value, "__dlpack__"):
        raise FusionError(f"must be an array, got {type(value).__name__}")
    if hasattr(value, "__array_namespace__"):
        return _dlpack_adapter(value.__array_namespace__()).describe(value)
    return describe(_in_known_library(value))


def _in_known_library(value: Any) -> Any:
    """A bare DLPack producer cannot make results, so another library stands in for it."""
    if dlpack.device_of(value) == HOST:
        capsule, _, layout, address, writable = dlpack.export(value)
        return array_at(address, layout, capsule, writable).view(numpy_dtype(layout.dtype))
    for name in ("torch", "cupy", "jax.numpy"):
        if name in sys.modules:
            return sys.modules[name].from_dlpack(value)
    raise FusionError(
        f"is a {type(value).__name__}, which has no __array_namespace__ to allocate results with:"
        " import torch, CuPy or JAX, and results will be of that kind"
    )


def default_home(on_gpu: int | None) -> tuple[Library, int]:
    """The kind and the device of the results of a call that has no array.

    `on_gpu` is the GPU that was asked for, or `HOST` for none at all.
    """
    if "torch" not in sys.modules:
        return NUMPY, HOST
    cuda = sys.modules["torch"].cuda
    if on_gpu == HOST or not cuda.is_available():
        return _adapter("torch"), HOST
    return _adapter("torch"), cuda.current_device() if on_gpu is None else on_gpu


@cache
def allocator(library: Library, home: int, gpu: int | None, are_alike: bool, /) -> Allocator:
    """For arrays at `home` that run on `gpu` or the simulator. `are_alike`: all are `library`'s."""
    if gpu is not None:
        device = driver.device(gpu)
        return StagingAllocator(library, device) if home == HOST else library.allocator(device)
    if library.name == "torch" and home == HOST and are_alike:
        return library.allocator(driver.SimulatedDevice())
    return HostAllocator(library, home)
