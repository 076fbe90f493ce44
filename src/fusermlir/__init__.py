"""A GPU fusion compiler with nvFuser's Python API."""

import importlib
from typing import Any

from fusermlir.forking import collector_paused as _collector_paused

with _collector_paused():  # importing makes no garbage, and yet sets off full collections
    from fusermlir import pytorch_utils
    from fusermlir.errors import FusionError
    from fusermlir.frontend.data_types import DataType
    from fusermlir.frontend.definition import FusionDefinition
    from fusermlir.frontend.functions import define_function
    from fusermlir.frontend.handles import Scalar, Tensor, Vector
    from fusermlir.frontend.nvfuser.axes import IterDomain, Merge, Split
    from fusermlir.frontend.nvfuser.caches import FusionCache, LRUCache, LruFusionCache
    from fusermlir.frontend.nvfuser.descriptors import compute_contiguity, compute_tensor_descriptor
    from fusermlir.frontend.nvfuser.methods import Fusion, FusionExecutorCache, KernelExecutor
    from fusermlir.frontend.nvfuser.modules import install_as_nvfuser, version
    from fusermlir.frontend.nvfuser.profiler import PythonProfiler
    from fusermlir.frontend.scheduling.enums import (
        CacheOp,
        LoadStoreOpType,
        MemoryType,
        ParallelType,
        SchedulerType,
    )
    from fusermlir.runtime import load

TensorView, Val = Tensor, Scalar  # as `nvfuser_direct` calls them

__all__ = [
    "CacheOp",
    "DataType",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "FusionError",
    "FusionExecutorCache",
    "IterDomain",
    "KernelExecutor",
    "LRUCache",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "Merge",
    "ParallelType",
    "PythonProfiler",
    "Scalar",
    "SchedulerType",
    "Split",
    "Tensor",
    "TensorView",
    "Val",
    "Vector",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "define_function",
    "install_as_nvfuser",
    "load",
    "pytorch_utils",
    "version",
]


def __getattr__(name: str) -> Any:
    """`torch` imports torch, and `schedule` the passes, so they wait until they are asked for."""
    if name not in ("torch", "schedule"):
        raise AttributeError(f"module 'fusermlir' has no attribute {name!r}")
    return importlib.import_module(f"fusermlir.{name}")
