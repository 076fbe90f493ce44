import pytest
from support.built import arrays, floats, fuse

from fusermlir import DataType
from fusermlir.fuzz import Input, check
from fusermlir.passes.tensor.segment import Segment
from fusermlir.passes.tensor.split_scans import SplitScans
from fusermlir.pipeline import default_passes

PASSES = [step for step in default_passes() if not isinstance(step, SplitScans)]
PASSES.insert(PASSES.index(Segment()), SplitScans(chunk=16))


@pytest.mark.parametrize(
    ("name", "x", "axis", "static", "kernels"),
    [
        ("cumsum", floats(512), 0, True, 3),
        ("cumsum", floats(3, 512), 1, False, 3),
        ("cumsum", Input(DataType.Int, (301,)), 0, False, 3),
        ("cummax", floats(2, 333, 3, nans=True), 1, True, 3),
        ("cummin", Input(DataType.Int32, (2, 256)), 1, True, 3),
        ("cumsum", floats(95), 0, False, 1),
        ("cumsum", floats(70, 256), 1, False, 1),
    ],
)
def test_a_scan_in_chunks(name, x, axis, static, kernels, device):
    fd = fuse(lambda ops, x: getattr(ops, name)(-x, axis) * 2, [x], static)
    assert check(fd, [x], device=device, passes=PASSES).undecided == 0
    assert len(fd.compile(arrays([x]), passes=PASSES).kernels) == kernels
