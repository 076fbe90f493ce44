import re
import sys

import pytest
from support.kernels import kernel, program
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

from fusermlir.backend_nvptx import compile_cuda, emit_cuda, emit_cuda_lines, emit_program, nvrtc
from fusermlir.dialects import gpu
from fusermlir.errors import FusionError

MOVE = "%a = fgpu.load %x[tx] : f32\nfgpu.store %a to %y[tx]"


def compiled(parsed, arch=90):
    source = emit_program(parsed)
    return source, compile_cuda(source, arch)


def test_a_plain_kernel_is_plain_cuda():
    body = """
        %a = fgpu.load %x[tx] : f32
        %0 = fuser.constant -0.1 : f32
        %1 = fuser.apply neg(%0) : f32
        %2 = fuser.apply sub(%a, %1) : f32
        %scaled = fuser.apply mul(%2, %a) : f32
        fgpu.store %scaled to %y[tx] if (tx mod 4 ne 0)"""
    assert emit_program(kernel(body)).split("\n")[1:] == [
        'extern "C" __global__ void __launch_bounds__(64) k(',
        "    const float* __restrict__ x,",
        "    float* y) {",
        "  const int tx = threadIdx.x;",
        "  float a = x[tx];",
        "  float scaled = (a - -(-0.1f)) * a;",
        "  if ((tx & 3) != 0) y[tx] = scaled;",
        "}",
        "",
    ]


def test_a_register_is_read_before_it_is_written_again():
    body = """
        %r = fgpu.alloc : f32[1] register
        %one = fuser.constant 1.0 : f32
        %a = fgpu.load %x[tx] : f32
        fgpu.store %a to %r[0]
        %0 = fgpu.load %r[0] : f32
        %1 = fuser.apply neg(%0) : f32
        fgpu.store %one to %r[0]
        fgpu.store %1 to %y[tx]"""
    source = emit_program(kernel(body))
    assert source.index("-r;") < source.index("r = 1.0f")


def test_names_stay_names_and_survive_printing():
    names = ["int", "expf", "NAN", "threadIdx", "a.b", "a_b", "tx", "u32", "get_bf16", "__x", "y_1"]
    body = "%last = fgpu.load %x[tx] : f32\n"
    for previous, name in zip(["last", *names], names, strict=False):
        body += f"%{name} = fuser.apply exp(%{previous}) : f32\n"
    body += "fgpu.let float = tx\nfgpu.store %y_1 to %y[float]"
    parsed = kernel(body, header=r'because "one\0A#error two \\"')
    source, _ = compiled(parsed)
    assert "\n#error" not in source
    assert emit_program(program(str(parsed))) == source


def test_wide_guarded_loads_are_predicated_and_stay_in_registers():
    body = """
        %r = fgpu.alloc : bf16[32] register
        %s = fgpu.alloc : f32[32] register
        fgpu.for k < 4 unroll {
          fgpu.copy %x[k*512 + tx*8] to %r[k*8] width 8 hint stream if (k*64 + tx < 250)
        }
        fgpu.for v < 32 lanes {
          %a = fgpu.load %r[v] : f32
          fgpu.store %a to %s[v]
        }
        fgpu.for k < 4 unroll {
          fgpu.copy %s[k*8] to %y[k*512 + tx*8] width 8 if (k*64 + tx < 250)
        }"""
    _, binary = compiled(kernel(body, x="bf16[2000] global", y="bf16[2000] global"), 80)
    assert binary.ptx.count("@p ld.global.nc.L1::no_allocate.v4") == 4
    assert binary.ptx.count("cvt.rn.bf16x2.f32") == 16
    assert " bra" not in binary.ptx
    assert binary.stack_bytes == binary.spill_bytes == 0 < binary.registers


def test_four_lanes_share_one_philox():
    body = """
        %seed = fgpu.load %x[0] : i64
        fgpu.for v < 4 lanes {
          %counter = fuser.index tx : i64
          %lane = fuser.index v : i64
          %word = fuser.apply philox(%seed, %seed, %counter, %lane) : i64
          fgpu.store %word to %y[tx*4 + v]
        }"""
    _, binary = compiled(kernel(body, x="i64[1] global", y="i64[256] global"))
    assert 10 < binary.ptx.count("mul.hi.u32") <= 20
    assert "mul.lo.s64" not in binary.ptx


def test_only_memory_that_nothing_writes_is_read_without_coherence():
    assert "ld.global.nc" in compiled(kernel(MOVE))[1].ptx
    assert "ld.global.nc" not in compiled(kernel(f"fgpu.await_previous\n{MOVE}"))[1].ptx
    in_place = program(f"""
        fuser.program p {{
          %x = fuser.input 0 : f32[128] global
          %y = fuser.view %x offset 64 : f32[64] global
          fgpu.kernel k launch (block.x = 64) {{ {MOVE} }}
        }}""")
    assert "__restrict__" not in emit_program(in_place)


@pytest.mark.parametrize("bits", [32, 64])
def test_clusters_faults_atomics_and_index_functions(bits):
    parsed = program(f"""
        fuser.program p sizes (n = 5) {{
          %x = fuser.input 0 : i64[n] global
          %gain = fuser.input 1 : bf16[] param
          %y = fuser.alloc : i64[n] global
          fgpu.kernel k launch (grid.x = n, cluster.x = 2, block.x = min(n, 8)*32)
              arguments (n = n, m = magic(n), down = shift(n)) index_bits {bits} {{
            %tile = fgpu.alloc at 16 : f32[2] shared
            fgpu.cluster_arrive
            %label = fgpu.load %x[min(bx, 3) + (tx - 5) div n + umod(tx, n) + xor(tx, 1)] : i64
            fgpu.bind j = %label below n
            %g = fgpu.load %gain[0] : f32
            fgpu.cluster_wait
            fgpu.store %g to %tile[cx] peer 1 - cx if (tx == 0)
            fgpu.barrier cluster
            %bad = fuser.test (j >= n) : bool
            fgpu.fault %bad "first"
            fgpu.fault %bad "second" if (tx < 3)
            fgpu.for s < n serial {{
              fgpu.store %label to %y[mulshift(j, m, down) + pow2(s)] accumulate
            }}
          }}
        }}""")
    source, binary = compiled(parsed)
    assert "__launch_bounds__(256) __cluster_dims__(2, 1, 1)" in source
    assert re.findall(r"\*fault_flag = (\d)", source) == ["1", "2"]
    sizes = re.findall(r"\.param \.[ubs](\d+)", binary.ptx)
    assert sizes == ["64", "16", "64", *[str(bits)] * 3, "64"]
    for instruction in ("%clusterid.x", "mapa", "st.shared::cluster", "arrive.release", ".add.u64"):
        assert instruction in binary.ptx


def test_lines_are_tied_to_the_user_s_source():
    op = next(op for op in kernel(MOVE).block.ops if isinstance(op, gpu.KernelOp))
    op.block.first_op.location = FileLineColLoc(StringAttr('a"\n\\.py'), IntAttr(7), IntAttr(1))
    assert ("  float a = x[tx];", 'a"\n\\.py:7') in emit_cuda_lines(op)
    assert "#line" not in emit_cuda(op)
    source = emit_cuda(op, line_info=True)
    assert '#line 7 "a__/.py"\n  float a' in source
    assert compile_cuda(source, 90, line_info=True).cubin


def test_nvrtc_failures_are_explained(monkeypatch):
    with pytest.raises(FusionError, match="undefined"):
        compile_cuda("__global__ void k() { missing(); }", 90)
    with pytest.raises(FusionError, match="sm_12"):
        compile_cuda("", 12)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(nvrtc, "_load", nvrtc._load.__wrapped__)
    with pytest.raises(FusionError, match="pip install"):
        compile_cuda("", 90)
