"""A stand-in for `cuda.bindings.driver`, so that the launch path is tested with no GPU.

Device memory is host memory, and a kernel is a Python function given by the test. Enums and launch
structures are the real bindings'.
"""

import contextlib
import ctypes
import threading
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

from fusermlir.backend_nvptx import driver
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays import torch_arrays
from fusermlir.runtime.launch import faults

real = pytest.importorskip("cuda.bindings.driver")
OK = real.CUresult.CUDA_SUCCESS

H100 = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10,
    "L2_CACHE_SIZE": 50 << 20,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "MAX_THREADS_PER_BLOCK": 1024,
    "CLUSTER_LAUNCH": 1,
    **{"MAX_GRID_DIM_X": 2**31 - 1, "MAX_GRID_DIM_Y": 65535, "MAX_GRID_DIM_Z": 65535},
    **{"MAX_BLOCK_DIM_X": 1024, "MAX_BLOCK_DIM_Y": 1024, "MAX_BLOCK_DIM_Z": 64},
}


class Launched(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    shared: int
    stream: int
    early: bool
    gpu: int


class Arguments:
    """A kernel's view of the pointer table."""

    def __init__(self, table):
        self._table = table

    def value(self, number, ctype=ctypes.c_int32):
        return ctype.from_address(
            ctypes.c_size_t.from_address(self._table + 8 * number).value
        ).value

    def address(self, number):
        return self.value(number, ctypes.c_size_t)

    def array(self, number, count, stride=1, ctype=ctypes.c_float):
        first = np.ctypeslib.as_array((ctype * 1).from_address(self.address(number)))
        return np.lib.stride_tricks.as_strided(first, (count,), (stride * first.itemsize,))


class _Contexts(threading.local):
    def __init__(self):
        self.stack = [0]


class FakeDriver:
    def __init__(self):
        self.figures = dict(H100)
        self.gpus = 2
        self.version = real.CUDA_VERSION
        self.failing = {}  # from a function's name to its status
        self.kernels = {}
        self.launches = []
        self.milliseconds = lambda launch: 0.25
        self.attributes = []
        self.waits = []  # each stream that the host waited for, and the launches before that
        self.loaded = []  # the images
        self.largest_cluster = 8
        self.memory = {}
        self.contexts = _Contexts()
        self.stream = 0
        self.captures = {}  # from a stream to its graph, which is a list of destructors

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        getattr(real, name)  # no call that the bindings lack
        if name in self.failing:
            return lambda *_: (
                self.failing[name],
                *([None] * (name in ("cuMemAlloc", "cuDriverGetVersion", "cuModuleLoadData"))),
            )
        function = object.__getattribute__(self, f"_{name}")
        return lambda *arguments: (OK, *(function(*arguments) or ()))

    def _gpu(self):
        assert self.contexts.stack[-1], "no context is current"
        return self.contexts.stack[-1] - 1

    def _cuInit(self, flags): ...

    def _cuDriverGetVersion(self):
        return (self.version,)

    def _cuDeviceGetCount(self):
        return (self.gpus,)

    def _cuDeviceGet(self, index):
        return (index,)

    def _cuDeviceGetAttribute(self, attribute, device):
        return (self.figures[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")],)

    def _cuDevicePrimaryCtxRetain(self, device):
        return (device + 1,)

    def _cuCtxGetCurrent(self):
        return (self.contexts.stack[-1],)

    def _cuCtxGetDevice(self):
        return (self._gpu(),)

    def _cuCtxSetCurrent(self, context):
        self.contexts.stack[-1] = context

    def _cuCtxPushCurrent(self, context):
        self.contexts.stack.append(context)

    def _cuCtxPopCurrent(self):
        return (self.contexts.stack.pop(),)

    def _cuCtxSynchronize(self):
        self._gpu()

    def _cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF") or (b".entry" in image and image.endswith(b"\0"))
        if b".entry empty" not in image:
            self.loaded.append(image)
        return (self._gpu(),)

    def _cuOccupancyMaxPotentialClusterSize(self, function, config):
        assert function == (self._gpu(), "empty") and not config.numAttrs
        return (self.largest_cluster,)

    def _cuModuleGetFunction(self, module, name):
        return ((module, name.decode()),)

    def _cuFuncSetAttribute(self, function, attribute, value):
        if function[1] != "empty":
            self.attributes.append((attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_"), value))

    def _cuMemAlloc(self, size):
        self._gpu()
        block = np.full(size + 256, 0xFF, np.uint8)
        address = -(-block.ctypes.data // 256) * 256
        self.memory[address] = block
        return (address,)

    def _cuMemHostAlloc(self, size, flags):
        return self._cuMemAlloc(size)

    def _cuMemFree(self, address):
        del self.memory[address]

    def _cuMemcpyHtoD(self, target, source, size):
        self._gpu()
        ctypes.memmove(target, source, size)

    _cuMemcpyDtoH = _cuMemcpyHtoD

    def _cuMemsetD8(self, address, byte, size): ...

    def _cuEventCreate(self, flags):
        return ([],)

    def _cuEventRecord(self, event, stream):
        event.append(len(self.launches))

    def _cuEventSynchronize(self, event): ...

    _cuEventDestroy = _cuEventSynchronize

    def _cuEventElapsedTime(self, start, end):
        return (sum(map(self.milliseconds, self.launches[start[0] : end[0]])),)

    def _cuStreamSynchronize(self, stream):
        self._gpu()
        self.waits.append((int(stream), len(self.launches)))

    def _cuStreamGetCaptureInfo(self, stream):
        self._gpu()
        active = real.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        return active, 1, self.captures[int(stream)], [], [], 0

    def _cuUserObjectCreate(self, pointer, destroy, references, flags):
        assert references == flags == 1
        return (partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy), pointer),)

    def _cuGraphRetainUserObject(self, graph, destructor, references, flags):
        assert references == flags == 1
        graph.append(destructor)

    def _cuLaunchKernel(self, function, *rest, early=False):
        *extents, shared, stream, table, _ = rest
        gpu, name = function
        assert gpu == self._gpu(), "the kernel belongs to another context"
        grid, block = tuple(extents[:3]), tuple(extents[3:])
        self.launches.append(Launched(name, grid, block, shared, int(stream), early, gpu))
        self.kernels[name](Arguments(table))

    def _cuLaunchKernelEx(self, config, function, table, extra):
        (attribute,) = config.attrs
        assert attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
        extents = [getattr(config, f"{kind}Dim{x}") for kind in ("grid", "block") for x in "XYZ"]
        early = config.numAttrs == attribute.value.programmaticStreamSerializationAllowed == 1
        rest = (config.sharedMemBytes, config.hStream, table, extra)
        self._cuLaunchKernel(function, *extents, *rest, early=early)


@contextlib.contextmanager
def installed(monkeypatch):
    def forget():
        for cached in (
            driver._started,
            driver.major_versions,
            driver._reported_target,
            arrays.allocator,
        ):
            cached.cache_clear()

    fake, pages = FakeDriver(), faults.pages[:]
    monkeypatch.setattr(driver, "_bindings", lambda: fake)
    monkeypatch.setattr(driver, "_devices", {})
    monkeypatch.setattr(faults, "_addresses", {})
    faults.pages.clear()
    forget()
    try:
        yield fake
    finally:
        faults.pages[:] = pages
        forget()


def pose_cpu_tensors_as_gpu(fake, monkeypatch, gpu=0):
    describe = torch_arrays.Torch.describe

    def selected():
        return max(fake.contexts.stack[-1] - 1, 0)

    for owner, name, value in (
        (torch_arrays.Torch, "describe", lambda s, v: describe(s, v)._replace(device=gpu)),
        (torch_arrays, "_torch_device", lambda _: torch.device("cpu")),
        (torch.cuda, "init", lambda: None),
        (torch.cuda, "current_device", selected),
        (torch.cuda, "device", contextlib.nullcontext),
        (torch._C, "_cuda_getDevice", selected),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: fake.stream),
        (
            torch._C._dynamo.guards,
            "_empty_strided_cuda",
            torch._C._dynamo.guards._empty_strided_cpu,
        ),
    ):
        monkeypatch.setattr(owner, name, value, raising=False)
