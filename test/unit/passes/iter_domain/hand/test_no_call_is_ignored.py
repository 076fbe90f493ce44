"""A call on a tensor that no generated kernel would compute is followed, or refused by name."""

import numpy as np
import pytest

from fusermlir import DataType, FusionDefinition, FusionError, MemoryType, ParallelType

P = ParallelType
A = np.arange(32, dtype=np.float32).reshape(4, 8) % 5
B = np.arange(64, dtype=np.float32).reshape(8, 8) % 3


def attention(ops, a, b):
    q = ops.reshape(a, [1, 1, 4, 8])
    return ops.sdpfa_fwd(q, q, q, name="product")[0]


def scatter(ops, a, b):
    return ops.scatter(a, ops.cast(a, DataType.Int), a, 1, name="product")


IN_MEMORY = {
    "matmul": lambda ops, a, b: ops.matmul(a, b, name="product"),
    "linear": lambda ops, a, b: ops.linear(a, b, name="product"),
    "sort": lambda ops, a, b: ops.argsort(a, 1, name="product"),
    "cut": lambda ops, a, b: ops.segment_set(-a, name="product"),
    "attention": attention,
    "scatter": scatter,
}


def define(make=IN_MEMORY["matmul"], then=lambda x: x, shapes=(A.shape, B.shape)):
    with FusionDefinition() as fd:
        product = make(fd.ops, *map(fd.define_tensor, shapes))
        fd.add_output(y := then(product))
    return fd, product, y


def bind(tensor):
    tensor.axis(0).parallelize(P.grid_x)
    tensor.axis(1).parallelize(P.block_x)


def launches(fd, *inputs):
    fd.manual_validate(inputs, device="sim")
    return [(kernel.grid[0], kernel.block[0]) for kernel in fd.compile(inputs).kernels]


@pytest.mark.parametrize("then", [lambda x: x, lambda x: -x], ids=["returned", "read"])
@pytest.mark.parametrize("kind", IN_MEMORY)
def test_a_binding_of_a_tensor_in_memory_is_refused(kind, then):
    fd, product, _ = define(IN_MEMORY[kind], then)
    bind(product)
    with pytest.raises(FusionError, match=r"product: no generated kernel .*_ignored\.py:\d+"):
        fd.compile([A, B])


UNFOLLOWED = {
    "split": lambda sched, t: t.split(0, 2),
    "merge": lambda sched, t: t.merge(0),
    "reorder": lambda sched, t: t.reorder({0: 1}),
    "after_its_cache": lambda sched, t: (t.cache_after(), t.split(0, 2)),
    "half_passed_on": lambda sched, t: (t.split(0, 2), bind(t), sched.transform_like(t)),
}


@pytest.mark.parametrize("call", UNFOLLOWED)
def test_each_call_that_no_kernel_takes_over_is_refused(call):
    fd, product, _ = define(then=lambda x: -x)
    UNFOLLOWED[call](fd.sched, product)
    with pytest.raises(FusionError, match="product: no generated kernel"):
        fd.compile([A, B])


def test_a_cache_that_no_kernel_reads_is_refused():
    fd, product, _ = define(then=lambda x: x.matmul(x.permute([1, 0])))
    product.cache_after()
    with pytest.raises(FusionError, match="product: no generated kernel"):
        fd.compile([A, B])


def test_a_view_does_not_take_a_call_over():
    fd, product, _ = define(then=lambda x: x.reshape([4, 8, 1]))
    bind(product)
    fd.sched.parallelize_like(product)
    with pytest.raises(FusionError, match="product: no generated kernel"):
        fd.compile([A, B])


@pytest.mark.parametrize("model", ["product", "reader"])
def test_calls_on_all_tensors_work_beside_a_library_call(model):
    fd, product, y = define(then=lambda x: -x)
    reference = product if model == "product" else y
    reference.split(1, 2)
    fd.sched.transform_like(reference)
    bind(reference)
    fd.sched.parallelize_like(reference)
    product.set_memory_type(MemoryType.global_)
    product.cache_after()
    fd.sched.inline_most()
    assert launches(fd, A, B) == [(4, 4)]


@pytest.mark.parametrize(
    "then",
    [lambda x: x, lambda x: x.matmul(x.permute([1, 0]))],
    ids=["returned", "library_operand"],
)
def test_a_scheduled_view_is_copied(then):
    fd, view, _ = define(lambda ops, a, b: ops.reshape(a, [2, 16]), then)
    assert fd.compile([A, B]).kernels == []
    bind(view)
    assert launches(fd, A, B) == [(2, 16)]


def test_a_scheduled_view_is_not_lost_inside_another():
    fd, view, _ = define(
        lambda ops, a, b: ops.reshape(a, [2, 16], name="v"), lambda x: x.reshape([32])
    )
    bind(view)
    with pytest.raises(FusionError, match=r"%v: .* blocks cannot exchange values"):
        fd.compile([A, B])


@pytest.mark.parametrize(("rows", "terms"), [(0, 8), (4, 0)])
def test_an_empty_tensor_is_no_reason_to_refuse(rows, terms):
    fd, _, y = define(then=lambda x: (-x).permute([1, 0]), shapes=([-1, -1], [-1, -1]))
    bind(y)
    fd.sched.parallelize_like(y)
    assert launches(fd, A[:rows, :terms], B[:terms]) == [(8, 32)] * (rows > 0)  # a whole warp


def test_a_tensor_that_no_output_needs_is_no_reason_to_refuse():
    fd, _, _ = define(lambda ops, a, b: (ops.exp(a), ops.neg(a))[1])
    for tensor in fd.sched.tensors():
        bind(tensor)
    assert launches(fd, A, B) == [(4, 8)]
