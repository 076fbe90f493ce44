"""What the runtime knows about an argument, and what it asks of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from fusermlir.backend_nvptx.driver import Device
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.errors import FusionError
from fusermlir.index.layout import reach
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.numpy_types import Array

Ints: TypeAlias = tuple[int, ...]
# Runs a program's launches for one set of sizes: an allocator's handles in, its handles out.
Run: TypeAlias = Callable[[Sequence[Any]], list[Any]]

HOST = -1  # as a device index
LEGACY_STREAM = 1

_BY_NAME = {dtype.long_name: dtype for dtype in DType}


def dtype_named(name: str) -> DType:
    if name not in _BY_NAME:
        raise FusionError(f"has dtype {name}, which is not supported")
    return _BY_NAME[name]


class Layout(NamedTuple):
    dtype: DType
    shape: Ints
    strides: Ints  # in elements

    def span(self) -> tuple[int, int]:
        """The bytes that the elements lie in, as offsets from the first element's address."""
        low, high = reach(self.shape, self.strides)
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Whether `strides` reach the same elements."""
        triples = zip(self.shape, self.strides, strides, strict=True)
        return 0 in self.shape or all(n == 1 or own == other for n, own, other in triples)


def row_major(shape: Sequence[int]) -> Ints:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


class Argument(NamedTuple):
    """An array of any library, by its memory."""

    value: Any
    library: Library
    device: int
    layout: Layout
    address: int
    writable: bool = True
    has_data: bool = True  # a meta tensor has none, and its address is its offset
    original: Any = None  # the caller's array, where `value` is a copy
    capsule: Any = None  # holds the memory of a DLPack array

    @property
    def align(self) -> int:
        if 0 in self.layout.shape:
            return WIDEST_ACCESS
        address = self.address | WIDEST_ACCESS
        return address & -address


class Namespace(NamedTuple):
    """Where a library call runs."""

    kind: str
    device: Any


class Library(ABC):
    """A kind of array: torch's, NumPy's, CuPy's, or one reached through DLPack."""

    name: str

    @abstractmethod
    def describe(self, value: Any) -> Argument:
        """Its errors continue a sentence that begins with the input's name."""

    @abstractmethod
    def from_host(self, stored: Array, dtype: DType, device: int) -> Any:
        """An array of this kind on `device`, from a NumPy array in storage dtype."""

    @abstractmethod
    def copy(self, argument: Argument) -> Any: ...

    @abstractmethod
    def namespace(self, device: int) -> Namespace: ...

    @abstractmethod
    def allocator(self, device: Device) -> Allocator: ...

    def calling(self) -> AbstractContextManager[object]:
        """Surrounds a library call."""
        return nullcontext()

    def standing_for(self, value: Any, dtype: DType) -> Any:
        """`value` as `dtype`, if it is as near as this library's arrays come to that."""
        return value

    def returned(self, results: list[Any]) -> list[Any]:
        """A call's results, as the caller gets them."""
        return results


class Allocator(ABC):
    """One library's memory and stream on one GPU, or on the simulator.

    Launchers hold arrays by *handles*, which for torch and CuPy are the arrays themselves. The
    callable attributes are what a launch costs, so they are C functions where there are any.
    """

    empty: Callable[[Ints, Ints, Any], Any]  # from shape, strides and `self.dtype(...)`
    address: Callable[[Any], int]
    stream: Callable[[], int]
    waits = False  # a call returns only when its kernels have ended on the GPU
    takes_tensors = (
        False  # its handles are torch's tensors, so a call can go straight to a launcher
    )

    def __init__(self, library: Library, device: Device) -> None:
        self.library = library
        self.device = device
        self.home = device.index  # where the caller's arrays are, and library calls run
        self.is_current = device.is_current

    def current(self) -> AbstractContextManager[None]:
        return self.device.current()

    def dtype(self, dtype: DType) -> Any:
        return dtype

    @abstractmethod
    def view(self, base: Any, layout: Layout, offset: int) -> Any:
        """A handle to `base`'s memory from `offset` bytes on."""

    @abstractmethod
    def adopt(self, array: Any, layout: Layout) -> Any:
        """A handle to a library call's result, copied if it lacks `layout` or is misaligned."""

    def publish(self, handle: Any) -> Any:
        """The array that the caller or a library call gets."""
        return handle

    def execute(self, run: Run, arguments: Sequence[Any], updated: Sequence[int]) -> list[Any]:
        """`arguments` are `Argument`s and numbers."""
        return run([a.value if isinstance(a, Argument) else a for a in arguments])
