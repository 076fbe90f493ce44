"""Which passes run: those given, with `fuser-pipeline` spelled out, as far as `--stop-at`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.catalog import PIPELINE, spelled_out, whole_pipeline
from fusermlir.dialects.host import programs
from fusermlir.errors import FusionError
from fusermlir.passes.base import LEVELS, level_of
from fusermlir.settings import Settings


def itinerary(
    given: Sequence[ModulePass], stop_at: str | None, module: ModuleOp, settings: Settings
) -> Iterator[ModulePass]:
    """Lazily, since what remains of the pipeline depends on what the passes before it leave."""
    return (settings.told([step])[0] for step in _steps(given, stop_at, module))


def _steps(
    given: Sequence[ModulePass], stop_at: str | None, module: ModuleOp
) -> Iterator[ModulePass]:
    if stop_at is None:
        yield from spelled_out(given, module)
        return
    from fusermlir.pipeline import passes_until

    order = list(LEVELS)
    for program in programs(module):
        if (level := level_of(program)) and order.index(level) > order.index(stop_at):
            title = program.title.data
            raise FusionError(f"--stop-at={stop_at}: {title} is already at the {level} level")
    for step in spelled_out([*given, whole_pipeline()()], module):
        if not passes_until(stop_at, [step]):
            return
        yield step


def tuned(
    steps: Iterator[ModulePass], given: Sequence[ModulePass], module: ModuleOp, settings: Settings
) -> Iterator[ModulePass]:
    """`steps`, with each scheduler set to the candidate that ran fastest."""
    from fusermlir.runtime import load
    from fusermlir.runtime.specialise.tuning import ranked

    whole = given if given and given[-1].name == PIPELINE else [*given, whole_pipeline()()]
    timed = settings.updated({"passes": whole, "tune": True})
    ranks = load(module, **vars(timed))._compilation.ranks
    return (ranked(step, ranks) for step in steps)


def described(
    given: Sequence[ModulePass], stop_at: str | None, module: ModuleOp, settings: Settings
) -> str:
    """For `--dump-pass-pipeline`. After other passes, the rest is known only by its name."""
    first = [step for step in given[:1] if step.name == PIPELINE]
    if len(first) == len(given):
        steps = list(itinerary(given, stop_at, module, settings))
    else:
        steps = settings.told([*spelled_out(first, module), *given[len(first) :]])
    listed = ",\n".join(f"  {step}" for step in steps)
    return f"Pass Manager with {len(steps)} passes:\nbuiltin.module(\n{listed}\n)\n"
