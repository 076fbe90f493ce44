"""The cost model sees what makes one schedule slower than another."""

from dataclasses import replace

import pytest

from fusermlir.analysis.cost import Work, floor, price
from fusermlir.analysis.iter_domain.work import work_of
from fusermlir.catalog import parse_passes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.target import DEFAULT_TARGET as H100
from fusermlir.dialects.text import parse_module
from fusermlir.passes.base import kernels
from fusermlir.passes.runner import run_passes
from fusermlir.runtime.specialise.layouts import only_program

SIDE = 4096
BYTES = 2 * 4 * SIDE * SIDE
STREAM = Work(blocks=16384, threads=128, registers=32, dram=BYTES, round_trips=1)


def work(scheduler, strides=f"{SIDE}, 1", function="neg"):
    module = parse_module(f"""fuser.program p {{
      %x = ftensor.input 0 strides [{strides}] : f32[{SIDE}, {SIDE}]
      %y = ftensor.map {function}(%x) : f32[{SIDE}, {SIDE}]
      ftensor.output %y order [0, 1]
    }}""")
    run_passes(module, parse_passes(f"segment,lower-to-iter,{scheduler}"))
    (kernel,) = kernels(only_program(module), fiter.KernelOp)
    return work_of(kernel)


def test_a_plain_copy_costs_about_the_floor():
    copy = work("schedule-pointwise")
    assert copy.dram == BYTES
    assert copy.sectors * 32 * copy.blocks * copy.threads / 32 == BYTES
    assert price([copy], H100) == pytest.approx(floor(BYTES, H100), rel=0.1)


def test_a_transpose_is_dear_unless_it_passes_through_tiles():
    scattered, tiled = (work(f"schedule-{s}", f"1, {SIDE}") for s in ("plain", "transpose"))
    assert tiled.shared > 0
    assert price([scattered], H100) > 2 * price([tiled], H100)


def test_arithmetic_is_counted():
    cheap, dear = (work("schedule-pointwise", function=name) for name in ("neg", "erfinv"))
    assert dear.instructions > 5 * cheap.instructions


@pytest.mark.parametrize(
    "worse",
    [{"blocks": 16, "sectors": 65536, "lines": 16384}, {"instructions": 5000}, {"passes": 2000}],
    ids=str,
)
def test_each_limit_can_set_the_time(worse):
    assert price([replace(STREAM, **worse)], H100) > 1.5 * price([STREAM], H100)


def test_registers_are_shared_out_by_quarters_of_a_multiprocessor():
    assert H100.resident_blocks(threads=224, registers=86, shared=0) == 2
    assert H100.resident_blocks(threads=128, registers=32, shared=0) == 16


def test_stores_that_tear_sectors_and_lines_are_dearer():
    whole = work("schedule-pointwise")
    assert whole.torn_sectors == whole.torn_lines == 0
    torn = replace(whole, torn_sectors=whole.sectors, torn_lines=whole.lines)
    assert price([torn], H100) > 1.2 * price([whole], H100)


def test_lines_are_fetched_again_only_where_l1_cannot_hold_them():
    def priced(footprint):
        return price([replace(STREAM, repeated_lines=1000, footprint=footprint)], H100)

    assert priced(1 << 10) == price([STREAM], H100) < priced(1 << 15) / 1.5


def test_a_scattered_load_asks_for_its_lines_again():
    whole = work("schedule-pointwise")
    apart = work("schedule-pointwise{lanes=4 unroll=1}", f"{2 * SIDE}, 2")
    assert whole.repeated_lines == 0 < apart.repeated_lines


@pytest.mark.parametrize(
    ("registers", "in_step"), [(128, {"barriers": 1}), (32, {"cluster": 2})], ids=str
)
def test_arithmetic_hides_less_traffic_in_blocks_that_are_alone_or_in_step(registers, in_step):
    busy = replace(STREAM, blocks=4096, threads=512, registers=registers, instructions=600)
    assert price([replace(busy, **in_step)], H100) > 1.1 * price([busy], H100)


def test_narrow_atomics_of_a_warp_are_neighbours():
    """A vector for each thread would send each sector to L2 once for each of its lanes."""
    module = parse_module("""fuser.program p {
      %x = ftensor.input 0 : f32[256, 512, 65]
      %y = ftensor.input 1 strides [33792, 66, 1] : f32[256, 512, 65]
      %rows = ftensor.input 2 : i64[256, 1, 1]
      %sums = ftensor.input 3 : f32[128, 512, 65]
      %terms = ftensor.map mul(%x, %y) : f32[256, 512, 65]
      %new = ftensor.scatter %terms into %sums axes [-1, 1, 2] indices (%rows) accumulate
        : f32[128, 512, 65]
      ftensor.output %new
    }""")
    run_passes(module, parse_passes("segment,lower-to-iter,schedule-pointwise"))
    *_, scatter = kernels(only_program(module), fiter.KernelOp)
    adding = work_of(scatter)
    assert adding.torn_sectors < adding.sectors / 8
