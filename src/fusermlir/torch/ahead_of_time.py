"""`torch.compile(...).aot_compile`, which compiles for example inputs before the first call.

The file that torch saves it in is torch's own, and a pickle. Our part holds each region's kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config as aot_config

from fusermlir.errors import FusionError
from fusermlir.runtime.cache import versions
from fusermlir.torch import aot_metadata
from fusermlir.torch.cache.entries import Entry, pickled, unpickled
from fusermlir.torch.cache.keys import Uncacheable
from fusermlir.torch.compiled import Cut
from fusermlir.torch.compiler import Tracer, restored
from fusermlir.torch.options import Options
from fusermlir.torch.partition.whole_graphs import why_untraced
from fusermlir.torch.report import record_untraced
from fusermlir.torch.saved.fusions import fusions_of


def is_ahead_of_time() -> bool:
    return bool(getattr(aot_config, "force_autograd_cache", False))  # torch 2.10 lacks it


class AheadOfTime(SerializableCallable):
    """The kind of result that `aot_compile` insists on. `saved` gives our part of its file."""

    def __init__(self, run: Callable[..., Any], saved: Callable[[], bytes]) -> None:
        self._run, self._saved = run, saved

    @staticmethod
    def of(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> AheadOfTime:
        tracer, reason = Tracer(options), why_untraced(module, examples, options.simulate)
        try:
            if reason is None:
                tracer.trace(module, examples, describes=True)
                return AheadOfTime(tracer.start(None), lambda: _saved(tracer.entry(), options))
        except aot_metadata.MistakenViews as mistake:
            reason = str(mistake)
        record_untraced(module, reason, options.report)

        def refuse() -> bytes:
            raise Uncacheable(reason)

        return AheadOfTime(module.forward, refuse)

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: AheadOfTime) -> bytes:
        try:
            return fn._saved()
        except Uncacheable as why:
            raise FusionError(f"this function cannot be saved: {why}") from None

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> AheadOfTime:
        stamp, _, payload = data.partition(b"\n")
        if stamp != versions.source().encode():
            raise FusionError(
                "this function was saved by another version of fusermlir: compile it again, or use"
                " fusermlir.torch.export, whose files later versions open"
            )
        entry, options = unpickled(payload)
        return AheadOfTime(restored(entry, options, "compiled ahead of time"), lambda: data)


def _saved(entry: Entry, options: Options) -> bytes:
    def with_code(cut: Cut) -> Cut:
        fusions = fusions_of(cut.graph, cut.regions, options.settings)
        return replace(cut, code={region: each.code for each in fusions for region in each.regions})

    traced = entry.traced
    if traced.backward and not traced.backward_cuts:
        traced.cut_backward((), options)
    backward_cuts = {zeros: with_code(cut) for zeros, cut in traced.backward_cuts.items()}
    traced = replace(traced, forward=with_code(traced.forward), backward_cuts=backward_cuts)
    return versions.source().encode() + b"\n" + pickled((entry._replace(traced=traced), options))
