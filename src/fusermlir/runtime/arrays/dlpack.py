"""Reads a DLPack capsule. It stays unconsumed, so dropping it releases the producer's memory."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.base import HOST, LEGACY_STREAM, Layout, row_major
from fusermlir.scalars.dtypes import DType

_ON_HOST = (1, 3)  # pageable and pinned
_ON_GPU = (2, 13)  # device and managed
_READ_ONLY, _IS_COPY = 1, 2
_DTYPES = {
    (code, dtype.itemsize * 8): dtype
    for code, dtypes in {
        0: (DType.I8, DType.I16, DType.I32, DType.I64),
        1: (DType.U8, DType.U64),
        2: (DType.F16, DType.F32, DType.F64),
        4: (DType.BF16,),
        5: (DType.C64, DType.C128),
        6: (DType.BOOL,),
        10: (DType.F8E4M3,),
        12: (DType.F8E5M2,),
        14: (DType.F8E8M0,),
    }.items()
    for dtype in dtypes
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Private prototypes: those of `ctypes.pythonapi` are shared with every other library.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    capsule: Any
    device: int
    layout: Layout
    address: int
    writable: bool


def device_of(array: Any) -> int:
    kind, index = array.__dlpack_device__()
    if kind not in _ON_HOST + _ON_GPU:
        raise FusionError(f"is on DLPack device type {int(kind)}, not the CPU or an NVIDIA GPU")
    return HOST if kind in _ON_HOST else int(index)


def export(array: Any) -> Export:
    """The producer makes the legacy stream wait until the array is ready."""
    try:
        device = device_of(array)
        stream = None if device == HOST else LEGACY_STREAM
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # from before DLPack 1.0
            capsule = array.__dlpack__(stream=stream)
    except BufferError as error:
        raise FusionError(f"cannot be shared through DLPack: {error}") from error
    name = _name_of(capsule)
    pointer = _pointer_of(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(pointer)
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor, flags = _Tensor.from_address(pointer), 0
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise FusionError(f"has dtype {getattr(array, 'dtype', tensor.code)}, which is unsupported")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else row_major(shape)
    address = tensor.data + tensor.byte_offset
    if address % dtype.itemsize and 0 not in shape:
        raise FusionError("has misaligned elements: pass a copy")
    writable = not flags & (_READ_ONLY | _IS_COPY)
    return Export(capsule, device, Layout(dtype, shape, strides), address, writable)
