"""A scheduler that offers candidates: each is written on a copy of the kernel, and priced."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from fusermlir.analysis.cost import Work, floor, price
from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.analysis.iter_domain.work import work_of
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.host import ProgramOp, program_of
from fusermlir.dialects.target import Target
from fusermlir.passes.base import kernels
from fusermlir.passes.iter_domain.scheduling.base import Scheduler
from fusermlir.passes.iter_domain.scheduling.box_nests import write_box
from fusermlir.passes.iter_domain.scheduling.boxes import Box, Boxes
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.remarks import listening, remark

C = TypeVar("C")

# A favourite has no rivals if it is this near the floor, and wins until it is this much dearer.
_NEAR_THE_FLOOR, _RESOLUTION = 1.1, 1.03
_PRICED_STAGES, _FEWEST_PRICED = 800, 4  # a long kernel gets fewer trials, for a short first call
_WORTH_PRICING = 4 << 20  # bytes; a kernel that moves less takes about as long as its launch
_POINTS_A_BYTE = 4  # that can be worked on in the time that one is moved


class Offer(NamedTuple, Generic[C]):
    configuration: C | Box | None  # None leaves the kernel to the scheduler's successors
    launches: list[Work]
    price: float  # microseconds


@dataclass(frozen=True)
class Chooser(Scheduler, Generic[C]):
    """Its choices are a small frozen configuration, whose fields its options can set.

    `rank` takes another candidate than the one that would win: 1 is the cheapest of the others.
    """

    rank: int = field(default=0, kw_only=True)
    is_priced = True  # if not, only `rank` takes another candidate than the favourite
    is_sorted = False  # the candidates come cheapest first, by a model of the scheduler's own

    @property
    def successors(self) -> tuple[Scheduler, ...]:
        """In a trial, they schedule what a candidate leaves unscheduled."""
        return ()

    @abstractmethod
    def candidates(self, structure: Structure, target: Target) -> Iterator[C | None]:
        """The favourite first; none at all for a kernel that it cannot take."""

    @abstractmethod
    def write(self, schedule: Schedule, structure: Structure, configuration: C) -> None: ...

    def doubts(self, structure: Structure, favourite: C | None) -> bool:
        """Whether pricing may pay. It takes some milliseconds for each candidate."""
        return self.is_priced

    def spelled(self, configuration: Any) -> Any:
        """With the fields that the pass's options of the same names set."""
        names = (each.name for each in fields(configuration) if getattr(self, each.name, 0))
        return replace(configuration, **{name: getattr(self, name) for name in names})

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        first, candidates = self._settled(structure, target)
        if not first:
            return
        chosen: C | Box | None = first[0]
        if self.is_sorted:
            chosen = list(dict.fromkeys([chosen, *candidates]))[: self.rank + 1][-1]
        elif self.rank or self._can_be_priced(structure):
            doubted = self.rank or self.doubts(structure, first[0])
            own = [each for each in dict.fromkeys(candidates if doubted else ()) if each != chosen]
            own.sort(key=lambda each: each is not None)  # leaving it is always worth a look
            most = max(_PRICED_STAGES // len(structure.stages), _FEWEST_PRICED)
            if others := [*own[:most], *self._boxes(structure, target)[:most]]:
                offers = self._ranked(structure, chosen, others, target)
                chosen = offers[min(self.rank, len(offers) - 1)].configuration
        if chosen is not None:
            self._write(schedule, structure, chosen)

    def _settled(
        self, structure: Structure, target: Target
    ) -> tuple[list[C | None], Iterator[C | None]]:
        """The favourite, if any, and the others.

        `write` asks its questions again. So that it gets the same answers, the favourite is found
        anew for as long as that assumes more of the sizes.
        """
        program, before = program_of(structure.kernel), None
        while before != (assumed := set(program.assumed.data)):
            before, candidates = assumed, self.candidates(structure, target)
            first = list(islice(candidates, 1))
        return first, candidates

    def _boxes(self, structure: Structure, target: Target) -> list[Box]:
        return []

    def _write(self, schedule: Schedule, structure: Structure, configuration: C | Box) -> None:
        if isinstance(configuration, Box):
            write_box(schedule, structure, configuration)
            schedule.finish(self.name.removeprefix("schedule-"), configuration.reason)
        else:
            self.write(schedule, structure, configuration)

    def _can_be_priced(self, structure: Structure) -> bool:
        # The order of a sum must follow from the guards, and not from an earlier call's sizes.
        varies = any(fiter.extent_of(root).terms for root in structure.roots)
        if varies and (structure.reductions or structure.scans):
            return False
        points = structure.sizes.peek(structure.extent(structure.roots))
        return max(structure.moved_bytes(), points // _POINTS_A_BYTE) >= _WORTH_PRICING

    def _ranked(
        self,
        structure: Structure,
        first: C | Box | None,
        others: Iterable[C | Box | None],
        target: Target,
    ) -> list[Offer[C]]:
        kernel, least = structure.kernel, floor(structure.moved_bytes(), target)
        offers = [favourite := self._offer(kernel, first)]
        if self.rank or favourite.price > _NEAR_THE_FLOOR * least:
            offers += (self._offer(kernel, each) for each in others)
        offers.sort(key=lambda offer: offer.price / (_RESOLUTION if offer is favourite else 1))
        for offer in offers:
            remark(kernel, f"{offer.price:.1f} µs: {offer.configuration or 'a later scheduler'}")
        return offers

    def _offer(self, kernel: fiter.KernelOp, configuration: C | Box | None) -> Offer[C]:
        """What the trial assumes of the sizes is lost with it."""
        real = program_of(kernel)
        trial = ProgramOp.make()
        trial.properties.update(real.properties)
        trial.block.add_op(copy := kernel.clone())
        with listening(lambda op, text: None):
            if configuration is not None:
                sizes = Sizes(trial)
                self._write(Schedule(copy, sizes), Structure(copy, sizes), configuration)
            for successor in self.successors:
                successor.run(trial)
        scheduled = (each for each in kernels(trial, fiter.KernelOp) if each.scheduler is not None)
        launches = list(map(work_of, scheduled))
        trial.drop_all_references()
        return Offer(configuration, launches, price(launches, real.target.data))


@dataclass(frozen=True)
class BoxChooser(Chooser[C]):
    """It also offers boxes, where a kernel's tensors disagree about their layout.

    `box` takes that one of them, counted from 1, or the last.
    """

    box: int = field(default=0, kw_only=True)

    def _boxes(self, structure: Structure, target: Target) -> list[Box]:
        return list(dict.fromkeys(Boxes(structure).candidates(target)))

    def schedule(self, schedule: Schedule, structure: Structure, target: Target) -> None:
        wanted = self.box and list(islice(self.candidates(structure, target), 1))
        if wanted and (boxes := self._boxes(structure, target)):
            self._write(schedule, structure, boxes[: self.box][-1])
        else:
            super().schedule(schedule, structure, target)
