"""Takes a training step on fake tensors, and keeps the regions in place of compiling them."""

from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from bench.harvest.zoo import Step
from fusermlir.torch import backend, compiled
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run import sequence
from fusermlir.torch.run.fallback import run_by_torch
from fusermlir.torch.run.sequence import Launch


def regions_of(make_step: Callable[[], Step]) -> Iterator[tuple[str, Region]]:
    """Each with the pass that it is in, forward or backward."""
    found: list[Region] = []

    def keep(graph, regions, *_) -> tuple[dict[Region, Launch], int]:
        found.extend(regions)
        return {region: Launch(run_by_torch(region), None) for region in regions}, 0

    torch.compiler.reset()
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(compiled, "compile_regions", keep),
        patch.object(sequence, "chain_of", lambda _: None),  # its shortcut needs real tensors
        patch("torch.nn.init._no_grad_trunc_normal_", lambda x, *_, **__: x),  # it reads values
        patch.object(torch.Tensor, "__deepcopy__", lambda x, _: x),  # of a graph's real constants
    ):
        step = make_step()
        loss = torch.compile(step, backend=backend, dynamic=False, options={"simulate": True})()
        forward = len(found)
        loss.backward()
    for number, region in enumerate(found):
        yield "forward" if number < forward else "backward", region
