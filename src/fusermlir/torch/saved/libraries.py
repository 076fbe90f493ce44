"""Starts cuBLAS and our driver while a file is parsed. Of the three, only parsing needs Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from fusermlir.backend_nvptx import driver
from fusermlir.torch.saved.values import constant_named, device_of_type

_PRODUCTS = ("aten.mm.", "aten.addmm.", "aten.bmm.", "aten.baddbmm.")
_DTYPES = ("float16", "bfloat16", "float32")
_SIDE = 256


def _multiply(dtype: torch.dtype, device: torch.device) -> None:
    x = torch.empty(_SIDE, _SIDE, dtype=dtype, device=device)
    torch.mm(x, x.t())


@contextmanager
def libraries_starting(manifest: Mapping[str, Any]) -> Iterator[None]:
    """With a small product in the dtype of each matrix of weights, if the model calls for any."""
    multiplies = any(call.get("op", "").startswith(_PRODUCTS) for call in manifest["calls"])
    matrices = (x for x in manifest["weights"] if x["device"] == "cuda" and len(x["shape"]) == 2)
    dtypes = {x["dtype"] for x in matrices if multiplies and x["dtype"] in _DTYPES}
    # A failure here is met again by the model's own call.
    with ThreadPoolExecutor(2, thread_name_prefix="fusermlir-load") as pool:
        for name in dtypes:
            pool.submit(_multiply, constant_named(name), device_of_type("cuda"))
        if any(fusion["device"] == "cuda" for fusion in manifest["fusions"]):
            pool.submit(driver.device, device_of_type("cuda").index)
        yield
