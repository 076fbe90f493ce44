"""A stand-in for as much of CuPy as the runtime uses, over the fake driver.

As in CuPy, memory goes back to a pool with its last pointer. Work on a stream that is capturing is
not done, but kept for `replay`.
"""

import contextlib
import ctypes
import sys
import weakref
from types import SimpleNamespace

import numpy as np

from fusermlir.runtime import arrays

STREAM = 77


class Memory:
    def __init__(self, size):
        self.bytes = np.zeros(size + 16, np.uint8)
        self.ptr = -(-self.bytes.ctypes.data // 16) * 16


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class Device(contextlib.nullcontext):
    id = 0


class FakeCuPy:
    def __init__(self, driver):
        self._driver, self._allocators, self._blocks = driver, [self._from_pool], []
        self.in_use = weakref.WeakSet()
        self.work = None  # a list while it is capturing
        stream = SimpleNamespace(ptr=STREAM, is_capturing=lambda: self.work is not None)
        self.cuda = SimpleNamespace(
            Device=Device,
            MemoryPointer=MemoryPointer,
            MemoryAsync=type("MemoryAsync", (), {}),
            alloc=lambda size: self._allocators[-1](size),
            get_allocator=lambda: self._allocators[-1],
            using_allocator=self._using_allocator,
            get_current_stream=lambda: stream,
            runtime=SimpleNamespace(getDevice=lambda: 0),
        )
        self.random = SimpleNamespace(randint=self._randint)
        self.ndarray = type("ndarray", (Array,), {"cupy": self})

    def _from_pool(self, size):
        self.in_use.add(memory := Memory(size))
        self._blocks.append(memory.bytes)
        return MemoryPointer(memory, 0)

    @contextlib.contextmanager
    def _using_allocator(self, allocator):
        self._allocators.append(allocator)
        try:
            yield
        finally:
            self._allocators.pop()

    def _randint(self, *arguments, **options):
        assert self.work is None, "cuRAND cannot be captured"
        return np.random.randint(*arguments, **options)

    def enqueue(self, work):
        work() if self.work is None else self.work.append(work)

    def asarray(self, values):
        if isinstance(values, Array):
            return values
        assert self.work is None, "an upload cannot be captured"
        array = self.ndarray(values.shape, values.dtype)
        array.get()[...] = values
        return array

    def add(self, array, number, out):
        source, target = array.get(), out.get()
        self.enqueue(lambda: np.add(source, number, out=target))

    @contextlib.contextmanager
    def capture(self):
        graph = SimpleNamespace(work=[], destructors=[])
        graph.replay = lambda: [work() for work in graph.work]
        graph.destroy = lambda: [destroy() for destroy in graph.destructors]
        self.work, self._driver.captures[STREAM] = graph.work, graph.destructors
        try:
            yield graph
        finally:
            self.work = None
            del self._driver.captures[STREAM]


class Array:
    device = Device()

    def __init__(self, shape, dtype, memptr=None, strides=None):
        dense = np.empty(shape, dtype)
        self.shape, self.dtype, self.strides = shape, dense.dtype, strides or dense.strides
        self.data = memptr or self.cupy.cuda.alloc(dense.nbytes)

    def get(self):
        """The memory itself, which does not keep it out of the pool."""
        start = (ctypes.c_char * self.dtype.itemsize).from_address(self.data.ptr)
        first = np.frombuffer(start, self.dtype)
        return np.lib.stride_tricks.as_strided(first, self.shape, self.strides)

    def __getitem__(self, index):
        part = self.get()[index]
        pointer = MemoryPointer(self.data.mem, part.ctypes.data - self.data.mem.ptr)
        return type(self)(part.shape, self.dtype, pointer, part.strides)

    def copy(self, order="C"):
        result = type(self)(self.shape, self.dtype)
        source, target = self.get(), result.get()
        self.cupy.enqueue(lambda: np.copyto(target, source))
        return result

    def astype(self, dtype, copy):
        assert self.dtype == dtype
        return self


@contextlib.contextmanager
def installed(driver):
    names = ("cupy", f"{arrays.__name__}.cupy_arrays", "fusermlir.runtime.library.cupy_calls")
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    cupy = sys.modules["cupy"] = FakeCuPy(driver)
    cupy.__spec__ = None
    arrays._adapter.cache_clear()
    try:
        yield cupy
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)
        arrays._adapter.cache_clear()
