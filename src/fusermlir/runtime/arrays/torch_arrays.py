"""torch tensors, read directly: DLPack refuses gradients and a device that is not current."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from fusermlir.backend_nvptx.driver import Device, device_count
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import (
    HOST,
    Allocator,
    Argument,
    Ints,
    Layout,
    Library,
    Namespace,
    dtype_named,
)
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array

_C: Any = torch._C
_DTYPES = {d: getattr(torch, d.long_name) for d in DType if hasattr(torch, d.long_name)}
_OURS = {theirs: ours for ours, theirs in _DTYPES.items()}


def _torch_device(index: int) -> torch.device:
    return torch.device("cpu") if index == HOST else torch.device("cuda", index)


class Torch(Library):
    name = "torch"

    def describe(self, value: Any) -> Argument:
        if value.layout is not torch.strided or value.is_nested:
            raise FusionError("is a sparse or nested tensor: pass a dense one")
        place = value.device
        if place.type not in ("cpu", "cuda", "meta"):
            raise FusionError(f"is on {place}, but must be on the CPU or an NVIDIA GPU")
        dtype = _OURS.get(value.dtype) or dtype_named(str(value.dtype).removeprefix("torch."))
        # A subclass that dispatches for itself, such as a fake tensor, has no memory to read.
        plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        has_data = plain and place.type != "meta"
        original = None
        if has_data and (value.is_conj() or value.is_neg() or value.data_ptr() % dtype.itemsize):
            value, original = value.detach().clone(), value
        layout = Layout(dtype, tuple(map(int, value.shape)), tuple(map(int, value.stride())))
        address = value.data_ptr() if has_data else int(value.storage_offset()) * dtype.itemsize
        device = (place.index or 0) if place.type == "cuda" else HOST
        return Argument(value, self, device, layout, address, True, has_data, original)

    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        if not stored.flags.writeable or min(stored.strides, default=0) < 0:
            stored = stored.copy()
        if not stored.size:
            return torch.empty(stored.shape, dtype=_DTYPES[dtype], device=_torch_device(device))
        if dtype is DType.BF16:
            stored = stored.view(np.int16)
        return torch.from_numpy(stored).view(_DTYPES[dtype]).to(_torch_device(device))

    def copy(self, argument: Argument) -> Any:
        return argument.value.detach().clone()

    def namespace(self, device: int) -> Namespace:
        return Namespace(self.name, _torch_device(device))

    def allocator(self, device: Device) -> Allocator:
        return (_TorchAllocator if device.is_simulated else _CudaAllocator)(self, device)

    @contextmanager
    def calling(self) -> Iterator[None]:
        # A fusion has fixed dtypes and records no gradient, in its library calls too.
        with torch.no_grad(), _C._DisableAutocast():
            yield


class _TorchAllocator(Allocator):
    """As it is, for host tensors on the simulator."""

    takes_tensors = True

    def __init__(self, library: Library, device: Device) -> None:
        super().__init__(library, device)
        self._place = _torch_device(device.index)
        self.empty = self._empty
        self.address = torch.Tensor.data_ptr
        self.stream = int

    def _empty(self, shape: Ints, strides: Ints, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._place)

    def dtype(self, dtype: DType) -> Any:
        return _DTYPES[dtype]

    def view(self, base: torch.Tensor, layout: Layout, offset: int) -> torch.Tensor:
        dtype, shape, strides = layout
        if 0 in shape:
            return self._empty(shape, strides, _DTYPES[dtype])
        start = int(base.storage_offset()) * base.element_size() + offset
        if base.dtype is _DTYPES[dtype]:
            base = base.detach() if base.requires_grad else base
            return base.as_strided(shape, strides, start // dtype.itemsize)
        if start % dtype.itemsize:
            raise FusionError(f"a tensor at byte {start} of its storage cannot be seen as {dtype}")
        result = self._empty((0,), (1,), _DTYPES[dtype])
        return result.set_(base.untyped_storage(), start // dtype.itemsize, shape, strides)

    def adopt(self, array: torch.Tensor, layout: Layout) -> torch.Tensor:
        if (
            array.device == self._place
            and layout.has_strides(array.stride())
            and not (array.data_ptr() % WIDEST_ACCESS or array.is_conj() or array.is_neg())
        ):
            return array
        return self._empty(layout.shape, layout.strides, array.dtype).copy_(array)


class _CudaAllocator(_TorchAllocator):
    def __init__(self, library: Library, device: Device) -> None:
        super().__init__(library, device)
        torch.cuda.init()  # type: ignore[no-untyped-call]
        # Inductor's allocator skips the dispatcher. It uses the current device.
        self.empty = getattr(_C._dynamo.guards, "_empty_strided_cuda", self._empty)
        self.stream = partial(_C._cuda_getCurrentRawStream, device.index)
        if device_count() > 1:
            # torch switches devices lazily, so the driver's context is not the whole answer.
            selected, index, has_context = _C._cuda_getDevice, device.index, device.is_current
            self.is_current = lambda: selected() == index and has_context()

    @contextmanager
    def current(self) -> Iterator[None]:
        if torch.cuda.current_device() == self.device.index:
            self.device.adopt_thread()  # autograd's threads start without a context
        with torch.cuda.device(self.device.index), self.device.current():
            yield


TORCH = Torch()
