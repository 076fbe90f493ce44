"""Loops written by hand compute what they would in order, or are refused."""

from pathlib import Path

import numpy as np
import pytest

from fusermlir import FusionError
from fusermlir.dialects.loop import BarrierOp
from fusermlir.dialects.text import parse_module
from fusermlir.passes.loop.remove_redundant_syncs import RemoveRedundantSyncs
from fusermlir.pipeline import default_passes
from fusermlir.runtime import load
from fusermlir.simulator import SimulationError


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def test_two_stores_to_one_element_are_ordered_in_a_kernel_labelled_by_hand(device):
    ir = """
    fuser.program spread {
      %x = fuser.input 0 : f32[32] global
      %y = fuser.alloc : f32[64] global
      floop.kernel spread by hand {
        floop.for t < 64 block.x {
          %zero = fuser.constant 0.0 : f32
          floop.store %zero to %y[t]
        }
        floop.for t < 32 block.x {
          %v = floop.load %x[t] : f32
          floop.store %v to %y[t*2]
        }
      }
      fuser.return (%y)
    }"""
    np.testing.assert_array_equal(
        load(ir).execute([ramp(32)], device=device)[0], np.kron(ramp(32), [1, 0])
    )


def test_one_store_is_ordered_against_itself_across_a_serial_loop(device):
    ir = """
    fuser.program slide {
      %x = fuser.input 0 : f32[4, 64] global
      %y = fuser.alloc : f32[67] global
      floop.kernel slide {
        floop.for s < 4 serial {
          floop.for t < 64 block.x {
            %v = floop.load %x[s, t] : f32
            floop.store %v to %y[t + s]
          }
        }
      }
      fuser.return (%y)
    }"""
    x = ramp(4, 64)
    np.testing.assert_array_equal(load(ir).execute([x], device=device)[0], [*x[:3, 0], *x[3]])


def test_an_update_outside_the_block_and_thread_loops_runs_once(device):
    ir = """
    fuser.program count {
      %calls = fuser.input 0 : f32[1] global
      %a = fuser.input 1 : f32[4] global
      %wide = fuser.alloc : f32[4, 64] global
      %narrow = fuser.alloc : f32[4, 32] global
      floop.kernel count {
        %one = fuser.constant 1.0 : f32
        %before = floop.load %calls[0] : f32
        %after = fuser.apply add(%before, %one) : f32
        floop.store %after to %calls[0]
        floop.for i < 4 grid.x {
          %old = floop.load %a[i] : f32
          %new = fuser.apply add(%old, %one) : f32
          floop.store %new to %a[i]
          floop.for j < 64 block.x {
            %v = floop.load %a[i] : f32
            floop.store %v to %wide[i, j]
          }
          floop.for j < 32 block.x {
            %v = floop.load %a[i] : f32
            floop.store %v to %narrow[i, j]
          }
        }
      }
      fuser.return (%calls, %a, %wide, %narrow)
    }"""
    calls, a, wide, narrow = load(ir).execute([ramp(1), ramp(4)], device=device)
    assert calls.tolist() == [2] and a.tolist() == [2, 3, 4, 5]
    assert (wide == a[:, None]).all() and (narrow == a[:, None]).all()


WINDOWS = """
fuser.program windows sizes (n = 1) assume (n >= 1, n <= 64) {
  %weights = fuser.input 0 : f32[n] global
  %y = fuser.input 1 : f32[128] global
  floop.kernel windows {
    floop.for s < n OUTER {
      floop.for t < 64 block.x {
        %weight = floop.load %weights[s] : f32
        %old = floop.load %y[t + s] : f32
        %new = fuser.apply add(%old, %weight) : f32
        floop.store %new to %y[t + s]
      }
    }
  }
  fuser.return (%y)
}"""


@pytest.mark.parametrize("n", [1, 3, 64])
def test_barriers_hold_at_every_size_that_the_program_accepts(n, device):
    program = load(WINDOWS.replace("OUTER", "serial"))
    (y,) = program.execute([ramp(n), np.zeros(128, np.float32)], device=device)
    np.testing.assert_array_equal(y[: n + 63], np.convolve(ramp(n), np.ones(64)))


def test_sizes_at_which_blocks_would_race_are_ruled_out():
    program = load(WINDOWS.replace("OUTER", "grid.x"))
    assert program.execute([ramp(1), np.zeros(128, np.float32)], device="sim")[0].sum() == 64
    with pytest.raises(FusionError) as refusal:
        program.execute([ramp(3), np.zeros(128, np.float32)], device="sim")
    assert not isinstance(refusal.value, SimulationError)


def test_two_stores_are_ordered_in_a_schedule_written_by_hand(device):
    ir = """
    fuser.program spread {
      %x = fuser.input 0 : f32[32] global
      %y = fuser.alloc : f32[64] global
      fiter.kernel spread by hand {
        %i = fiter.axis 64
        %j = fiter.axis 32
        %t = fiter.parallelize %i block.x
        %u = fiter.parallelize %j block.x
        %all = fiter.nest (%t)
        %half = fiter.nest (%u)
        %zero = fiter.constant 0.0 : f32
        fiter.store %zero to %y[i] in %all
        %v = fiter.load %x[j] in %half
        fiter.store %v to %y[j*2] in %half
      }
      fuser.return (%y)
    }"""
    (y,) = load(ir).execute([ramp(32)], device=device)
    np.testing.assert_array_equal(y, np.kron(ramp(32), [1, 0]))


TOTAL = """
fuser.program total {
  %x = fuser.input 0 : f32[8] global
  %y = fuser.alloc : f32[1] global
  floop.kernel total {
    %sum = floop.alloc : f32[1] SPACE
    %zero = fuser.constant 0.0 : f32
    floop.store %zero to %sum[0]
    floop.for i < 8 BINDING {
      %old = floop.load %sum[0] : f32
      %v = floop.load %x[i] : f32
      %new = fuser.apply add(%old, %v) : f32
      floop.store %new to %sum[0]
    }
    MERGE
    %total = floop.load %sum[0] : f32
    floop.store %total to %y[0]
  }
  fuser.return (%y)
}"""


def total(space, binding, merge=""):
    return load(TOTAL.replace("SPACE", space).replace("BINDING", binding).replace("MERGE", merge))


@pytest.mark.parametrize(
    ("space", "binding"), [("register", "grid.x"), ("register", "block.y"), ("shared", "grid.x")]
)
def test_a_value_carried_across_a_hardware_loop_is_refused(space, binding):
    with pytest.raises(FusionError, match=f"each index of loop i on {binding} has its own %sum"):
        total(space, binding)


@pytest.mark.parametrize(
    ("binding", "merge"), [("serial", ""), ("block.x", "floop.reduce sum(%sum) over [block.x]")]
)
def test_a_value_that_is_merged_is_not(binding, merge, device):
    assert total("register", binding, merge).execute([ramp(8)], device=device)[0].tolist() == [36]


def test_blocks_that_store_to_one_element_are_refused():
    ir = TOTAL.replace("SPACE", "register").replace("BINDING", "grid.x").replace("MERGE", "")
    with pytest.raises(FusionError, match="one block writes an element of %y that another writes"):
        load(ir.replace("store %new to %sum", "store %new to %y"))


STEPS = """
fuser.program steps sizes (n = 100) assume (n >= 64) {
  %x = fuser.input 0 : f32[n] global
  %y = fuser.alloc : f32[n] global
  floop.kernel steps {
    %ahead = floop.alloc : f32[64] shared
    floop.for t < 16 block.x {
      floop.async_copy %x[t*4] to %ahead[t*4] width 4
    }
    floop.for t < 24 block.x {
      floop.for i < n from t step 24 serial {
        %either = floop.if (i < 64) yields f32 {
          %mirrored = floop.load %ahead[63 - i] : f32
          floop.yield (%mirrored)
        } else {
          %v = floop.load %x[i] : f32
          %negated = fuser.apply neg(%v) : f32
          floop.yield (%negated)
        }
        floop.store %either to %y[i]
      }
    }
  }
  fuser.return (%y)
}"""


@pytest.mark.parametrize("n", [64, 100, 1000])
def test_steps_yields_and_copies_under_way(n, device):
    (y,) = load(STEPS).execute([x := ramp(n)], device=device)
    np.testing.assert_array_equal(y, [*x[63::-1], *-x[64:]])


def test_the_simulator_finds_a_missing_wait():
    lowered = load(STEPS).ir("gpu")
    assert lowered.count("fgpu.async_wait") == 1
    with pytest.raises(SimulationError, match="reads unwritten memory"):
        load(lowered.replace("fgpu.async_wait", "")).execute([ramp(100)], device="sim")


def test_a_branch_that_yields_gives_way_to_a_barrier(device):
    ir = """
    fuser.program swap {
      %x = fuser.input 0 : bf16[64] global
      %y = fuser.alloc : f32[64] global
      floop.kernel swap launch (block.x = 64) {
        %s = floop.alloc : bf16[32] shared
        %own = floop.load %x[tx] : bf16
        %either = floop.if (tx < 32) yields bf16 {
          floop.store %own to %s[tx]
          %other = floop.load %s[31 - tx] : bf16
          floop.yield (%other)
        } else {
          floop.yield (%own)
        }
        %wide = fuser.apply cast(%either) : f32
        floop.store %wide to %y[tx]
      }
      fuser.return (%y)
    }"""
    bits = (ramp(64).view(np.uint32) >> 16).astype(np.uint16)
    (y,) = load(ir).execute_stored([bits], device=device)
    np.testing.assert_array_equal(y, [*ramp(32)[::-1], *ramp(64)[32:]])


def test_cautious_barriers_go_and_generated_kernels_have_none_to_examine():
    text = (Path(__file__).parents[4] / "examples/ir/cautious_barriers.mlir").read_text("utf-8")
    module = parse_module(text)
    RemoveRedundantSyncs().apply(None, module)
    assert sum(isinstance(op, BarrierOp) for op in module.walk()) == 1
    np.testing.assert_array_equal(
        load(text).execute([x := ramp(5, 128)], device="sim")[0], x[:, ::-1]
    )
    names = [step.name for step in default_passes()]
    assert names.index("remove-redundant-syncs") < names.index("reuse-buffers")


@pytest.mark.parametrize("dialect", ["floop", "fgpu"])
@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [("%x[15]", "%x[16]", "out of bounds"), ("%x[4]", "%x[5]", "misaligned")],
)
def test_an_access_that_is_provably_wrong_is_refused(dialect, good, bad, complaint):
    ir = """
    fuser.program access {
      %x = fuser.input 0 : f32[16] global
      %y = fuser.alloc : f32[4] global
      floop.kernel access launch (block.x = 1) {
        %lanes = floop.alloc : f32[4] register
        floop.copy %x[4] to %lanes[0] width 4
        floop.copy %lanes[0] to %y[0] width 4
        %v = floop.load %x[15] : f32
        floop.store %v to %y[3]
      }
      fuser.return (%y)
    }""".replace("floop", dialect)
    assert load(ir).execute([ramp(16)], device="sim")[0].tolist() == [5, 6, 7, 16]
    with pytest.raises(FusionError, match=complaint):
        load(ir.replace(good, bad))


@pytest.mark.parametrize("name", ["max", "expf", "y0", "main", "float4", "threadIdx", "NAN", "u32"])
def test_a_kernel_may_have_the_name_of_a_cuda_function(name, device):
    ir = """
    fuser.program exponential {
      %x = fuser.input 0 : f32[32] global
      floop.kernel NAME {
        floop.for t < 32 block.x {
          %v = floop.load %x[t] : f32
          %e = fuser.apply exp(%v) : f32
          floop.store %e to %x[t]
        }
      }
      fuser.return (%x)
    }"""
    program = load(ir.replace("NAME", name))
    assert program.kernels[0].name.encode() in program.kernels[0].cubin
    assert program.execute([np.zeros(32, np.float32)], device=device)[0].tolist() == [1] * 32
