"""The CUDA driver: devices, memory, modules and launches, with every return code checked.

Nothing here runs on import, so a process may fork freely until it first uses a GPU. All work is in
each device's primary context, which torch, CuPy and JAX use too.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

from fusermlir.dialects.target import Target
from fusermlir.errors import FusionError
from fusermlir.forking import Lock, forks_delayed

Extents: TypeAlias = tuple[int, int, int]
# Takes a stream, the address of the argument pointers and 0. Gives the driver's status in a tuple.
Launch: TypeAlias = Callable[[Any, int, int], tuple[int]]

_SHARED_WITHOUT_OPT_IN = 48 << 10
_PORTABLE_CLUSTER = 8
_OLDEST_ARCH = 80
_STREAMS_REMEMBERED = 256

_UPDATE = "Update the NVIDIA driver, or install fusermlir[cu12] if the driver is for CUDA 12."
_RESTART = "A kernel, not always this one, has failed, and CUDA cannot recover in this process."
_WARM_UP = "Call the fusion once with such arguments before capturing it in a CUDA graph."
_REMEDIES = {
    "OUT_OF_MEMORY": "The GPU is out of memory: free other arrays, or work on smaller batches.",
    "NOT_INITIALIZED": "CUDA cannot be used in a process forked after its parent used it: start"
    " workers with multiprocessing's 'spawn' method.",
    "INSUFFICIENT_DRIVER": _UPDATE,
    "CALL_REQUIRES_NEWER_DRIVER": _UPDATE,
    "INVALID_IMAGE": _UPDATE,
    "NO_BINARY_FOR_GPU": "The kernel was built for another GPU: compile for this one's target.",
    "SYSTEM_DRIVER_MISMATCH": "The driver's library and its kernel module differ: reboot, or"
    " reinstall the NVIDIA driver.",
    "ILLEGAL_ADDRESS": _RESTART,
    "MISALIGNED_ADDRESS": _RESTART,
    "LAUNCH_FAILED": _RESTART,
    "STREAM_CAPTURE_UNSUPPORTED": _WARM_UP,
    "STREAM_CAPTURE_INVALIDATED": _WARM_UP,
}


class NoGPU(FusionError):
    """This machine has no GPU or no driver, as opposed to one that fails."""


def _no_gpu(cause: str) -> NoGPU:
    return NoGPU(f'no GPU can be used: {cause}. Pass device="sim" to run on the simulator.')


def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


@cache
@forks_delayed()
def _started() -> Any:
    """The initialised driver, or why there is none."""
    try:
        cuda = _bindings()
    except ImportError:
        return "the cuda-python package is not installed"
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:  # what the bindings raise when libcuda is missing
        return "no NVIDIA driver is installed"
    if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
        return "the NVIDIA driver sees no device"
    check(status, "starting the driver")
    version = cuda.cuDriverGetVersion()[1]
    if version // 1000 < cuda.CUDA_VERSION // 1000:
        raise FusionError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but the"
            f" installed packages are for CUDA {cuda.CUDA_VERSION // 1000}. {_UPDATE}"
        )
    return cuda


def _cuda() -> Any:
    cuda = _started()
    if isinstance(cuda, str):
        raise _no_gpu(cuda)
    return cuda


def check(status: Any, doing: str) -> None:
    if status:
        remedy = _REMEDIES.get(status.name.removeprefix("CUDA_ERROR_"), "")
        raise FusionError(f"{doing} failed with {status.name}. {remedy}".strip())


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_cuda(), name)(*arguments)
    check(status, name)
    return results[0] if results else None


def device_count() -> int:
    """0 without a driver. A driver that is present but unusable raises."""
    return 0 if isinstance(_started(), str) else int(_call("cuDeviceGetCount"))


def current_index() -> int:
    """The device of this thread's context, or 0 if it has none."""
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


@cache
def target_of(index: int) -> Target:
    """What a device can do. Asking creates no context on it."""
    cuda = _cuda()
    if not 0 <= index < (count := device_count()):
        raise FusionError(f"there is no GPU {index}: this process sees {count}")
    handle = _call("cuDeviceGet", index)

    def figure(name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, handle))

    arch = figure("COMPUTE_CAPABILITY_MAJOR") * 10 + figure("COMPUTE_CAPABILITY_MINOR")
    if arch < _OLDEST_ARCH:
        raise FusionError(
            f"GPU {index} is sm_{arch}, but kernels need sm_{_OLDEST_ARCH} (Ampere) or newer."
            ' Choose another GPU, or pass device="sim" to run on the simulator.'
        )
    return Target(
        arch,
        sms=figure("MULTIPROCESSOR_COUNT"),
        shared_per_block=figure("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_per_sm=figure("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        l2=figure("L2_CACHE_SIZE"),
        threads_per_sm=figure("MAX_THREADS_PER_MULTIPROCESSOR"),
        registers_per_sm=figure("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        threads_per_block=figure("MAX_THREADS_PER_BLOCK"),
        cluster=_PORTABLE_CLUSTER if figure("CLUSTER_LAUNCH") else 1,
    )


class _Streams(dict[int, Any]):
    """The bindings' object for each raw stream handle, which they would else make per launch."""

    def __missing__(self, handle: int) -> Any:
        if len(self) >= _STREAMS_REMEMBERED:
            self.clear()
        stream = self[handle] = _cuda().CUstream(handle)
        return stream


class Device:
    """One GPU. Its methods need its context to be current, save where they say otherwise."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.target = target_of(index)
        self.streams = _Streams()
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
        self._functions: dict[tuple[bytes, str], Function] = {}
        get_current, own = _cuda().cuCtxGetCurrent, int(self._context)

        def is_current() -> bool:
            status, context = get_current()
            return not status and int(context) == own

        self.is_current = is_current

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and then restores the caller's."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def adopt_thread(self) -> None:
        """Gives the context to a thread that has none, as the CUDA runtime's first call would."""
        if not int(_call("cuCtxGetCurrent")):
            _call("cuCtxSetCurrent", self._context)

    def load(self, cubin: bytes, name: str) -> Function:
        """Modules stay loaded, since a CUDA graph may have captured any, but none loads twice."""
        if (cubin, name) not in self._functions:
            module = _call("cuModuleLoadData", cubin)
            function = Function(_call("cuModuleGetFunction", module, name.encode()), self)
            self._functions.setdefault((cubin, name), function)
        return self._functions[cubin, name]

    def allocate(self, size: int) -> int:
        status, address = _cuda().cuMemAlloc(max(size, 1))
        check(status, f"allocating {size} bytes")
        return int(address)

    def free(self, address: int) -> None:
        """Needs no current context, as finalisers run on any thread."""
        with self.current():
            _call("cuMemFree", address)

    def allocate_mapped(self, size: int) -> int:
        """Pinned host memory that every device reaches at the same address."""
        cuda = _cuda()
        flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
        return int(_call("cuMemHostAlloc", size, flags))

    def upload(self, target: int, source: int, size: int) -> None:
        """In order with the legacy stream, as is `download`."""
        if size:
            _call("cuMemcpyHtoD", target, source, size)

    def download(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cuMemcpyDtoH", target, source, size)

    def synchronize(self) -> None:
        _call("cuCtxSynchronize")

    def record(self, stream: int) -> Event:
        return Event(self, stream)


class Event:
    """The point that a stream's queue had reached."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device = device
        self._handle = _call("cuEventCreate", int(_cuda().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _call("cuEventRecord", self._handle, device.streams[stream])

    def precede(self, stream: int) -> None:
        """Makes what `stream` is given from now on wait for this point."""
        _call("cuStreamWaitEvent", self._device.streams[stream], self._handle, 0)

    def is_reached(self) -> bool:
        (status,) = _cuda().cuEventQuery(self._handle)
        if status.name == "CUDA_ERROR_NOT_READY":
            return False
        check(status, "cuEventQuery")
        return True

    def destroy(self) -> None:
        _call("cuEventDestroy", self._handle)


class Function:
    """A loaded kernel."""

    def __init__(self, handle: Any, device: Device) -> None:
        self._handle = handle
        self._device = device
        self._shared_allowed = _SHARED_WITHOUT_OPT_IN

    def _allow(self, name: str, value: int) -> None:
        attribute = getattr(_cuda().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _call("cuFuncSetAttribute", self._handle, attribute, value)

    def allow_cluster(self, blocks: int) -> None:
        if blocks > _PORTABLE_CLUSTER:
            self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def configure(self, grid: Extents, block: Extents, shared: int, early: bool) -> Launch:
        """With `early`, the kernel is set up while the one before it ends, and waits for it."""
        cuda = _cuda()
        if shared > self._shared_allowed:
            # All that the device has: a limit that only ever rises needs no lock.
            self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", self._device.target.shared_per_block)
            self._shared_allowed = self._device.target.shared_per_block
        if not early:
            return partial(cuda.cuLaunchKernel, self._handle, *grid, *block, shared)
        handle, launch_with = self._handle, cuda.cuLaunchKernelEx
        configs: dict[int, Any] = {}  # one a stream, never changed, so that threads can share them

        def launch(stream: Any, pointers: int, extra: int) -> Any:
            config = configs.get(int(stream))
            if config is None:
                if len(configs) >= _STREAMS_REMEMBERED:
                    configs.clear()
                config = configs[int(stream)] = _early_config(grid, block, shared, stream)
            return launch_with(config, handle, pointers, extra)

        return launch


def _early_config(grid: Extents, block: Extents, shared: int, stream: Any) -> Any:
    cuda = _cuda()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared
    config.hStream = stream
    config.attrs = [attribute]
    config.numAttrs = 1
    return config


_devices: dict[int, Device] = {}
_opening = Lock()


def device(index: int) -> Device:
    if index not in _devices:
        with _opening:
            if index not in _devices:
                _devices[index] = Device(index)
    return _devices[index]
