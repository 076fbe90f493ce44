import pytest

from fusermlir.dialects.host import programs
from fusermlir.dialects.loop import BarrierOp
from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.passes.loop.insert_syncs import InsertSyncs
from fusermlir.passes.loop.mask_thread_extents import MaskThreadExtents


def program_with(body, launch="launch (grid.x = 4, block.x = 32)", sizes=""):
    text = f"""
    fuser.program p {sizes} {{
      %y = fuser.input 0 : f32[256] global
      %lengths = fuser.input 1 : i32[32] global
      floop.kernel k {launch} {{
        %s = floop.alloc : f32[32] shared
        %r = floop.alloc : f32[1] register
        %one = fuser.constant 1.0 : f32
        {body}
      }}
    }}"""
    return next(programs(parse_module(text)))


EXCHANGE = "floop.store %one to %s[tx]  %v = floop.load %s[0] : f32"


def loop_of_length(index):
    return f"""
    %length = floop.load %lengths[{index}] : i32
    floop.bind count = %length below 9
    floop.for i < count serial {{ {EXCHANGE} }}"""


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (
            "floop.store %one to %y[bx*32 + tx]  %v = floop.load %y[bx*32 + tx + 1] : f32",
            "one block writes an element of %y that another reads",
        ),
        (
            "%v = floop.load %y[0] : f32  floop.store %v to %y[0] if (bx == 0, tx == 0)",
            "one block writes an element of %y that another reads",
        ),
        (
            "floop.store %one to %y[0] if (bx == 0, tx == 0)  floop.store %one to %y[0] accumulate",
            "one block writes an element of %y that another accumulates into",
        ),
        (f"floop.for i < tx serial {{ {EXCHANGE} }}", "its extent tx differs between threads"),
        (loop_of_length("tx"), "its extent count differs between threads"),
        (
            f"floop.if (tx < 8) {{ {EXCHANGE} floop.reduce sum(%r) over [block.x] }}",
            "only some threads take it and it holds a collective",
        ),
    ],
)
def test_insert_syncs_refuses_what_no_barrier_can_order(body, complaint):
    with pytest.raises(FusionError, match=complaint):
        InsertSyncs().run(program_with(body))


@pytest.mark.parametrize(
    ("body", "barriers"),
    [
        (loop_of_length("bx"), 2),
        ("floop.store %one to %y[bx*64 + tx]  %v = floop.load %y[bx*64 + tx + 1] : f32", 1),
        ("floop.store %one to %y[bx*32 + tx]  %v = floop.load %y[bx*32 + tx + 128] : f32", 0),
        # The offsets look alike, but a thread's element is its neighbour's in the next iteration.
        (
            """floop.for i < 2 serial {
              %v = floop.load %y[bx*64 + tx + i] : f32
              floop.store %v to %y[bx*64 + tx + i]
            }""",
            1,
        ),
    ],
)
def test_insert_syncs_accepts_their_near_neighbours(body, barriers):
    program = program_with(body)
    InsertSyncs().run(program)
    assert sum(isinstance(op, BarrierOp) for op in program.walk()) == barriers


def test_masking_refuses_a_size_named_like_an_id():
    program = program_with("floop.for i < tx block.x { }", launch="", sizes="sizes (tx = 4)")
    with pytest.raises(FusionError, match="the size tx has the name of a hardware id"):
        MaskThreadExtents().run(program)


def test_masking_refuses_an_extent_without_a_bound():
    body = "floop.for b < n grid.x { floop.for i < pow2(b) block.x { } }"
    with pytest.raises(FusionError, match="has no bound that the host can compute"):
        MaskThreadExtents().run(program_with(body, launch="", sizes="sizes (n = 4)"))
