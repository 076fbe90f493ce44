"""Sums of squares along rows, scheduled by hand: a block for each row, and four floats to a load.

    python examples/hand_scheduled_reduction.py

It runs on the GPU if there is one, and otherwise on the simulator.
"""

import numpy as np

from fusermlir import FusionDefinition, ParallelType

THREADS, LANES = 128, 4


def sum_of_squares() -> FusionDefinition:
    with FusionDefinition(name="sum_of_squares") as fd:
        x = fd.define_tensor(shape=[-1, -1], name="x")
        total = fd.ops.sum(fd.ops.mul(x, x, name="square"), dims=[1], name="total")
        fd.add_output(total)

        loaded = x.cache_after()
        total.split(1, LANES)
        total.split(1, THREADS)  # [row, step, thread, lane]
        fd.sched.transform_like(total)

        total.axis(0).parallelize(ParallelType.grid_x)
        total.axis(2).parallelize(ParallelType.block_x)
        total.axis(3).parallelize(ParallelType.unroll)
        fd.sched.parallelize_like(total)
        loaded.axis(3).parallelize(ParallelType.vectorize)

        total.rfactor([1, 3])  # each thread adds up its own, and then the block adds up those
        fd.sched.inline_most()
    return fd


if __name__ == "__main__":
    fd = sum_of_squares()
    for tensor in fd.sched.tensors():
        print(fd.sched.to_string(tensor))
    rows = np.random.default_rng(0).standard_normal((8, 2000), np.float32)
    print(fd.compile([rows]).cuda)
    (totals,) = fd.manual_execute([rows])
    np.testing.assert_allclose(totals, np.square(rows).sum(1), rtol=1e-5)
    print("matches NumPy")
