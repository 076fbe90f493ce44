"""Launch bounds are settled in the IR by what the assembler took, and every view of them agrees."""

import re

import numpy as np
import pytest
from support.fuser_opt import fuser_opt

from fusermlir import FusionDefinition, pipeline, settings
from fusermlir.backend_nvptx.emitter import emit_cuda
from fusermlir.backend_nvptx.nvrtc import Binary
from fusermlir.backend_nvptx.spills import assemble
from fusermlir.dialects.gpu import KernelOp
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.runtime import Executor, load
from fusermlir.runtime.cache import binaries
from fusermlir.runtime.cache.bounded import BoundedCache


def reversal(rows, threads="256"):
    """Each thread holds a column, and four blocks leave it 64 registers."""
    return f"""fuser.program p sizes (m = 256) assume (m <= 256) {{
        %x = fuser.input 0 : f32[{rows}, m] global
        floop.kernel reverse occupancy 4 {{
          floop.for t < {threads} block.x {{
            %column = floop.alloc : f32[{rows}] register
            floop.for i < {rows} unroll {{
              %v = floop.load %x[i, t] : f32
              floop.store %v to %column[i]
            }}
            floop.for i < {rows} unroll {{
              %v = floop.load %column[{rows - 1} - i] : f32
              floop.store %v to %x[i, t]
            }}
          }}
        }}
        fuser.return ()
    }}"""


SHOWN = {
    "ir": lambda program: re.search(r"occupancy (\d+)", program.ir("gpu")),
    "cuda": lambda program: re.search(r"__launch_bounds__\(\d+, (\d+)\)", program.cuda),
    "kernel": lambda program: re.search(r"bounds__\(\d+, (\d+)\)", program.kernels[0].cuda),
    "ptx": lambda program: re.search(r"\.minnctapersm (\d+)", program.kernels[0].ptx),
}


@pytest.mark.parametrize("threads", ["256", "m"])
@pytest.mark.parametrize("first", SHOWN)
def test_every_view_has_the_binarys_bounds_whichever_is_read_first(first, threads):
    program = load(reversal(64, threads))
    (blocks,) = {int(show(program)[1]) for show in (SHOWN[first], *SHOWN.values())}
    assert blocks < 4 and program.kernels[0].spill_bytes == 0


def test_the_settled_ir_compiles_to_the_same_code(tmp_path):
    program = load(reversal(64))
    for level in ("loop", "gpu"):
        again = load(program.ir(level))
        assert (again.cuda, again.kernels[0].cubin) == (program.cuda, program.kernels[0].cubin)
    (path := tmp_path / "in.mlir").write_text(program.ir("loop"))
    assert fuser_opt(path, "-p", "fuser-pipeline", "--emit=cuda").out == program.cuda


def test_a_kernel_that_does_not_spill_is_assembled_once_and_not_for_the_simulator(nvrtc_runs):
    program, x = load(reversal(4)), np.arange(1024, dtype=np.float32).reshape(4, 256)
    program.execute([y := x.copy()], device="sim")
    assert (y == x[::-1]).all() and not nvrtc_runs
    assert {show(program)[1] for show in SHOWN.values()} == {"4"}
    assert nvrtc_runs == [program.cuda]


class Crowd(ProgramPass):
    name = "crowd"
    level = "gpu"

    def run(self, program):
        for kernel in kernels(program, KernelOp):
            kernel.set(occupancy=2048 // kernel.launch.data[-1][1].offset)


def test_the_disk_cache_keeps_the_settled_code(fake, nvrtc_runs, monkeypatch):
    passes = [*pipeline.default_passes(), Crowd()]
    monkeypatch.setattr(settings, "_default_passes", lambda module: passes)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.softmax(fd.define_tensor([1024, 16384]), 1))
    x, seen = np.empty((1024, 16384), np.float32), []
    for _ in range(2):
        binaries._built = BoundedCache(8)  # as in a new process; the fixture restores it
        executor = Executor(fd.module())
        fake.kernels["fusion_persistent"] = lambda arguments: None
        executor.execute([x])
        program = executor.compile([x])
        assert len({show(program)[1] for show in SHOWN.values()}) == 1
        assert fake.loaded == [program.kernels[0].cubin]
        seen.append(list(nvrtc_runs))
    assert len(seen[0]) > 1 and seen[0] == seen[1]


def assembled_with(blocks, registers, spilled=0, binding="serial"):
    """The occupancy that a kernel ends with, if the assembler were to report these figures."""
    text = f"""fuser.program p {{
        %x = fuser.input 0 : f32[{blocks}, 64, 256] global
        floop.kernel k {{
          floop.for b < {blocks} grid.x {{
            floop.for t < 256 block.x {{
              floop.for i < 64 {binding} {{
                %v = floop.load %x[b, i, t] : f32
                %w = fuser.apply neg(%v) : f32
                floop.store %w to %x[b, i, t]
              }}
            }}
          }}
        }}
        fuser.return ()
    }}"""
    (kernel,) = load(text, target="sm_90")._compilation._kernels

    def build(cuda):
        is_bound = "__launch_bounds__(256, " in cuda
        return Binary(b"", "", registers, spilled * is_bound, "")

    cuda, _ = assemble(kernel, build)
    assert cuda == emit_cuda(kernel)
    return kernel.occupancy and kernel.occupancy.data


@pytest.mark.parametrize(
    ("case", "occupancy"),
    [
        ({"blocks": 1024, "registers": 146}, 2),  # alone on its multiprocessor
        ({"blocks": 768, "registers": 45}, 6),  # 660 fit at once
        ({"blocks": 660, "registers": 45}, None),
        ({"blocks": 4096, "registers": 45}, None),
        ({"blocks": 1024, "registers": 200}, None),
        ({"blocks": 1024, "registers": 146, "spilled": 100}, None),
        ({"blocks": 1024, "registers": 146, "binding": "unroll"}, None),
    ],
    ids=str,
)
def test_one_more_block_is_fitted_where_a_few_registers_cost_a_wave(case, occupancy):
    assert assembled_with(**case) == occupancy
