import re

import pytest
from support.tensor_programs import accepts, program_from, transformed

from fusermlir.dialects.text import print_module
from fusermlir.errors import FusionError
from fusermlir.passes.tensor.concretize_broadcasts import ConcretizeBroadcasts
from fusermlir.passes.tensor.remove_empty import RemoveEmpty

INPUTS = "%x = ftensor.input 0 : f32[m, n] %y = ftensor.input 1 : f32[k, n]\n"
SUM = INPUTS + "%z = ftensor.map add(%x, %y) : f32[broadcast(m, k), n] ftensor.output %z"


@pytest.mark.parametrize(
    ("op", "complaint"),
    [
        (
            "%z = ftensor.map add(%x, %y) : f32[broadcast(m, k), n]",
            "add: cannot broadcast extent 3 to 5; the operands have shapes [3, 4], [5, 4]",
        ),
        (
            "%z = ftensor.reshape %x : f32[k, 2]",
            "reshape: cannot reshape [3, 4] (12 elements) to [5, 2] (10 elements)",
        ),
        (
            "%z = ftensor.cat (%x, %y) axis 1 : f32[m, n*2]",
            "cat: piece 1 has extent 5 on axis 0, expected 3",
        ),
        (
            "%f = ftensor.constant 0 : f32[] %z = ftensor.pad %x before [0, 0] fill %f"
            " : f32[m - k, n]",
            "pad: padding axis 0 of extent 3 leaves the negative extent -2",
        ),
        ("%z = ftensor.squeeze %x axes [0] : f32[n]", "squeeze: axis 0 has extent 3, not 1"),
        ("%z = ftensor.constant 0 : f32[m - k]", "full: an extent would be -2"),
        ('ftensor.require (m == k) "{} is not {}" figures [m, k]', "3 is not 5"),
    ],
)
def test_wrong_sizes_are_refused_with_the_line(op, complaint):
    program = program_from(INPUTS + op, "m = 3, n = 4, k = 5")
    with pytest.raises(FusionError, match=re.escape(f"{complaint} (at <text>:3)")):
        transformed(program, ConcretizeBroadcasts())


def test_one_program_serves_every_row_count():
    generic = program_from(SUM, "m = 64, n = 768, k = 64")
    concrete = transformed(generic, ConcretizeBroadcasts())
    assert all(accepts(concrete, generic, {"m": m, "n": 16, "k": m}) for m in range(2, 200))
    for m, n, k in [(1, 768, 1), (64, 768, 1), (64, 768, 63), (64, 772, 64), (64, 0, 64)]:
        assert not accepts(concrete, generic, {"m": m, "n": n, "k": k})


def test_a_better_aligned_call_gets_its_own_program():
    generic = program_from(SUM, "m = 2, n = 6, k = 2")
    concrete = transformed(generic, ConcretizeBroadcasts())
    served = [n for n in range(17) if accepts(concrete, generic, {"m": 2, "n": n, "k": 2})]
    assert served == [2, 6, 10, 14]


def test_running_again_changes_nothing():
    body = SUM.replace("input 1", "input 1 strides [0, 1]")
    once = transformed(program_from(body, "m = 3, n = 8, k = 3"), ConcretizeBroadcasts())
    assert print_module(transformed(once, ConcretizeBroadcasts())) == print_module(once)


def test_a_symbol_equal_to_a_number_by_way_of_a_quotient_is_gone():
    body = """
        %x = ftensor.input 0 : f32[n]
        %y = ftensor.input 1 : f32[k]
        %z = ftensor.input 2 : f32[3]
        %even = ftensor.slice %x start [0] step [2] : f32[(n + 1) div 2]
        %a = ftensor.map add(%even, %y) : f32[(n + 1) div 2]
        %b = ftensor.map add(%even, %z) : f32[3]"""
    concrete = transformed(program_from(body, "n = 6, k = 3"), ConcretizeBroadcasts())
    assert concrete.example() == {"n": 6}


def test_indexing_an_empty_axis_is_refused():
    body = """
        %x = ftensor.input 0 : f32[n]
        %i = ftensor.input 1 : i64[2]
        %y = ftensor.gather %x axes [-1] indices (%i) : f32[2]
        ftensor.output %y"""
    with pytest.raises(FusionError, match="gather: every index is out of range"):
        transformed(program_from(body, "n = 0"), ConcretizeBroadcasts(), RemoveEmpty())
