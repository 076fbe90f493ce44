"""nvFuser's usual schedules work as written, and make the kernel that they describe."""

import numpy as np
import pytest
import torch

from fusermlir import DataType, FusionDefinition, MemoryType, ParallelType

P = ParallelType


def numbers(*shape):
    """Small integers keep sums exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def bind(tensor, *kinds):
    for axis, kind in enumerate(kinds):
        tensor.axis(axis).parallelize(kind)


def launch(fd, inputs):
    kernel = fd.compile(inputs).kernels[0]
    assert kernel.scheduler == "hand"
    return tuple(kernel.grid), tuple(kernel.block)


@pytest.mark.parametrize(("shape", "width"), [((6, 200), 4), ((5, 33), 1)])
def test_pointwise_with_vectorised_caches(shape, width, device):
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        y = fd.ops.relu(x + fd.ops.broadcast(bias, [True, False]))
        fd.add_output(y)
        caches = [x.cache_after(), bias.cache_after()]
        y.cache_before()
        y.merge(0)
        y.split(0, 4)
        y.split(0, 128)
        fd.sched.transform_like(y)
        bind(y, P.grid_x, P.block_x)
        fd.sched.parallelize_like(y)
        for tensor in (*caches, y):
            tensor.axis(-1).parallelize(P.vectorize)
        fd.sched.inline_most()
    inputs = [numbers(*shape), numbers(shape[1])]
    (found,) = fd.manual_execute(inputs, device=device)
    np.testing.assert_array_equal(found, np.maximum(inputs[0] + inputs[1], 0))
    assert launch(fd, inputs) == ((-(-found.size // 512), 1, 1), (128, 1, 1))
    (load,) = [line for line in fd.compile(inputs).ir("iter").splitlines() if "load %in1" in line]
    assert ("width 4" in load) == (width == 4)


@pytest.mark.parametrize("shape", [(3, 1000), (1, 5), (4, 1)])
def test_block_reduction_in_the_older_spelling(shape, device):
    class RowSums(FusionDefinition):
        def definition(self):
            self.x = self.define_tensor([-1, -1])
            self.total = self.ops.sum(self.x * self.x, [1])
            self.add_output(self.total)

        def schedule(self):
            self.sched.split(self.total, 1, 64)
            partial = self.sched.rfactor(self.total, [1])
            self.sched.transform_like(partial)
            self.sched.parallelize(partial, 0, P.grid_x)
            self.sched.parallelize(partial, 2, P.block_x)
            self.sched.parallelize_like(partial)
            self.sched.inline_most()

    fd, x = RowSums(), numbers(*shape)
    np.testing.assert_array_equal(fd.execute([x], device=device)[0], (x * x).sum(1))
    assert launch(fd, [x]) == ((shape[0], 1, 1), (64 if shape[1] > 1 else 1, 1, 1))
    assert "_hand" in fd.last_cuda_code()
    (automatic,) = fd.execute([x], device=device, override_user_schedule=True)
    np.testing.assert_array_equal(automatic, (x * x).sum(1))


def test_outer_reduction_of_narrow_floats(device):
    with FusionDefinition() as fd:
        total = fd.ops.sum(fd.define_tensor([-1, -1], dtype=DataType.BFloat16), [0])
        fd.add_output(total)
        total.split(1, 32)
        total.split(0, 8)
        total.reorder({2: 0, 3: 1})
        partial = total.rfactor([2])
        bind(partial, P.grid_x, P.block_x, P.serial, P.block_y)
        fd.sched.parallelize_like(partial)
    x = torch.from_numpy(numbers(21, 70)).bfloat16()
    assert torch.equal(fd.manual_execute([x], device=device)[0], x.sum(0))
    assert launch(fd, [x]) == ((3, 1, 1), (32, 8, 1))


def persistent(fd, x, y):
    """Each thread keeps two vectors of the row, however long that is."""
    cache = x.cache_after()
    y.cache_before()
    y.split(1, 4)
    y.split(1, 2, inner_split=False)
    fd.sched.transform_like(y)
    for tensor in fd.sched.tensors():
        if fd.sched.is_reduction(tensor):
            tensor.rfactor([1, 3])
    bind(y, P.grid_x, P.unroll, P.block_x)
    fd.sched.parallelize_like(y)
    for tensor in (cache, y):
        tensor.axis(3).parallelize(P.vectorize)
    fd.sched.inline_most()


def test_persistent_layer_norm(device):
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        variance, mean = fd.ops.var_mean(x, [1], correction=0, keepdim=True)
        y = (x - mean) * fd.ops.rsqrt(variance + 1e-5) * weight
        fd.add_output(y)
        persistent(fd, x, y)
    for columns, threads in ((512, 64), (300, 64), (1000, 128)):
        inputs = [torch.randn(3, columns), torch.randn(columns)]
        expected = torch.layer_norm(inputs[0], [columns], inputs[1])
        torch.testing.assert_close(fd.manual_execute(inputs, device=device)[0], expected)
        assert launch(fd, inputs) == ((3, 1, 1), (threads, 1, 1))
        assert fd.compile(inputs).ir("iter").count("fiter.load %in0") == 1


def test_the_reductions_inside_softmax(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 200])
        y = fd.ops.softmax(x, 1)
        fd.add_output(y)
        persistent(fd, x, y)
    x = torch.randn(4, 200)
    torch.testing.assert_close(fd.manual_execute([x], device=device)[0], x.softmax(1))
    assert launch(fd, [x]) == ((4, 1, 1), (25, 1, 1))


@pytest.mark.parametrize("memory", ["shared", "global"])
@pytest.mark.parametrize("shape", [(64, 32), (37, 50)])
def test_transpose_through_a_tile(shape, memory, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        y = fd.ops.permute(x, [1, 0])
        fd.add_output(y)
        tile = x.cache_after()
        tile.set_memory_type(getattr(MemoryType, memory))
        y.split(1, 32)
        y.split(0, 32)
        y.reorder({1: 2})
        y.merge(0)
        fd.sched.transform_like(y)
        tile.reorder({1: 2})
        for tensor in (tile, y):
            tensor.merge(1)
            tensor.split(1, 4)
            tensor.split(1, 128)
            bind(tensor, P.grid_x, P.unroll, P.block_x, P.vectorize)
        fd.sched.inline_most()
    x = numbers(*shape)
    (found,) = fd.manual_execute([x], device=device)
    np.testing.assert_array_equal(found, x.T)
    assert found.flags.c_contiguous
    cuda = fd.compile([x]).cuda
    assert ("__shared__" in cuda) == (memory == "shared")
    assert cuda.count("__syncthreads") == 1


@pytest.mark.parametrize("inner_split", [True, False])
def test_grid_reduction(inner_split, device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        total = fd.ops.sum(x, [1])
        fd.add_output(total * 2)
        total.split(1, 64)
        total.split(1, 3, inner_split)
        partial = total.rfactor([2])
        bind(partial, P.grid_y, P.grid_x, P.serial, P.block_x)
        fd.sched.parallelize_like(partial)
        fd.sched.inline_most()
    x = numbers(2, 1100)
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], x.sum(1) * 2)
    assert launch(fd, [x]) == ((6 if inner_split else 3, 2, 1), (64, 1, 1))
    assert len(fd.compile([x]).kernels) == 2


def test_group_norm_through_reshapes(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 6, 20])
        groups = fd.ops.reshape(x, [2, 3, 40])
        mean = fd.ops.mean(groups, [2], keepdim=True)
        y = fd.ops.reshape(groups - mean, [2, 6, 20]) * fd.define_tensor([6, 1])
        fd.add_output(y)
        mean.split(2, 32)
        fd.sched.transform_like(mean)
        bind(mean, P.grid_y, P.grid_x, P.serial, P.block_x)
        fd.sched.parallelize_like(mean)
        fd.sched.inline_most()
    inputs = [numbers(2, 6, 20), numbers(6, 1)]
    fd.manual_validate(inputs, device=device)
    assert launch(fd, inputs) == ((3, 2, 1), (32, 1, 1))


def test_a_shared_loop_is_bound_once_for_all(device):
    with FusionDefinition() as fd:
        doubled = fd.define_tensor([-1]) * 2
        y = doubled + 1
        y.split(0, 32)
        fd.sched.transform_like(y)
        fd.sched.inline_most()
        bind(y, P.grid_x, P.block_x)
        fd.add_output(y)
    x = numbers(100)
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], x * 2 + 1)
    assert launch(fd, [x]) == ((4, 1, 1), (32, 1, 1))


@pytest.mark.parametrize(
    ("position", "buffer"), [(0, "f32[5, 3, 4]"), (1, "f32[3, 4]"), (2, "f32[4]")]
)
def test_inline_at_sizes_the_buffer(position, buffer):
    with FusionDefinition() as fd:
        held = fd.ops.exp(fd.define_tensor([5, 3, 4]), name="held")
        y = held + 1
        fd.add_output(y)
        fd.sched.inline_at(y, position)
    x = numbers(5, 3, 4)
    fd.manual_validate([x], device="sim")
    text = fd.compile([x]).ir("loop")
    (line,) = [line for line in text.splitlines() if "%held = " in line]
    assert buffer in line


def test_without_a_schedule_one_thread_does_all():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cumsum(fd.define_tensor([-1, -1]), 1))
    x = numbers(3, 7)
    np.testing.assert_array_equal(fd.manual_execute([x], device="sim")[0], x.cumsum(1))
    assert fd.compile([x]).kernels[0].scheduler != "hand"


def test_an_output_that_others_read_again_is_kept_in_global_memory(device):
    with FusionDefinition() as fd:
        shifted = fd.define_tensor([-1]) + 1
        fd.add_output(shifted)
        fd.add_output(fd.define_tensor([-1, -1]) * shifted)
        fd.sched.inline_most()
    fd.manual_validate([numbers(9), numbers(4, 9)], device=device)


def test_an_axis_that_a_reshape_leaves_alone_keeps_its_schedule(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 1, 3])
        flat = fd.ops.reshape(x, [2, 3])
        fd.add_output(fd.ops.sum(fd.ops.cat([fd.ops.pad(flat, [1, 2]), flat], 1), [1]))
        fd.sched.transform_like(x)
        bind(x, P.grid_x, P.serial, P.block_x)
        fd.sched.parallelize_like(x)
    fd.manual_validate([numbers(2, 1, 3)], device=device)
    assert launch(fd, [numbers(2, 1, 3)]) == ((2, 1, 1), (9, 1, 1))


def test_a_gather_and_an_update_in_place(device):
    with FusionDefinition() as fd:
        table, ids = fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=DataType.Int)
        state = fd.define_tensor([-1, -1])
        new = state + fd.ops.index_select(table, ids, 0)
        fd.add_output(new, alias_input=state)
        new.split(1, 32)
        fd.sched.transform_like(new)
        bind(new, P.grid_x, P.serial, P.block_x)
        fd.sched.inline_most()
    inputs = [numbers(7, 50), np.array([6, 0, 0]), numbers(3, 50)]
    fd.manual_execute(inputs, device=device)
    np.testing.assert_array_equal(inputs[2], numbers(3, 50) + numbers(7, 50)[[6, 0, 0]])
    assert len(fd.compile(inputs).kernels) == 1


def test_a_scan_in_steps(device):
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.cumsum(fd.define_tensor([-1, -1]), 0))
        y.split(0, 4)
        bind(y, P.serial, P.unroll, P.block_x)
    x = numbers(10, 7)
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], x.cumsum(0))


def test_each_block_has_its_own_copy_of_a_global_cache(device):
    """The cache does not vary with the block, but no block can wait for another to write it."""
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([3, 6]), fd.define_tensor([6])
        fd.add_output(y := x + bias)
        cache = bias.cache_after()
        cache.set_memory_type(MemoryType.global_)
        cache.split(0, 2)
        bind(cache, P.block_x, P.vectorize)
        bind(y, P.grid_x, P.block_x)
    fd.manual_validate([numbers(3, 6), numbers(6)], device=device)


def test_a_tensor_that_is_read_at_two_indices():
    with FusionDefinition() as fd:
        x = fd.define_tensor([6, 6])
        twice = x + x
        fd.add_output(y := twice + fd.ops.permute(twice, [1, 0]))
        y.merge(0)
        fd.sched.transform_like(y)
        bind(y, P.block_x)
        fd.sched.inline_most()
    fd.manual_validate([numbers(6, 6)], device="sim")


def test_the_reference_by_either_name():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(y := x == 2)  # which Python takes for False
        y.split(0, 8)
        fd.sched.transform_like(y)
        bind(y, P.grid_x, P.block_x)
        fd.sched.parallelize_like(reference_tv=y, pos=1)
    assert fd.sched.to_string(x) == "in0[i0/8 grid_x, 8]"
    assert [id(tensor) for tensor in fd.sched.tensors()] == [id(x), id(y)]


def test_a_cache_that_threads_fill_is_read_in_a_serial_loop(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([5, 200])
        fd.add_output(y := -x)
        cache = x.cache_after()
        cache.set_memory_type(MemoryType.shared)
        y.set_memory_type(MemoryType.global_)
        bind(cache, P.block_x)
        bind(y, P.unroll)
        fd.sched.inline_most()
    fd.manual_validate([numbers(5, 200)], device=device)
    assert fd.compile([numbers(5, 200)]).ir("gpu").count("fuser.alloc") == 1
