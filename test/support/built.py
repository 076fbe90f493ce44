"""Fusions from plain functions, and what their kernels read and write."""

from typing import NamedTuple

import numpy as np

from fusermlir import DataType, FusionDefinition
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.host import storage_of
from fusermlir.frontend.data_types import data_type_of
from fusermlir.fuzz import Input, check
from fusermlir.passes.runner import run_passes
from fusermlir.pipeline import passes_until


def floats(*shape, **layout):
    return Input(DataType.Float, shape, seed=sum(shape), **layout)


def halves(*shape, **layout):
    return Input(DataType.Half, shape, seed=sum(shape), **layout)


def arrays(inputs):
    return [x.view(x.memory()) if isinstance(x, Input) else x for x in inputs]


def fuse(function, inputs, static=True, into=None):
    """`function(ops, *handles)` gives the outputs. With `into`, the first updates that input."""
    with FusionDefinition() as fd:
        handles = []
        for x in inputs:
            if isinstance(x, int):
                handles.append(fd.define_scalar(dtype=DataType.Int))
            else:
                shape = [n if static or n == 1 else -1 for n in x.shape]
                dtype = x.dtype if isinstance(x, Input) else data_type_of(x.dtype)
                handles.append(fd.define_tensor(shape, dtype=dtype))
        results = function(fd.ops, *handles)
        results = list(results) if isinstance(results, tuple | list) else [results]
        if into is not None:
            fd.add_output(results.pop(0), alias_input=handles[into])
        for result in results:
            fd.add_output(result)
    return fd


def checked(function, *inputs, device="sim", static=True, into=None):
    """The program, once it has given the evaluator's answer."""
    fd = fuse(function, inputs, static, into)
    tally = check(fd, inputs, device=device)
    assert tally.undecided <= tally.elements / 100
    return fd.compile(arrays(inputs))


def compiled(function, *inputs, static=True):
    """For sizes too large to run. Only the inputs' shapes and dtypes count."""
    blank = [np.empty(x.shape, x.dtype.value) for x in inputs]
    return fuse(function, inputs, static).compile(blank)


def part(ops, x, axis, start, end, step=1):
    starts, ends, steps = [0] * x.ndim, list(x.shape()), [1] * x.ndim
    starts[axis], ends[axis], steps[axis] = start, end, step
    return ops.slice(x, starts, ends, steps)


def rotated(ops, x):
    half = x.size(-1) / 2
    return ops.cat([-part(ops, x, -1, half, x.size(-1)), part(ops, x, -1, 0, half)], -1)


class Access(NamedTuple):
    buffer: str
    index: str
    width: int
    kernel: int


def accesses(program, kind=fiter.LoadOp):
    module = program.source
    run_passes(module, passes_until("iter"))
    kernels = (op for op in module.walk() if isinstance(op, fiter.KernelOp))
    return [
        Access(storage_of(s.buffer).name_hint, str(list(s.index.data)), s.width.data, number)
        for number, kernel in enumerate(kernels)
        for s in kernel.stages()
        if isinstance(s, kind)
    ]


def stores(program):
    return accesses(program, fiter.StoreOp)


def passes_over(program, buffer):
    """How many kernels read `buffer`."""
    return len({load.kernel for load in accesses(program) if load.buffer == buffer})
