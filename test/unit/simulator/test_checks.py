"""Each check fires on a faulty kernel, and lets the nearest correct one through."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.kernels import program, run

from fusermlir.simulator import SimulationError, simulate
from fusermlir.simulator.launch import BATCH_THREADS

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(64, dtype=np.float32)
START = """
    %r = fgpu.alloc : f32[8] register
    %s = fgpu.alloc at 0 : f32[64] shared
    %v = fgpu.load %x[tx] : f32
    fgpu.store %v to %y[tx]
"""
FILL = "fgpu.store %v to %s[tx]"
BARRIER = "fgpu.barrier block"
MIRROR = "%w = fgpu.load %s[63 - tx] : f32"
LOAD = "%w = fgpu.load %x[{}] : f32"

# (the statements, a value of their blank that is right, one that is wrong, the complaint)
CASES = {
    "global past the end": (LOAD, "tx", "tx + 1", "out of bounds: offset 64 of global %x"),
    "global before the start": (LOAD, "tx", "tx - 1", "out of bounds: offset -1"),
    "wide past the end": (
        "fgpu.copy %x[tx*4] to %r[0] width 4 if (tx < {})", 16, 17, "offsets 64 to 67",
    ),
    "shared bounds": ("fgpu.store %v to %s[tx + {}]", 0, 1, "out of bounds: offset 64 of shared"),
    "register bounds": ("fgpu.store %v to %r[{}]", 7, 8, "out of bounds: offset 8 of register"),
    "global alignment": ("fgpu.copy %x[{}] to %r[0] width 4", 4, 2, "misaligned: 16 bytes"),
    "register alignment": ("fgpu.copy %x[0] to %r[{}] width 4", 4, 2, "misaligned: 4 elements"),
    "shared alignment": (
        f"{FILL} {BARRIER} fgpu.copy %s[{{}}] to %r[0] width 2", 2, 1, "misaligned: 8 bytes",
    ),
    "unwritten register": (
        "fgpu.store %v to %r[0] if (tx < 9)  %w = fgpu.load %r[0] if (tx < {}) : f32",
        9, 10, r"unwritten memory: offset 0 of register %r\n.*tx = 9",
    ),
    "register of an earlier trip": (
        """fgpu.for i < 2 serial {{
             %q = fgpu.alloc : f32[1] register
             fgpu.store %v to %q[0] if (i < {})
             %w = fgpu.load %q[0] : f32
           }}""",
        2, 1, "unwritten",
    ),
    "unwritten shared": (f"{FILL} if (tx < {{}}) {BARRIER} {MIRROR}", 64, 63, "unwritten"),
    "shared clobbered by an alias": (
        f"""%t = fgpu.alloc at {{}} : i8[4] shared
            %byte = fuser.constant 1 : i8
            {FILL} {BARRIER} fgpu.store %byte to %t[3] if (tx == 0) {BARRIER} {MIRROR}""",
        256, 240, "unwritten memory: offset 60",
    ),
    "read after write": (f"{FILL} {{}} {MIRROR}", BARRIER, "", "race in shared %s.* written by"),
    "write after read": (f"{FILL} {BARRIER} {MIRROR} {{}} {FILL}", BARRIER, "", "race.* read by"),
    "write after write": (f"{FILL} {{}} fgpu.store %v to %s[63 - tx]", BARRIER, "", "race"),
    "an earlier reader is remembered": (
        f"{FILL} {BARRIER} {MIRROR} %u = fgpu.load %s[tx] : f32 {{}} {FILL}", BARRIER, "", "race",
    ),
    "one of many readers writes": (
        f"{FILL} {BARRIER} %u = fgpu.load %s[63] : f32 {{}} {FILL} if (tx == 63)",
        BARRIER, "", "race",
    ),
    "a race between trips": (
        f"fgpu.for i < {{}} serial {{{{ {FILL} {BARRIER} {MIRROR} }}}}", 1, 2, "race",
    ),
    "a race between aliases": (
        f"""{FILL} {BARRIER} {MIRROR} {{}}
            %t = fgpu.alloc at 0 : bf16[64] shared
            fgpu.store %v to %t[tx]""",
        BARRIER, "", "race in shared %t",
    ),
    "two threads in one store": ("fgpu.store %v to %s[tx div 2] {}", "overlapping", "", "same op"),
    "global within a block": ("{} %w = fgpu.load %y[63 - tx] : f32", BARRIER, "", "race in global"),
    "an atomic after a store": (
        "{} fgpu.store %v to %y[0] accumulate", BARRIER, "", "race in global",
    ),
    "a load after atomics": (
        f"{BARRIER} fgpu.store %v to %y[0] accumulate {{}} %w = fgpu.load %y[tx] : f32",
        BARRIER, "", "atomically",
    ),
    "divergent barrier": (f"fgpu.if (tx < {{}}) {{{{ {BARRIER} }}}}", 64, 32, "divergent barrier"),
    "barrier in a ragged loop": (
        f"fgpu.for i < tx div {{}} + 1 serial {{{{ {BARRIER} }}}}", 64, 32, "divergent barrier",
    ),
    "divergent shuffle": (
        "fgpu.if (tx < {}) {{ %w = fgpu.shuffle %v xor 1 }}", 32, 48, "divergent shuffle",
    ),
    "register index": ("fgpu.store %v to %r[tx div 32] if (tx < {})", 32, 33, "differs between"),
    "udiv": ("%w = fgpu.load %x[udiv(tx - 2, 4) + 1] if (tx >= {}) : f32", 2, 1, "negative"),
    "umod through a let": (
        "fgpu.let j = umod(tx - 2, 4)  %w = fgpu.load %x[j] if (tx >= {}) : f32", 2, 1, "negative",
    ),
    "mulshift": (LOAD.format("mulshift(tx - {}, 2147483648, 32) + 1"), 0, 1, "negative"),
    "a flawed guard": (
        "fgpu.if (udiv(tx - 2, 4) >= 3, tx >= {}) {{ }}", 2, 1, "tx - 2 is negative",
    ),
    "overflow in a guard": ("fgpu.if (tx*{} + tx div 2 < 7) {{ }}", 2**25, 2**26, "overflows 32"),
    "overflow in a division": (LOAD.format("(tx*{} + 1) mod 64"), 2**25, 2**26, "overflows 32"),
    "bind": (
        "%i = fuser.index tx : i64  fgpu.bind j = %i below {}  " + LOAD.format("j"),
        64, 63, "j is not from 0 up to 63",
    ),
    "shared size": ("%t = fgpu.alloc at 0 : u8[{}] shared", 232448, 232449, "bytes of shared"),
}  # fmt: skip


@pytest.mark.parametrize(("body", "right", "wrong", "complaint"), CASES.values(), ids=CASES)
def test_within_a_block(body, right, wrong, complaint):
    assert_array_equal(run(START + body.format(right))[1:], X[1:])
    with pytest.raises(SimulationError, match=complaint):
        run(START + body.format(wrong))


def test_a_report_has_both_ops_both_threads_and_the_users_lines():
    with pytest.raises(SimulationError) as caught:
        run(f'{START} {FILL} loc("model.py":3:1) {MIRROR} loc("model.py":4:1)')
    assert str(caught.value).splitlines() == [
        "race in shared %s: the element is written by thread (tx = 63) in "
        "`fgpu.store %v to %s[tx]` (at model.py:3), with no barrier since",
        "  in kernel k, thread (tx = 0)",
        "  in `%w = fgpu.load %s[-tx + 63] : f32` (at model.py:4)",
    ]


def test_a_shared_offset_that_is_misaligned_only_at_run_time():
    body = START + "%t = fgpu.alloc at n : f32[4] shared"
    assert_array_equal(run(body, header="arguments (n = 256)"), X)
    with pytest.raises(SimulationError, match="misaligned: shared %t starts at byte 260"):
        run(body, header="arguments (n = 260)")


def test_wide_indices_do_not_overflow():
    body = f"{START} {LOAD.format(f'(tx*{2**40} + 1) mod 64')}"
    assert_array_equal(run(body, header="index_bits 64"), X)


def test_an_address_is_as_badly_aligned_as_its_type_allows():
    body = START + "fgpu.copy %x[4] to %r[0] width {}"
    assert_array_equal(run(body.format(2), x="f32[64] global align 8"), X)
    with pytest.raises(SimulationError, match="aligned to 8"):
        run(body.format(4), x="f32[64] global align 8")


@pytest.mark.parametrize(("offset", "complaint"), [(2, "aligned to 8"), (61, "leaves its storage")])
def test_a_view_cannot_claim_more_than_its_storage_has(offset, complaint):
    text = f"""
        fuser.program p {{
          %x = fuser.input 0 : f32[64] global
          %part = fuser.view %x offset {offset} : f32[4] global
          fgpu.kernel k {{
            %r = fgpu.alloc : f32[4] register
            fgpu.copy %part[0] to %r[0] width 4
          }}
        }}"""
    with pytest.raises(SimulationError, match=complaint):
        simulate(program(text), [X])


def test_the_gaps_of_an_input_are_out_of_bounds():
    every_other = np.arange(128, dtype=np.float32)[::2]
    with pytest.raises(SimulationError, match="offset 1 is in a gap"):
        run(START, every_other, x="f32[64] global strides [2]")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("fgpu.store %v to %y[tx] if (tx ne 9)", r"element \[9\] of global %y was never written"),
        ("%w = fgpu.load %y[tx] : f32", "unwritten memory: offset 0 of global %y"),
        ("fgpu.store %v to %y[tx] accumulate", "unwritten memory"),
    ],
)
def test_unwritten_global_memory(body, complaint):
    with pytest.raises(SimulationError, match=complaint):
        run(f"%v = fgpu.load %x[tx] : f32 {body}")


@pytest.mark.parametrize("other", [1, BATCH_THREADS // 64], ids=["one batch", "two batches"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fgpu.store %v to %x[tx] if (bx == 0)", "%w = fgpu.load %x[tx] if (bx == {}) : f32"),
        ("%w = fgpu.load %x[tx] if (bx == 0) : f32", "fgpu.store %v to %x[tx] if (bx == {})"),
        ("fgpu.store %v to %x[tx] if (bx == 0)", "fgpu.store %v to %x[tx] if (bx == {})"),
    ],
)
def test_a_barrier_does_not_order_blocks(first, second, other):
    body = f"%v = fuser.constant 1.0 : f32 {first} {BARRIER} {second}"
    types = {"launch": f"grid.x = {other + 1}, block.x = 64", "y": "f32[0] global"}
    x = X.copy()
    run(body.format(0), x, **types)
    assert_array_equal(x, 1)
    with pytest.raises(SimulationError, match=r"race in global %x.*bx = 0"):
        run(body.format(other), x, **types)


def test_atomics_of_all_blocks_add_up():
    x = np.zeros(64, np.float32)
    body = "%v = fuser.constant 1.0 : f32  fgpu.store %v to %x[tx mod 2] accumulate"
    run(body, x, launch="grid.x = 600, block.x = 64", y="f32[0] global")
    assert_array_equal(x[:3], [600 * 32, 600 * 32, 0])


def test_a_barrier_counts_only_for_the_blocks_that_reach_it():
    body = f"""
        %s = fgpu.alloc at 0 : f32[64] shared
        %v = fgpu.load %x[tx] : f32
        {FILL} fgpu.if (bx < {{}}) {{{{ {BARRIER} }}}} {MIRROR}
        fgpu.store %w to %y[tx] if (bx == 1)"""
    assert_array_equal(run(body.format(2), launch="grid.x = 2, block.x = 64"), X[::-1])
    with pytest.raises(SimulationError, match=r"race.*bx = 1"):
        run(body.format(1), launch="grid.x = 2, block.x = 64")


def test_a_shuffle_from_a_lane_that_the_block_lacks():
    body = "%v = fgpu.load %x[tx] : f32  %w = fgpu.shuffle %v xor {}  fgpu.store %w to %y[tx]"
    types = {"launch": "block.x = 48", "y": "f32[48] global"}
    assert_array_equal(run(body.format(8), **types), np.arange(48) ^ 8)
    with pytest.raises(SimulationError, match="a block of 48 threads lacks"):
        run(body.format(16), **types)


def exchange(
    meet="fgpu.cluster_arrive fgpu.cluster_wait",
    peer="1 - cx",
    sync="fgpu.barrier cluster",
    read="%w = fgpu.load %s[tx] : f32",
):
    body = f"""
        %s = fgpu.alloc at 0 : f32[16] shared
        %v = fgpu.load %x[bx*32 + cx*16 + tx] : f32
        {meet} fgpu.store %v to %s[tx] peer {peer} {sync} {read}
        fgpu.store %w to %y[bx*32 + cx*16 + tx]"""
    return run(body, launch="grid.x = 2, cluster.x = 2, block.x = 16")


@pytest.mark.parametrize("change", [{}, {"meet": "fgpu.barrier cluster"}])
def test_blocks_of_a_cluster_exchange(change):
    assert_array_equal(exchange(**change), np.arange(64) ^ 16)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"meet": ""}, "may not have started"),
        ({"meet": "fgpu.cluster_arrive"}, "may not have started"),
        ({"meet": "fgpu.cluster_wait"}, "waits for ever"),
        ({"meet": "fgpu.cluster_arrive fgpu.cluster_arrive"}, "arrives twice"),
        ({"meet": "fgpu.cluster_arrive fgpu.barrier cluster"}, "between arriving and waiting"),
        ({"peer": "cx + 1"}, "peer 2 of a cluster of 2"),
        ({"peer": "0"}, "race"),
        ({"sync": BARRIER}, "race"),
        ({"sync": "fgpu.if (cx == 0) { fgpu.barrier cluster }"}, "divergent barrier"),
        ({"sync": "", "read": "%w = fuser.constant 0.0 : f32"}, "may exit"),
    ],
)
def test_faults_in_a_cluster(change, complaint):
    with pytest.raises(SimulationError, match=complaint):
        exchange(**change)


@pytest.mark.parametrize(
    ("launch", "complaint"),
    [
        ("block.x = 64, block.y = 17", "1088 threads in a block, and sm_90 allows 1024"),
        ("block.z = 65", "along block.z"),
        ("grid.y = 65536", "along grid.y"),
        ("grid.z = 65536", "along grid.z"),
        (f"grid.x = {2**30}, cluster.x = 2", "along grid.x"),
        ("cluster.x = 16", "in a cluster"),
        ("grid.x = -1", "negative"),
    ],
)
def test_launch_limits(launch, complaint):
    with pytest.raises(SimulationError, match=complaint):
        run("", launch=launch)
