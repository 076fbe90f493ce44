"""Tensors of well under 2^31 elements are indexed in 32 bits, however their axes are ordered."""

import pytest

from fusermlir.runtime import load

PROGRAMS = {
    "heads_merged": """
        %x = ftensor.input 0 : bf16[4, 32, 1024, 96]
        %y = ftensor.permute %x axes [0, 2, 1, 3] : bf16[4, 1024, 32, 96]
    """,
    "read_again_backwards": """
        %x = ftensor.input 0 : bf16[128, 3136, 384]
        %wide = ftensor.map cast(%x) : f32[128, 3136, 384]
        %sums = ftensor.reduce sum(%wide) axes [1] : f32[128, 384]
        %total = ftensor.reduce sum(%sums) axes [1] : f32[128]
        %rows = ftensor.broadcast %sums axes [0, 2] : f32[128, 1, 384]
        %whole = ftensor.broadcast %total axes [0] : f32[128, 1, 1]
        %scale = ftensor.map div(%rows, %whole) : f32[128, 1, 384]
        %y = ftensor.map mul(%wide, %scale) : f32[128, 3136, 384]
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_terms_that_only_cancel_do_not_widen_the_indices(name):
    order = [0, 1, 2, 3] if name == "heads_merged" else [0, 1, 2]
    text = f"fuser.program p {{ {PROGRAMS[name]} ftensor.output %y order {order} }}"
    lowered = load(text, target="sm_90").ir("gpu")
    assert "fgpu.kernel" in lowered and "index_bits 64" not in lowered
