"""Two ranks with gloo on the simulator: this file is also each rank's program."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn


def test_ddp_and_fsdp(tmp_path):
    command = [sys.executable, __file__, str(tmp_path / "store")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


class _Layer(nn.Linear):
    """Dynamo compiles no frame of torch's own modules."""

    def forward(self, x):
        return nn.functional.gelu(super().forward(x))


class _Model(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


def _run_rank(store, rank):
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from fusermlir.torch import backend, reports

    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=240), 2, rank)
    torch.manual_seed(0)
    model = _Model(_Layer(8, 8), _Layer(8, 8))
    batches = torch.randn(2, 4, 8)
    replicated, sharded = copy.deepcopy(model), copy.deepcopy(model)
    (model(batches).square().sum() / 2).backward()
    expected = [p.grad for p in model.parameters()]

    # Buckets this small make torch cut the graph between the layers.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 100
    ddp = nn.parallel.DistributedDataParallel(replicated, bucket_cap_mb=1e-4)
    torch.compile(ddp, backend=backend)(batches[rank]).square().sum().backward()
    torch.testing.assert_close([p.grad for p in replicated.parameters()], expected)
    assert sum(g.kind == "backward" and bool(g.regions) for g in reports(clear=True)) >= 2

    mesh = init_device_mesh("cpu", (2,))
    for layer in sharded:
        layer.compile(backend=backend)
        fully_shard(layer, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    sharded(batches[rank]).square().sum().backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in sharded.parameters()], expected)
    assert any(g.kind == "backward" and g.regions for g in reports(clear=True))

    summed = torch.compile(lambda x: all_reduce(x * 2, "sum", mesh) + 1, backend=backend)
    torch.testing.assert_close(summed(batches[rank]), batches.sum(0) * 2 + 1)
    assert {entry.reason for entry in reports()[0].unfused} == {"it is a collective"}
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(sys.argv[1], int(sys.argv[2]))
