"""Products that are bound to `mma`, and caches that are filled by `cp_async` or `tma`."""

from types import SimpleNamespace

import numpy as np
import pytest

from fusermlir import (
    DataType,
    FusionDefinition,
    FusionError,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
)
from fusermlir.backend_nvptx import driver
from fusermlir.runtime import load

P, L = ParallelType, LoadStoreOpType
M, N, K = 136, 72, 200


def halves(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(np.float16)


def needs_warpgroups(device, way=L.tma):
    if way is L.tma and device == "cuda" and not driver.target_of(0).has_warpgroups:
        pytest.skip("needs warpgroups")


def summed(ops, a, b):
    a, b = ops.broadcast(a, [False, True, False]), ops.broadcast(b, [True, False, False])
    return ops.sum(a * b, [2], name="c")


def define(product=None, then=lambda ops, c: ops.relu(c, name="y"), dtype=DataType.Half, rank=2):
    with FusionDefinition() as fd:
        a = fd.define_tensor([-1] * rank, dtype=dtype, name="a")
        b = fd.define_tensor([-1, -1], dtype=dtype, name="b")
        c = product(fd.ops, a, b) if product else fd.ops.linear(a, b, name="c")
        fd.add_output(y := then(fd.ops, c))
    return SimpleNamespace(fd=fd, sched=fd.sched, a=a, b=b, c=c, y=y)


def bind(tensor, *kinds):
    for axis, kind in enumerate(kinds):
        tensor.axis(axis).parallelize(kind)


def tile(c, rows=(1, 64), columns=(1, 64), kinds=(P.grid_y, P.grid_x), at=0):
    """[tiles down, tiles across, teams down, teams across, rows, columns], from axis `at` on."""
    for axis, (teams, each) in ((at + 1, columns), (at, rows)):
        c.split(axis, teams * each)
        c.split(axis + 1, each)
    c.reorder({at + 3: at + 1, at + 4: at + 3})
    for axis, kind in enumerate((*kinds, P.block_z, P.block_y, P.mma, P.mma), at):
        c.axis(axis).parallelize(kind)


def caches(t, way):
    return [x.cache_after(way) for x in (t.a, t.b)]


def run(t, device, *inputs, expected=None):
    inputs = inputs or (halves(M, K), halves(N, K))
    if expected is None:
        expected = np.maximum(inputs[0].astype(np.float32) @ inputs[1].astype(np.float32).T, 0)
    np.testing.assert_array_equal(t.fd.manual_execute(inputs, device=device)[0], expected)
    return t.fd.compile(inputs)


def test_warpgroups_on_tiles_that_a_further_warp_copies(device):
    needs_warpgroups(device)
    t = define()
    for cache, length in zip(caches(t, L.tma), (128, 64), strict=True):
        cache.set_memory_type(MemoryType.shared)
        cache.split(1, 64)
        cache.split(0, length)
        cache.reorder({1: 2})
        bind(cache, P.serial, P.serial, P.tma, P.tma)
        t.sched.warp_specialize(cache, 3, 2, P.block_z)
    tile(t.c, rows=(2, 64))
    t.sched.transform_like(t.c, [t.y])
    t.sched.parallelize_like(t.c, selected_tensors=[t.y])
    t.sched.inline_most()
    program = run(t, device)
    (kernel,) = program.kernels
    assert (kernel.grid, kernel.block) == ((2, 2, 1), (4, 8, 12))
    assert "wgmma.f16 on tiles of 128 x 64, 3 stages" in program.ir("iter")
    assert "cp.async.bulk.tensor" in program.cuda


def test_warps_on_a_sum_over_a_broadcast_product(device):
    t = define(summed)
    for cache in caches(t, L.cp_async):
        cache.cache_after(L.load_matrix)
        cache.circular_buffer(5)
    tile(t.c, rows=(2, 32), columns=(2, 64))
    t.c.split(-1, 64)
    t.c.axis(-1).parallelize(P.mma)
    t.sched.transform_like(t.c)
    t.sched.parallelize_like(t.c)
    t.sched.inline_most()
    program = run(t, device)
    (kernel,) = program.kernels
    assert (kernel.grid, kernel.block) == ((1, 3, 1), (4, 8, 4))
    assert "mma.f16 on tiles of 64 x 128, 5 stages" in program.ir("iter")
    assert all(each in program.cuda for each in ("cp.async.cg", "ldmatrix", "mma.sync"))


@pytest.mark.parametrize("way", [L.tma, L.cp_async])
def test_a_few_blocks_take_the_tiles_of_a_batch_in_turn(device, way):
    needs_warpgroups(device, way)
    t = define(lambda ops, a, b: ops.matmul(a, b), rank=3)
    caches(t, way)
    tile(t.c, kinds=(P.serial, P.serial), at=1)
    t.c.merge(0)
    t.c.merge(0)
    t.c.split(0, 3)
    t.c.axis(1).parallelize(P.grid_x)
    a, b = halves(2, 70, 72), halves(72, N)
    assert run(t, device, a, b, expected=np.maximum(a @ b, 0)).kernels[0].grid == (3, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("way", "rows", "columns"),
    [
        (L.tma, (1, 128), (1, 128)),
        (L.tma, (2, 64), (1, 256)),
        (L.tma, (2, 128), (1, 128)),
        (L.cp_async, (2, 64), (4, 64)),
        (L.cp_async, (6, 32), (1, 128)),
        (L.cp_async, (3, 64), (3, 64)),
    ],
)
def test_large_tiles_on_a_gpu(way, rows, columns):
    needs_warpgroups("cuda", way)
    t = define()
    caches(t, way)
    tile(t.c, rows, columns)
    run(t, "cuda", halves(1000, 328), halves(520, 328))


def test_the_second_operand_may_have_the_rows_and_merged_axes_the_columns(device):
    t = define(rank=3)
    t.c.merge(0)
    t.c.reorder({0: 1})
    tile(t.c, rows=(4, 16))
    assert run(t, device, halves(3, 50, 40), halves(N, 40)).kernels[0].grid == (3, 2, 1)


def test_two_products_share_a_kernel_with_a_bias_and_a_sum(device):
    needs_warpgroups(device)
    with FusionDefinition() as fd:
        shapes = [M, 32], [N, 32], [N, 32], [N]
        x, gate, up, bias = (fd.define_tensor(shape, dtype=DataType.Half) for shape in shapes)
        first = fd.ops.linear(x, gate, bias)
        fd.add_output(fd.ops.sum(fd.ops.relu(first) * fd.ops.linear(x, up), [0]))
        x.cache_after(L.tma)
        tile(first)
        fd.sched.transform_like(first)
        fd.sched.parallelize_like(first)
    x, gate, up, bias = inputs = halves(M, 32), halves(N, 32), -halves(N, 32), halves(N)
    expected = (np.maximum(x @ gate.T + bias, 0).astype(np.float32) * (x @ up.T)).sum(0)
    program = run(SimpleNamespace(fd=fd), device, *inputs, expected=expected)
    assert len(program.kernels) == 2
    assert "tiles of 64 x 128" in program.ir("iter")


def test_the_kernels_around_a_product_follow_their_own_schedules(device):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], dtype=DataType.Half) for _ in "ab")
        before = fd.ops.abs(a)
        c = fd.ops.linear(before, b)
        fd.add_output(after := fd.ops.relu(fd.ops.segment_set(c)))
        for tensor in (before, after):
            bind(tensor, P.grid_x, P.block_x)
        before.cache_after(L.cp_async)
        tile(c)
    a, b = halves(70, 40), halves(N, 40)
    program = run(SimpleNamespace(fd=fd), device, a, b, expected=np.maximum(abs(a) @ b.T, 0))
    assert [kernel.block for kernel in program.kernels] == [(64, 1, 1), (4, 8, 1), (96, 1, 1)]


def test_the_schedule_is_text_that_compiles_to_the_same_code():
    t = define()
    t.sched.warp_specialize(caches(t, L.tma)[0], 4, 3, P.block_y)
    tile(t.c)
    program = t.fd.compile([halves(M, K), halves(N, K)])
    text = program.ir("tensor")
    assert all(each in text for each in ("mma [4, 5]", "by tma", "stages 4 specialized"))
    assert load(text).cuda == program.cuda


def transpose(dtype=DataType.Float, lanes=4):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=dtype, name="x")
        fd.add_output(y := fd.ops.permute(x, [1, 0], name="y"))
        staged = x.cache_after(L.cp_async)
        y.split(1, 32)
        y.split(0, 32)
        y.reorder({1: 2})
        fd.sched.transform_like(y)
        bind(y, P.grid_x, P.grid_y, P.block_y, P.block_x)
        staged.reorder({2: 3})
        staged.split(3, lanes)
        bind(staged, P.grid_x, P.grid_y, P.block_y, P.block_x, P.vectorize)
    return fd


@pytest.mark.parametrize(("columns", "size"), [(48, 16), (45, 4)])
def test_a_tile_outside_a_product_travels_as_wide_as_is_aligned(device, columns, size):
    fd, x = transpose(), halves(40, columns).astype(np.float32)
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], x.T)
    assert f"async_copy_{size}(" in fd.compile([x]).cuda


def test_the_ragged_end_of_aligned_rows_is_copied_one_by_one(device):
    fd, x = transpose(DataType.Half, 8), halves(40, 48)[:, :45]
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], x.T)
    assert "async_copy_16(" in fd.compile([x]).cuda


def test_two_bytes_are_too_few_for_cp_async():
    with pytest.raises(FusionError, match=r"x_cache.*4, 8 or 16 aligned bytes, and only 2"):
        transpose(DataType.Half).compile([halves(40, 45)])


def tiled(t, way=None, **shape):
    tile(t.c, **shape)
    return caches(t, way) if way else None


def boxed(t, rows):
    cache = tiled(t, L.tma)[0]
    cache.split(1, 64)
    cache.split(0, rows)
    cache.reorder({1: 2})


def unevenly(t):
    t.c.split(1, 64)
    t.c.split(0, 64)
    t.c.split(1, 48)
    t.c.reorder({3: 1})
    bind(t.c, P.grid_y, P.grid_x, P.block_y, P.mma, P.mma)


def in_uneven_bands(t):
    tiled(t, L.tma, kinds=(P.serial, P.serial))
    t.c.split(0, 2)
    bind(t.c, P.grid_x, P.grid_y)


REFUSED = {
    "c, axis 2: .* last turns may lack a tile, but 2 is not known to divide": in_uneven_bands,
    "a_cache: .*no cache that tma fills": lambda t: t.sched.warp_specialize(
        tiled(t, L.cp_async)[0], 2, 1, P.block_y
    ),
    "which is 3, but the prefetch distance is 1": lambda t: tiled(t, L.tma)[0].circular_buffer(
        4, 1
    ),
    "2 stages or more, got 1": lambda t: tiled(t, L.tma)[0].circular_buffer(1),
    "not block_x": lambda t: t.sched.warp_specialize(tiled(t, L.tma)[0], 2, 1, P.block_x),
    "leave num_registers out": lambda t: t.sched.warp_specialize(
        tiled(t, L.tma)[0], 2, 1, P.block_y, (24, 240)
    ),
    "tma cannot fill MemoryType.local": lambda t: tiled(t, L.tma)[0].set_memory_type(
        MemoryType.local
    ),
    "c: bind to mma its last two axes": lambda t: bind(t.c, P.mma),
    "c, axis 0: split the rows or columns into tiles": lambda t: bind(t.c, P.mma, P.mma),
    "c, axis 3: .* a tile evenly among warps": unevenly,
    "c, axis 1: only one loop goes over tiles": lambda t: tiled(t, kinds=(P.serial, P.serial)),
    "c, axis 0: a loop over tiles is serial": lambda t: tiled(t, kinds=(P.unroll, P.grid_x)),
    "c, axis 0: warps can share out only": lambda t: tiled(t, kinds=(P.block_x, P.grid_x)),
    "c, axis 4: a warpgroup has a multiple of 64 rows, got 32": lambda t: tiled(
        t, L.tma, rows=(2, 32)
    ),
    "c, axis 5: a warp has a multiple of 64 columns, got 8": lambda t: tiled(t, columns=(8, 8)),
    "c, axis 4: a tile has a multiple of 64 rows, up to 256, got 48": lambda t: tiled(
        t, rows=(3, 16)
    ),
    "c, axis 5: a tile has up to 256 columns, got 320": lambda t: tiled(t, columns=(5, 64)),
    "c: a warp's registers hold 4096 sums, got 8192": lambda t: tiled(t, columns=(1, 128)),
    "c, axis 5: warpgroups share out a tile's rows": lambda t: tiled(t, L.tma, columns=(2, 64)),
    "c, axis 4: a block has 1 or 2 warpgroups": lambda t: tiled(t, L.tma, rows=(3, 64)),
    "c: shared memory has room for 13 stages": lambda t: tiled(t, L.tma)[0].circular_buffer(20),
    "c: its operands have one number of stages": lambda t: [
        cache.circular_buffer(n) for n, cache in enumerate(tiled(t, L.tma), 2)
    ],
    "c: its operands travel alike": lambda t: (
        tiled(t),
        t.a.cache_after(L.tma),
        t.b.cache_after(L.cp_async),
    ),
    "a_cache: an operand's caches are tma, or": lambda t: tiled(t, L.set),
    "a_cache_cache: an operand's caches": lambda t: tiled(t, L.tma)[0].cache_after(L.load_matrix),
    "a_cache: it holds tiles of c, 64 by 64": lambda t: boxed(t, 32),
    "a_cache: tiles are laid out and swizzled": lambda t: tiled(t, L.tma)[0].swizzle(0, 1),
    "y: it is in the kernel of c.*segment_set": lambda t: (tiled(t), t.y.split(1, 4)),
    "c_cache: it is in the kernel of c": lambda t: (
        tiled(t),
        t.c.cache_after().set_memory_type(MemoryType.shared),
    ),
    "y, axis 4: mma is for a matmul": lambda t: tile(t.y),
    "c_cache: tma serves only an operand": lambda t: t.c.cache_after(L.tma),
    "c_cache: only the operands .* have stages": lambda t: t.c.cache_after(
        L.cp_async
    ).circular_buffer(2),
    "a: no generated kernel computes or reads": lambda t: caches(t, L.tma),
    "c_cache_cache: cp_async copies from global": lambda t: t.c.cache_after().cache_after(
        L.cp_async
    ),
}
OF_A_SUM = {
    "c, axis 7: a step sums 64 elements, and an atom 16": lambda t: t.c.split(-1, 32),
    "c, axis 6: a product's reduced axes are serial": lambda t: t.c.axis(-1).parallelize(P.grid_z),
    "c: .* takes no rfactor": lambda t: (t.c.split(-1, 64), t.c.rfactor([-2])),
    "c: tensor cores keep their sums in registers": lambda t: t.c.set_memory_type(
        MemoryType.shared
    ),
}


@pytest.mark.parametrize("complaint", [*REFUSED, *OF_A_SUM])
def test_what_cannot_be_followed_is_refused(complaint):
    t = define(summed if complaint in OF_A_SUM else None)
    if complaint in OF_A_SUM:
        tile(t.c)
    with pytest.raises(FusionError, match=complaint):
        (REFUSED | OF_A_SUM)[complaint](t)
        t.fd.compile([halves(M, K), halves(N, K)], target="sm_90")


@pytest.mark.parametrize(
    ("dtype", "target", "complaint"),
    [
        (DataType.Float, "sm_90", "no tensor core of sm_90 multiplies f32 exactly"),
        (DataType.Half, "sm_80", "sm_80 has not: use cp_async"),
    ],
)
def test_an_atom_that_is_rough_or_missing_is_refused(dtype, target, complaint):
    t = define(dtype=dtype)
    tiled(t, L.tma)
    kind = np.float32 if dtype is DataType.Float else np.float16
    with pytest.raises(FusionError, match=complaint):
        t.fd.compile([halves(M, K).astype(kind), halves(N, K).astype(kind)], target=target)
