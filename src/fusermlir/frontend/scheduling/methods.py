"""The scheduling calls as methods of a tensor, as `nvfuser_direct` spells them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fusermlir.frontend.nvfuser.axes import Domains, IterDomain
from fusermlir.frontend.recording import RecordedOps
from fusermlir.frontend.scheduling.enums import CacheOp, LoadStoreOpType, MemoryType


class _Calls(Protocol):
    """`fd.sched`, which is built on tensors and so cannot be imported by them."""

    rfactor: Callable[..., Intermediate]
    cache_after: Callable[..., Intermediate]
    cache_before: Callable[..., Intermediate]

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


class Schedulable:
    """A tensor with loop axes. Each method is the call of the same name on `fd.sched`."""

    _ops: RecordedOps

    @property
    def _sched(self) -> _Calls:
        calls: _Calls = vars(self._ops._recorder)["sched"]
        return calls

    def split(self, axis: int, factor: int, inner_split: bool = True) -> None:
        self._sched.split(self, axis, factor, inner_split)

    def inner_split(self, axis: int, factor: int) -> None:
        self._sched.split(self, axis, factor, True)

    def outer_split(self, axis: int, factor: int) -> None:
        self._sched.split(self, axis, factor, False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> None:
        self._sched.merge(self, axis_o, axis_i)

    def reorder(self, old2new: Mapping[int, int]) -> None:
        self._sched.reorder(self, old2new)

    def axis(self, index: int) -> IterDomain:
        number: int = self._sched._loops(self).number(index)
        return self.get_loop_domain()[number]

    def get_loop_domain(self) -> list[IterDomain]:
        return Domains(self, loops := self._sched._loops(self)).of(loops.axes)

    def get_logical_domain(self) -> list[IterDomain]:
        """Its loop axes before any was transformed, so with those that it reduces."""
        return Domains(self, loops := self._sched._loops(self)).of(loops.logical)

    def get_root_domain(self) -> list[IterDomain]:
        """The axes that a reshape made its own from. For another tensor, the logical ones."""
        return Domains(self, self._sched._loops(self)).root()

    def has_root(self) -> bool:
        return self._sched._loops(self).reshapes is not None

    def swizzle(self, x: int, y: int) -> None:
        self._sched.swizzle(self, x, y)

    def set_allocation_domain(self, axes: Sequence[IterDomain], contiguity: object = True) -> None:
        self._sched.set_allocation_domain(self, axes, contiguity)

    def rfactor(self, axes: Sequence[int]) -> Intermediate:
        return self._sched.rfactor(self, axes)

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
    ) -> Intermediate:
        return self._sched.cache_after(self, op_type, cache_op)

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> Intermediate:
        return self._sched.cache_before(self, op_type)

    def circular_buffer(self, number_of_stages: int, prefetch_distance: int = -1) -> None:
        self._sched.circular_buffer(self, number_of_stages, prefetch_distance)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        self._sched.set_memory_type(self, memory_type)


class Intermediate(Schedulable):
    """A cache, a partial reduction or a reduction inside an op. It cannot be an operand."""

    def __init__(self, ops: RecordedOps, key: object) -> None:
        self._ops, self._key = ops, key

    def is_tensor(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Intermediate({self._sched.to_string(self)})"
