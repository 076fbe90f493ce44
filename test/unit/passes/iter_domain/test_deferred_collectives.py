"""Collectives wait to share a barrier, but none may run before its own terms are in."""

import pytest
import torch

from fusermlir import DataType, FusionDefinition


@pytest.mark.parametrize(("shape", "axis"), [((12, 4), 0), ((30, 8), 0), ((64, 256), 1)])
@pytest.mark.parametrize(("second", "eager"), [("sum", torch.sum), ("max", torch.amax)])
def test_a_reduction_shares_its_loop_with_a_reader_of_another(device, shape, axis, second, eager):
    torch.manual_seed(0)
    inputs = list(torch.randn(4, *shape).half())
    with FusionDefinition() as fd:
        given = (fd.from_pytorch(x, static_sizes=True) for x in inputs)
        a, b, c, d = (fd.ops.cast(x, DataType.Float) for x in given)
        first = fd.ops.sum(a * b, [axis], keepdim=True)
        fd.add_output(getattr(fd.ops, second)(c * d, [axis], keepdim=True))
        fd.add_output(b * first + c)
    a, b, c, d = (x.float() for x in inputs)
    expected = [eager(c * d, axis, keepdim=True), b * (a * b).sum(axis, keepdim=True) + c]
    torch.testing.assert_close(fd.execute(inputs, device=device), expected, rtol=1e-4, atol=1e-4)
