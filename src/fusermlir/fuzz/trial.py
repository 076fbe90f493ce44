"""What happens to one seed: generate, run, and on a failure shrink."""

import re
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from xdsl.passes import ModulePass

from fusermlir.errors import ScheduleRefused
from fusermlir.frontend.data_types import DataType
from fusermlir.fuzz.candidates import CHOICES, with_candidate
from fusermlir.fuzz.case import Case, Value
from fusermlir.fuzz.comparison import check
from fusermlir.fuzz.generator import DEFAULT_BUDGET, generate
from fusermlir.fuzz.inputs import Input
from fusermlir.fuzz.shrinker import shrink
from fusermlir.runtime.program import Kernel
from fusermlir.scalars.dtypes import DType


@dataclass(frozen=True)
class Settings:
    device: str = "sim"
    budget: int = DEFAULT_BUDGET
    shrink_seconds: float = 20
    patience: float = 30  # seconds for one fusion
    assemble: bool = False  # also put each kernel through NVRTC
    hand: bool = False  # draw a hand schedule for each fusion
    passes: Sequence[ModulePass] | None = None
    products: bool = False  # begin each fusion with a matrix product, and generate that
    attention: bool = False  # begin each with attention
    candidates: bool = False  # take other schedules than the favourites
    compile_only: bool = False  # run nothing, which lets tensors be large


class Failure(NamedTuple):
    kind: str  # alike for failures that probably have one cause
    message: str


@dataclass
class Outcome:
    failure: Failure | None = None
    script: str = ""
    refused: bool = False  # its hand schedule is not legal
    elements: int = 0
    undecided: int = 0
    schedulers: list[str] = field(default_factory=list)


def _failure(error: Exception) -> Failure:
    cause = error.__cause__ or error
    place = traceback.extract_tb(cause.__traceback__)[-1]
    gist = re.sub(r"-?\d+|%\w+", "_", re.split(r"[:\n]", str(error))[0])
    kind = f"{type(error).__name__} in {place.name}: {gist[:80]}"
    return Failure(kind, f"{type(error).__name__}: {error}")


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Turns an endless loop into an error that says where it was. It counts processor time."""

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"not done after {seconds:g} seconds")

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _traits(kernel: Kernel) -> str:
    """Which scheduler made a kernel, and in which of its ways."""
    ways = {" in clusters": kernel.cluster > 1, " merging blocks": "partial" in (kernel.cut or "")}
    ways[" in boxes"] = "boxes of" in (kernel.reason or "")
    return (kernel.scheduler or "unnamed") + "".join(way for way, taken in ways.items() if taken)


def _run(case: Case, settings: Settings, outcome: Outcome) -> None:
    fd = case.define()
    for inputs in map(case.arguments, range(case.calls)):
        tally = check(
            fd,
            inputs,
            device=settings.device,
            torch=case.torch,
            sms=case.sms,
            arch=case.arch,
            passes=settings.passes if case.choice is None else with_candidate(case.choice),
            compile_only=case.compile_only,
        )
        outcome.elements += tally.elements
        outcome.undecided += tally.undecided
        for kernel in tally.kernels:
            outcome.schedulers.append(_traits(kernel))
            # Reading these runs NVRTC, or at least the emitter.
            _ = kernel.cubin if settings.assemble else kernel.cuda


def run(case: Case, settings: Settings) -> Outcome:
    outcome = Outcome()
    try:
        with _within(settings.patience):
            _run(case, settings, outcome)
    except Exception as error:  # of any kind: a crash is a finding
        if isinstance(error, ScheduleRefused) and case.hand is not None:
            outcome.refused = True
        else:
            outcome.failure = _failure(error)
    return outcome


def case_of(seed: int, settings: Settings) -> Case:
    case = generate(seed, settings.budget, products=settings.products, attention=settings.attention)
    case = replace(case, compile_only=settings.compile_only)
    if settings.candidates:
        case = replace(case.fixed(), choice=seed % CHOICES)
    return replace(case, sms=None, hand=seed) if settings.hand else case


def try_seed(seed: int, settings: Settings) -> Outcome:
    try:
        case = case_of(seed, settings)
    except Exception as error:  # the frontend refused a valid op
        return Outcome(_failure(error))
    outcome = run(case, settings)
    if outcome.failure is None:
        return outcome
    kind, deadline = outcome.failure.kind, time.monotonic() + settings.shrink_seconds

    def fails(candidate: Case) -> bool:
        if time.monotonic() > deadline:
            return False
        failure = run(candidate, settings).failure
        if failure is None or failure.kind != kind:
            return False
        outcome.failure = failure
        return True

    small = shrink(case, fails) if device_works(settings.device) else case
    comment = "".join(f"# {line}\n" for line in outcome.failure.message.splitlines())
    outcome.script = f"# Seed {seed}.\n{comment}\n{small.script(settings.device)}"
    return outcome


def device_works(device: str) -> bool:
    """After an illegal access on a GPU, every later launch of the process fails."""
    if device == "sim":
        return True
    return run(_CANARY, Settings(device)).failure is None


_CANARY = Case(
    (
        Value("t0", DType.F32, ((8,),), "", (Input(DataType.Float, (8,)),), (True,)),
        Value("t1", DType.F32, ((8,),), "ops.neg(t0)"),
    ),
    ("t1",),
    calls=1,
    torch=False,
)
