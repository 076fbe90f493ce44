"""Times the passes on fusions that grow in one respect, to show that the cost stays near linear.

It needs no GPU.
"""

import time

import numpy as np

from bench.timing import empty_caches
from fusermlir import DataType, FusionDefinition


def ones(*shape):
    return np.ones(shape, np.float32)


def static_inputs(fd, count, shape=(8, 8)):
    first, *others = (fd.define_tensor(shape) for _ in range(count))
    fd.add_output(sum(others, first))
    return [ones(8, 8)] * count


def dynamic_inputs(fd, count):
    return static_inputs(fd, count, (-1, -1))


def unrelated_reductions(fd, count):
    for _ in range(count):
        fd.add_output(fd.ops.sum(fd.define_tensor([-1, -1]), [1]))
    return [ones(8 + n, 16 + n) for n in range(count)]


def padded_rank(fd, rank):
    fd.add_output(fd.ops.reshape(fd.ops.pad(fd.define_tensor([-1] * rank), [1, 1] * rank), [-1]))
    return [ones(*[2] * rank)]


def pads(fd, count):
    x = fd.define_tensor([-1] * 4)
    for _ in range(count):
        x = fd.ops.pad(x, [fd.define_scalar(dtype=DataType.Int) for _ in range(8)])
    fd.add_output(x * 2)
    return [ones(2, 2, 2, 2), *(1 + n % 3 for n in range(8 * count))]


def rolls(fd, count):
    x = fd.define_tensor([-1])
    for _ in range(count):
        by = fd.define_scalar(dtype=DataType.Int)
        x = fd.ops.cat([fd.ops.slice(x, [by], [x.size(0)]), fd.ops.slice(x, [0], [by])])
    fd.add_output(x)
    return [ones(64), *(1 + n % 5 for n in range(count))]


def slices(fd, count):
    x = fd.define_tensor([-1])
    for _ in range(count):
        x = fd.ops.slice(x, *([fd.define_scalar(dtype=DataType.Int)] for _ in range(2)))
    fd.add_output(x * 2)
    return [ones(1000), *[1, -1] * count]


CASES = {
    static_inputs: (512, 2048),
    dynamic_inputs: (512, 2048),
    unrelated_reductions: (32, 128),
    padded_rank: (5, 10, 20),
    pads: (2, 8),
    rolls: (8, 32),
    slices: (32, 128),
}


def seconds(case, count) -> float:
    start = time.process_time()
    with FusionDefinition() as fd:
        inputs = case(fd, count)
    fd.compile(inputs, target="sm_90")
    return time.process_time() - start


if __name__ == "__main__":
    with empty_caches():
        seconds(static_inputs, 2)  # imports the passes
        for case, counts in CASES.items():
            times = (f"{count}: {seconds(case, count):.2f} s" for count in counts)
            print(f"{case.__name__:22}", *times, sep="   ", flush=True)
