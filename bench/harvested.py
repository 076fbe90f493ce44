"""The regions that the backend takes from real models. `python -m bench.harvest` finds them."""

import dataclasses
import inspect
from collections.abc import Sequence
from functools import cache
from random import Random

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.checking import Run, compare_beside_eager
from bench.contest import Row
from bench.harvest import store
from bench.listings import workload_of
from bench.measuring import OURS
from bench.workloads import Workload

_LEAST_BYTES = 8_000_000  # smaller regions are timed only by name: they measure launches
_LEAST_TIME = 20  # µs, for a region to count in the summary
_DROPOUT = torch.ops.aten.native_dropout.default


@cache
def _regions() -> dict[str, store.Harvested]:
    return {region.name: region for region in store.load()}


def source(name: str) -> str | None:
    region = _regions().get(name)
    return region and f"# In {', '.join(region.models)}.\n{region.text}"


def workload_from(region: store.Harvested) -> Workload:
    read = torch.empty(region.read_bytes, dtype=torch.uint8, device="meta")
    workload = workload_of(region.name, region.models[0], region.text)
    return dataclasses.replace(workload, reads=lambda *_: [read])


def named(name: str) -> Workload:
    return workload_from(_regions()[name])


def names(wanted: Sequence[str], count: int | None, seed: int) -> list[str]:
    """Of these regions or models, shuffled, so that a run that is cut short is a fair sample."""
    large = (x for x in _regions().values() if x.read_bytes + x.written_bytes >= _LEAST_BYTES)
    found = [x.name for x in large if not wanted or set(wanted) & set(x.models)]
    Random(seed).shuffle(found)
    return list(dict.fromkeys([*(name for name in wanted if name in _regions()), *found]))[:count]


class _Replay(TorchFunctionMode):
    """Dropouts take the given masks, and with `widen` nothing is rounded to bfloat16."""

    def __init__(self, masks: Sequence[Tensor], widen: bool) -> None:
        super().__init__()
        self._masks, self._widen = iter(masks), widen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is _DROPOUT:
            mask = next(self._masks)
            return args[0] * mask / (1 - args[1]), mask
        kwargs = {key: self._widened(value) for key, value in (kwargs or {}).items()}
        return function(*map(self._widened, args), **kwargs)

    def _widened(self, value: object) -> object:
        return torch.float32 if self._widen and value is torch.bfloat16 else value


def check(workload: Workload, inputs: Sequence[Tensor], run: Run) -> None:
    """A listing's last results are the masks of its dropouts."""
    results = run(inputs)
    dropouts = inspect.getsource(workload.function).count(f"{_DROPOUT}(")
    masks = results[len(results) - dropouts :]
    with _Replay(masks, widen=False):
        eagers = workload.function(*inputs)
    with _Replay(masks, widen=True):
        exact = workload.function(*(x.float() if x.is_floating_point() else x for x in inputs))
    compare_beside_eager(results, eagers, exact)


def summary(rows: dict[str, Row]) -> list[str]:
    long = [row for row in rows.values() if (row[OURS].time or 0) > _LEAST_TIME]
    lines = [f"{len(long)} of {len(rows)} regions take us over {_LEAST_TIME} µs. Of those:"]
    for name in long[0] if long else ():
        timed = [row[name] for row in long if row[name].time]
        if total := sum(found.time for found in timed):
            share = sum(found.share * found.time for found in timed) / total
            behind = sum(row[OURS].time > 1.1 * row[name].time for row in long if row[name].time)
            rivalry = f"; we are 10% behind on {behind}" * (name != OURS)
            lines.append(
                f"  {name}: {share:.1%} of copy, weighted by time"
                f" ({len(timed)} in {total / 1e3:.1f} ms){rivalry}"
            )
    return lines
