"""Which of a kernel's buffers no two threads share an element of."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.host import storage_of


def idle_axes(stage: fiter.Stage, kernel: fiter.KernelOp) -> list[SSAValue]:
    """An axis for each hardware dimension of the launch that `stage` does not use."""
    bound = {fiter.binding_of(axis): axis for other in kernel.stages() for axis in other.axes}
    own = set(map(fiter.binding_of, stage.axes))
    return [axis for binding, axis in bound.items() if binding.is_hardware and binding not in own]


def reads_own_element(load: fiter.LoadOp, store: fiter.StoreOp) -> bool:
    """Whether each point of `load` reads what the same point of `store` writes."""
    alike = (load.buffer, load.index, load.axes) == (store.buffer, store.index, store.axes)
    return alike and set(store.guard.data) <= set(load.guard.data)


def private_buffers(kernel: fiter.KernelOp) -> list[SSAValue]:
    """The storages that a `disjoint` kernel writes, and reads only in the thread that writes."""
    stages = kernel.stages() if kernel.disjoint.data else []
    stores: dict[SSAValue, list[fiter.StoreOp]] = {}
    for store in (stage for stage in stages if isinstance(stage, fiter.StoreOp)):
        stores.setdefault(storage_of(store.buffer), []).append(store)
    for stage in stages:
        if isinstance(stage, fiter.StoreOp) and (stage.lookups or stage.accumulate.data):
            stores.pop(storage_of(stage.buffer), None)
        elif isinstance(stage, fiter.LoadOp) and (storage := storage_of(stage.buffer)) in stores:
            own = any(reads_own_element(stage, store) for store in stores[storage])
            if not own or idle_axes(stage, kernel):
                del stores[storage]
    return list(stores)
