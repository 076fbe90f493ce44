import torch

from fusermlir import FusionDefinition
from fusermlir.pipeline import default_passes

APART = [step for step in default_passes() if step.name != "schedule-inner-outer"]


def test_a_reused_direction_is_handed_to_the_other(device):
    x, scale = torch.randn(3, 64), torch.randn(3)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x, static_sizes=True)
        centred = given - fd.ops.sum(given, [1], keepdim=True)
        fd.add_output(fd.ops.sum(centred, [0]))
        fd.add_output(fd.ops.sum(given, [1]) * fd.from_pytorch(scale, static_sizes=True))
    columns, rows = fd.compile([x, scale], passes=APART).execute([x, scale], device=device)
    torch.testing.assert_close(columns, (x - x.sum(1, keepdim=True)).sum(0), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(rows, x.sum(1) * scale, rtol=1e-4, atol=1e-4)


def test_a_second_pass_loads_what_the_first_stored():
    inputs = [torch.empty(1 << 20, 64, device="meta") for _ in range(3)]
    with FusionDefinition() as fd:
        a, b, c = (fd.from_pytorch(x, static_sizes=True) for x in inputs)
        total = a + b + c
        fd.add_output(total)
        fd.add_output(total - fd.ops.sum(total, [0], keepdim=True))
    last = fd.compile(inputs, target="sm_90").kernels[-1].cuda
    assert "const float* out0" in last
    assert "in0" not in last
