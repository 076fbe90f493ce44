"""A GPU fusion compiler with nvFuser's Python API."""

import importlib
from typing import Any

from fusermlir import pytorch_utils
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType
from fusermlir.frontend.definition import FusionDefinition
from fusermlir.frontend.functions import define_function
from fusermlir.frontend.handles import Scalar, Tensor, Vector
from fusermlir.frontend.nvfuser.caches import FusionCache, LRUCache
from fusermlir.frontend.nvfuser.descriptors import compute_contiguity, compute_tensor_descriptor
from fusermlir.frontend.nvfuser.methods import Fusion, FusionExecutorCache
from fusermlir.frontend.nvfuser.modules import install_as_nvfuser, version
from fusermlir.frontend.scheduling.enums import CacheOp, LoadStoreOpType, MemoryType, ParallelType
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
    "LRUCache",
    "LoadStoreOpType",
    "MemoryType",
    "ParallelType",
    "Scalar",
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
    """`fusermlir.torch` imports torch, so it waits until it is asked for."""
    if name != "torch":
        raise AttributeError(f"module 'fusermlir' has no attribute {name!r}")
    return importlib.import_module("fusermlir.torch")
