"""The CUDA driver: devices, memory, modules and launches, with every return code checked.

Nothing here runs on import, so a process may fork freely until it first uses a GPU. All work is in
each device's primary context, which torch, CuPy and JAX use too.
"""

from __future__ import annotations

import ctypes
import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from fusermlir.dialects.target import DEFAULT_TARGET, LINE, OLDEST_ARCH, Target
from fusermlir.errors import FusionError
from fusermlir.forking import Lock, forks_delayed

Extents: TypeAlias = tuple[int, int, int]
# Takes a stream, the address of the argument pointers and 0. Gives the driver's status in a tuple.
Launch: TypeAlias = Callable[[Any, int, int], tuple[int]]

_SHARED_WITHOUT_OPT_IN = 48 << 10
_PORTABLE_CLUSTER = 8
_OLDEST_DRIVER = 12000
_CUDA_AHEAD_OF_PTX = 4  # in major versions
_STREAMS_REMEMBERED = 256
# The driver tells the largest cluster only for a kernel. As PTX, this one needs no NVRTC.
_EMPTY_KERNEL = (
    b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"
)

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
    "UNSUPPORTED_PTX_VERSION": _UPDATE,
    "INVALID_CLUSTER_SIZE": "Its clusters are too large: compile for this GPU's own target.",
    "COOPERATIVE_LAUNCH_TOO_LARGE": "Its blocks wait for each other, and this GPU runs too few at"
    " once: compile for this GPU's own target.",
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
        return "the cuda-bindings package is not installed"
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:  # what the bindings raise when libcuda is missing
        return "no NVIDIA driver is installed"
    if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
        return "the NVIDIA driver sees no device"
    check(status, "starting the driver")
    version = cuda.cuDriverGetVersion()[1]
    if version < _OLDEST_DRIVER:
        raise FusionError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but kernels"
            f" need CUDA {_OLDEST_DRIVER // 1000}. Update the NVIDIA driver."
        )
    return cuda


@cache
@forks_delayed()
def major_versions() -> tuple[int, int]:
    """Of CUDA: the bindings', and the latest that the driver supports, or 0. It starts nothing."""
    try:
        cuda = _bindings()
    except ImportError:
        return 0, 0
    try:
        status, version = cuda.cuDriverGetVersion()
    except RuntimeError:  # libcuda is missing
        status, version = None, 0
    return cuda.CUDA_VERSION // 1000, 0 if status else version // 1000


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


def _module(image: bytes) -> Any:
    status, module = _cuda().cuModuleLoadData(image)
    if status and status.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION":
        # NVRTC states its own version whatever the code needs. The driver checks each instruction.
        known = b".version %d.0" % (major_versions()[1] - _CUDA_AHEAD_OF_PTX)
        failed, module = _cuda().cuModuleLoadData(re.sub(rb"(?m)^\.version \S+", known, image))
        status = failed and status
    check(status, "cuModuleLoadData")
    return module


def device_count() -> int:
    """0 without a driver. A driver that is present but unusable raises."""
    return 0 if isinstance(_started(), str) else int(_call("cuDeviceGetCount"))


def current_index() -> int:
    """The device of this thread's context, or 0 if it has none."""
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


def _figure(index: int, name: str) -> int:
    attribute = getattr(_cuda().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call("cuDeviceGetAttribute", attribute, _call("cuDeviceGet", index)))


def _largest(index: int, what: str) -> Extents:
    x, y, z = (_figure(index, f"MAX_{what}_DIM_{axis}") for axis in "XYZ")
    return x, y, z


@cache
def _reported_target(index: int) -> Target:
    """What a device's attributes tell, which is all but the size of its clusters."""
    if not 0 <= index < (count := _call("cuDeviceGetCount")):
        raise FusionError(f"there is no GPU {index}: this process sees {count}")
    figure = partial(_figure, index)
    arch = figure("COMPUTE_CAPABILITY_MAJOR") * 10 + figure("COMPUTE_CAPABILITY_MINOR")
    if arch < OLDEST_ARCH:
        raise FusionError(
            f"GPU {index} is sm_{arch}, but kernels need sm_{OLDEST_ARCH} (Ampere) or newer."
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


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    _call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


class Device:
    """One GPU. Its methods need its context to be current, save where they say otherwise."""

    is_simulated = False

    def __init__(self, index: int) -> None:
        self.index = index
        self.target = _reported_target(index)
        self.largest_grid, self.largest_block = _largest(index, "GRID"), _largest(index, "BLOCK")
        self.streams = _Streams()
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
        self._functions: dict[tuple[bytes, str], Function] = {}
        get_current, own = _cuda().cuCtxGetCurrent, int(self._context)

        def is_current() -> bool:
            status, context = get_current()
            return not status and int(context) == own

        self.is_current = is_current
        if self.target.cluster > 1:
            self.target = replace(self.target, cluster=self._largest_cluster())

    def _largest_cluster(self) -> int:
        """Of blocks that each fill a multiprocessor. A small GPU, or a slice of one, has few."""
        threads, shared = self.target.threads_per_block, self.target.shared_per_block
        try:
            with self.current():
                blocks = self.load(_EMPTY_KERNEL, "empty").largest_cluster(threads, shared)
        except FusionError:  # such as a driver that may not compile PTX
            blocks = 0
        return (
            min(1 << (blocks.bit_length() - 1), _PORTABLE_CLUSTER) if blocks else _PORTABLE_CLUSTER
        )

    def current(self) -> AbstractContextManager[None]:
        """Makes the context current, and then restores the caller's."""
        return _pushed(self._context)

    def adopt_thread(self) -> None:
        """Gives the context to a thread that has none, as the CUDA runtime's first call would."""
        if not int(_call("cuCtxGetCurrent")):
            _call("cuCtxSetCurrent", self._context)

    def load(self, image: bytes, name: str, cluster: int = 1) -> Function:
        """Modules stay loaded, since a CUDA graph may have captured any, but none loads twice."""
        if (image, name) not in self._functions:
            function = Function(_call("cuModuleGetFunction", _module(image), name.encode()), self)
            if cluster > _PORTABLE_CLUSTER:
                function.allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            self._functions.setdefault((image, name), function)
        return self._functions[image, name]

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

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            _call("cuMemsetD8", address, byte, size)

    def synchronize(self) -> None:
        _call("cuCtxSynchronize")

    def wait_for(self, stream: int) -> None:
        _call("cuStreamSynchronize", self.streams[stream])

    @contextmanager
    def timing(self, stream: Any) -> Iterator[list[float]]:
        """Waits for what `stream` is given inside. The list then gains its milliseconds."""
        start, end = (_call("cuEventCreate", 0) for _ in range(2))
        try:
            _call("cuEventRecord", start, stream)
            yield (elapsed := list[float]())
            _call("cuEventRecord", end, stream)
            _call("cuEventSynchronize", end)
            elapsed.append(_call("cuEventElapsedTime", start, end))
        finally:
            for event in (start, end):
                _cuda().cuEventDestroy(event)

    def kept_by_capture(self, stream: int) -> list[object]:
        """A list that lives as long as the graph which `stream` is capturing, and its launches."""
        cuda, kept = _cuda(), list[object]()
        status, capture, _, graph, *_ = cuda.cuStreamGetCaptureInfo(self.streams[stream])
        check(status, "cuStreamGetCaptureInfo")
        if capture == cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            # The driver calls the destructor on a thread of its own, maybe after Python has ended.
            # So it is C's `time`, which makes a word of C's heap non-zero.
            word, mark = _libc().calloc(1, 8), ctypes.cast(_libc().time, ctypes.c_void_p).value
            flags = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
            owned = _call("cuUserObjectCreate", word, mark, 1, flags)
            moved = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
            _call("cuGraphRetainUserObject", graph, owned, 1, moved)
            _kept_by_graphs[word] = kept
        return kept


_kept_by_graphs: dict[int, list[object]] = {}  # by the word that tells when the graph is gone
_forgetting = Lock()


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.calloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return libc


def forget_destroyed_graphs() -> None:
    with _forgetting:
        for word in [word for word in list(_kept_by_graphs) if ctypes.c_int64.from_address(word)]:
            del _kept_by_graphs[word]
            _libc().free(word)


class SimulatedDevice(Device):
    """The simulator in a GPU's place. It has no context, no streams and no memory of its own."""

    is_simulated = True

    def __init__(self) -> None:
        self.index, self.target = -1, DEFAULT_TARGET
        self.largest_grid, self.largest_block = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
        self.streams = _Streams({0: 0})
        self.is_current = lambda: True

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def timing(self, stream: Any) -> Iterator[list[float]]:
        start = perf_counter()
        yield (elapsed := list[float]())
        elapsed.append((perf_counter() - start) * 1e3)


class Attributes(NamedTuple):
    """What a launch may ask for beside its shape. Each field has a row in `_ATTRIBUTES`."""

    early: bool = False  # it is set up while the kernel before it ends, and waits for that
    cooperative: bool = False  # all its blocks run at once


# The driver's name for the attribute, and for the member that holds its value.
_ATTRIBUTES = {
    "early": ("PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed"),
    "cooperative": ("COOPERATIVE", "cooperative"),
}


class Function:
    """A loaded kernel."""

    def __init__(self, handle: Any, device: Device) -> None:
        self._handle = handle
        self._device = device
        self._shared_allowed = _SHARED_WITHOUT_OPT_IN

    def allow(self, name: str, value: int) -> None:
        attribute = getattr(_cuda().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _call("cuFuncSetAttribute", self._handle, attribute, value)

    def _allow_shared(self, shared: int) -> None:
        if shared > self._shared_allowed:
            # All that the device has: a limit that only ever rises needs no lock.
            self.allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", self._device.target.shared_per_block)
            self._shared_allowed = self._device.target.shared_per_block

    def largest_cluster(self, threads: int, shared: int) -> int:
        self._allow_shared(shared)
        config = _config((_PORTABLE_CLUSTER * 64, 1, 1), (threads, 1, 1), shared, Attributes())
        return int(_call("cuOccupancyMaxPotentialClusterSize", self._handle, config))

    def configure(
        self, grid: Extents, block: Extents, shared: int, attributes: Attributes
    ) -> Launch:
        cuda = _cuda()
        self._allow_shared(shared)
        if not any(attributes):
            return partial(cuda.cuLaunchKernel, self._handle, *grid, *block, shared)
        handle, launch_with = self._handle, cuda.cuLaunchKernelEx
        configs: dict[int, Any] = {}  # one a stream, never changed, so that threads can share them

        def launch(stream: Any, pointers: int, extra: int) -> Any:
            config = configs.get(int(stream))
            if config is None:
                if len(configs) >= _STREAMS_REMEMBERED:
                    configs.clear()
                config = _config(grid, block, shared, attributes)
                config.hStream = stream
                configs[int(stream)] = config
            return launch_with(config, handle, pointers, extra)

        return launch


def _config(grid: Extents, block: Extents, shared: int, attributes: Attributes) -> Any:
    cuda = _cuda()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared
    listed = []
    for field, value in attributes._asdict().items():
        if value:
            name, member = _ATTRIBUTES[field]
            listed.append(attribute := cuda.CUlaunchAttribute())
            attribute.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            setattr(attribute.value, member, int(value))
    if listed:
        config.attrs, config.numAttrs = listed, len(listed)
    return config


def tensor_map(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, rows: int, address: int
) -> bytes:
    """For tiles of `rows` swizzled rows of 128 bytes, which are zero outside the buffer."""
    cuda, rank = _cuda(), len(shape)
    made = _call(
        "cuTensorMapEncodeTiled",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        rank,
        address,
        [cuda.cuuint64_t(extent) for extent in shape[::-1]],
        [cuda.cuuint64_t(stride * itemsize) for stride in strides[-2::-1]],
        [cuda.cuuint32_t(side) for side in (LINE // itemsize, rows, *[1] * (rank - 2))],
        [cuda.cuuint32_t(1)] * rank,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(made.getPtr(), LINE)


_devices: dict[int, Device] = {}
_opening = Lock()


def device(index: int) -> Device:
    if index not in _devices:
        with _opening:
            if index not in _devices:
                _devices[index] = Device(index)
    return _devices[index]


def target_of(index: int) -> Target:
    """What a device can do. Only to ask about its clusters does this create a context on it."""
    target = _reported_target(index)
    with suppress(FusionError):  # compiling needs no GPU, so it needs no room on one
        return device(index).target if target.cluster > 1 else target
    return target
