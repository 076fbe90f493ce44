import pytest
from support.built import floats, fuse

from fusermlir.fuzz import check


@pytest.mark.parametrize("static", [True, False])
def test_a_thread_scans_several_of_very_many_short_rows(static, device):
    x = floats(2200, 12)
    fd = fuse(lambda ops, x: ops.cumsum(x, 1), [x], static)
    (kernel,) = check(fd, [x], device=device, sms=1).kernels
    assert "turn < 2" in kernel.cuda
