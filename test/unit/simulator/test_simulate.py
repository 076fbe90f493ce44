"""Correct kernels give the right answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.kernels import kernel, program, run

from fusermlir.errors import FusionError
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType
from fusermlir.simulator import SimulationError, simulate

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(64, dtype=np.float32)


def test_guarded_loads_give_zero_and_garbage_is_silent():
    result = run("""
        %v = fgpu.load %x[tx + 60] if (tx < 4) : f32
        %nan = fuser.apply div(%v, %v) : f32
        fgpu.store %v to %y[tx]""")
    assert_array_equal(result, np.pad(X[60:], (0, 60)))


def test_both_branches_write_one_register():
    result = run("""
        %r = fgpu.alloc : f32[1] register
        %v = fgpu.load %x[tx] : f32
        fgpu.if (tx mod 3 == 0) {
          %n = fuser.apply neg(%v) : f32
          fgpu.store %n to %r[0]
        } else {
          fgpu.store %v to %r[0]
        }
        %w = fgpu.load %r[0] : f32
        %z = fgpu.load %r[0] if (tx < 50) : f32
        %s = fuser.apply add(%w, %z) : f32
        fgpu.store %s to %y[tx]""")
    assert_array_equal(result, np.where(X % 3 == 0, -X, X) * np.where(X < 50, 2, 1))


def test_a_loop_may_have_a_different_extent_in_each_thread():
    result = run("""
        %sum = fgpu.alloc : f32[1] register
        %zero = fuser.constant 0.0 : f32
        fgpu.store %zero to %sum[0]
        fgpu.for i < tx + 1 serial {
          fgpu.let back = tx - i
          %v = fgpu.load %x[back] : f32
          %old = fgpu.load %sum[0] : f32
          %new = fuser.apply add(%old, %v) : f32
          fgpu.store %new to %sum[0]
        }
        %total = fgpu.load %sum[0] : f32
        fgpu.store %total to %y[tx]""")
    assert_array_equal(result, X.cumsum())


def test_sibling_loops_may_bind_one_name():
    result = run(
        """
        fgpu.for i < 2 serial {
          %v = fuser.index tx*2 + i : i32
          fgpu.store %v to %y[tx*2 + i] if (i == 0)
        }
        fgpu.for i < 2 serial {
          %w = fuser.index tx*2 + i : i32
          fgpu.store %w to %y[tx*2 + i] if (i == 1)
        }""",
        y="i32[128] global",
    )
    assert_array_equal(result, np.arange(128))


def test_all_hardware_ids_across_batches():
    result = run(
        """
        fgpu.let id = (((((bz*3 + by)*50 + bx)*2 + cx)*2 + tz)*3 + ty)*10 + tx
        %v = fuser.index id : i64
        fgpu.store %v to %y[id]""",
        launch="grid.x = 50, grid.y = 3, grid.z = 2, cluster.x = 2, block.x = 10, block.y = 3,"
        " block.z = 2",
        y="i64[36000] global",
    )
    assert_array_equal(result, np.arange(36000))


LANE = np.arange(64)


@pytest.mark.parametrize(
    ("how", "source"),
    [
        ("xor 5", LANE ^ 5),
        ("up 2", np.where(LANE % 32 < 2, LANE, LANE - 2)),
        ("lane 31", LANE | 31),
        ("lane 31 - tx mod 32", LANE ^ 31),
    ],
)
def test_shuffles_stay_within_a_warp(how, source):
    body = f"%v = fgpu.load %x[tx] : f32  %w = fgpu.shuffle %v {how}  fgpu.store %w to %y[tx]"
    assert_array_equal(run(body), source)


def test_narrow_registers_round():
    values = (1 + X / 1024).astype(np.float32)
    body = """
        %r = fgpu.alloc : bf16[1] register
        %v = fgpu.load %x[tx] : f32
        fgpu.store %v to %r[0]
        %w = fgpu.load %r[0] : f32
        fgpu.store %w to %y[tx]"""
    assert_array_equal(run(body, values), 1 + np.rint(X / 8) / 128)


@pytest.mark.parametrize(
    ("array", "strides"),
    [
        (np.broadcast_to(X[:8], (8, 8)), "0, 1"),
        (np.lib.stride_tricks.sliding_window_view(X[:15], 8), "1, 1"),
        (X.reshape(8, 8)[::-1, ::-1], "-8, -1"),
        (np.arange(256, dtype=np.float32).reshape(16, 16)[1::2, ::-2].T, "-2, 32"),
    ],
)
def test_inputs_of_any_strides(array, strides):
    row, column = strides.split(",")
    body = f"%v = fgpu.load %x[(tx div 8)*{row} + (tx mod 8)*{column}] : f32"
    result = run(
        f"{body}  fgpu.store %v to %y[tx]", array, x=f"f32[8, 8] global strides [{strides}]"
    )
    assert_array_equal(result, array.ravel())


def test_an_empty_launch_is_skipped():
    body = "%v = fgpu.load %x[tx] : f32  fgpu.store %v to %y[tx]"
    empty = "f32[0] global"
    assert run(body, X[:0], launch="grid.x = 0, block.x = 64", x=empty, y=empty).shape == (0,)


def test_views_params_calls_and_updates():
    text = """
        fuser.program all sizes (n = 2) {
          %z = fuser.input 0 : c64[n] global
          %scale = fuser.input 1 : f32[] param
          %imag = fuser.view %z offset 1 : f32[n] global strides [2] align 4
          fgpu.kernel k launch (block.x = n) {
            %v = fgpu.load %imag[tx*2] : f32
            %s = fgpu.load %scale[0] : f32
            %w = fuser.apply mul(%v, %s) : f32
            fgpu.store %w to %imag[tx*2]
          }
          %sum = fuser.call add(%imag, %scale) options (twice = true) : f32[n] global
          fuser.return (%sum, %z)
        }"""

    def library(name, options, arrays, *_):
        assert (name, options, arrays[1]) == ("add", {"twice": True}, 10.0)
        return [arrays[0] + 2 * arrays[1]]

    z = np.array([1 + 2j, 3 + 4j, 5 + 6j], np.complex64)
    total, same = simulate(program(text), [z, 10.0], {"n": 3}, library)
    assert_array_equal(z, [1 + 20j, 3 + 40j, 5 + 60j])
    assert_array_equal(total, [40, 60, 80])
    assert np.shares_memory(same, z)


def test_a_fault_is_the_users_error():
    body = """
        %v = fgpu.load %x[tx] : f32
        %limit = fuser.constant 60.0 : f32
        %big = fuser.apply gt(%v, %limit) : bool
        fgpu.fault %big "too big" if (tx < {}) loc("model.py":7:1)
        fgpu.store %v to %y[tx]"""
    assert_array_equal(run(body.format(61)), X)
    with pytest.raises(FusionError, match=r"too big \(at model.py:7\)") as caught:
        run(body.format(62))
    assert not isinstance(caught.value, SimulationError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "input 0 is missing"),
        ([X[:8]], r"should be f32\[64\], got float32\[8\]"),
        ([X.astype(np.int32)], "got int32"),
        ([X[::-1]], "needs strides"),
        ([np.broadcast_to(X, 64)], "read-only"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(FusionError, match=message):
        simulate(kernel("%v = fuser.constant 1.0 : f32  fgpu.store %v to %x[tx]"), arguments)


def block_sum(name, term):
    """Leaves `%name` as the sum over the block's 128 threads of `term`, for each lane `k`."""
    butterfly = "".join(
        f"%{name}_o{step} = fgpu.shuffle %{name}_{step * 2} xor {step}\n"
        f"%{name}_{step} = fuser.apply add(%{name}_{step * 2}, %{name}_o{step}) : f32\n"
        for step in (16, 8, 4, 2, 1)
    )
    return f"""
        fgpu.store %zero to %total[0]
        fgpu.for k < 8 unroll {{
          %v = fgpu.load %row[k] : f32
          {term}
          %old = fgpu.load %total[0] : f32
          %new = fuser.apply add(%old, %term) : f32
          fgpu.store %new to %total[0]
        }}
        %{name}_32 = fgpu.load %total[0] : f32
        {butterfly}
        fgpu.barrier block
        fgpu.store %{name}_1 to %warps[tx div 32] if (tx mod 32 == 0)
        fgpu.barrier block
        %{name}_a = fgpu.load %warps[tx mod 4] : f32
        %{name}_b = fgpu.shuffle %{name}_a xor 1
        %{name}_c = fuser.apply add(%{name}_a, %{name}_b) : f32
        %{name}_d = fgpu.shuffle %{name}_c xor 2
        %{name}_e = fuser.apply add(%{name}_c, %{name}_d) : f32
        %{name} = fuser.apply mul(%{name}_e, %share) : f32"""


def test_layer_norm_of_a_million_elements():
    squared = "%c = fuser.apply sub(%v, %mean) : f32  %term = fuser.apply mul(%c, %c) : f32"
    body = f"""
        %row = fgpu.alloc : f32[8] register
        %total = fgpu.alloc : f32[1] register
        %warps = fgpu.alloc at 0 : f32[4] shared
        %zero = fuser.constant 0.0 : f32
        %share = fuser.constant 0.0009765625 : f32
        fgpu.copy %x[bx*1024 + tx*8] to %row[0] width 8
        {block_sum("mean", "%term = fuser.apply add(%v, %zero) : f32")}
        {block_sum("variance", squared)}
        %scale = fuser.apply rsqrt(%variance) : f32
        fgpu.for k < 8 unroll {{
          %v = fgpu.load %row[k] : f32
          %c = fuser.apply sub(%v, %mean) : f32
          %n = fuser.apply mul(%c, %scale) : f32
          fgpu.store %n to %row[k]
        }}
        fgpu.copy %row[0] to %y[bx*1024 + tx*8] width 8"""
    raw = numpy_types.encode(np.random.default_rng(0).normal(3, 2, (1024, 1024)), DType.BF16)
    both = "bf16[1024, 1024] global"
    result = run(body, raw, launch="grid.x = 1024, block.x = 128", x=both, y=both)
    x = numpy_types.decode(raw, DType.BF16).astype(np.float64)
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    assert_allclose(numpy_types.decode(result, DType.BF16), expected, rtol=2**-8, atol=1e-6)


def shift_registers(offset):
    return run(
        f"""%r = fgpu.alloc : f32[8] register
        %s = fgpu.alloc : f32[4] register
        fgpu.copy %x[0] to %r[0] width 4
        fgpu.copy %x[4] to %r[4] width 4
        fgpu.copy %r[{offset}] to %s[0] width 4
        %v = fgpu.load %s[1] : f32
        fgpu.store %v to %y[tx]"""
    )


def test_a_copy_between_registers_may_start_elsewhere_in_each_thread():
    assert shift_registers("tx mod 5").tolist() == [1 + tx % 5 for tx in range(64)]
    with pytest.raises(SimulationError, match="out of bounds: offsets 5 to 8"):
        shift_registers("tx mod 6")
