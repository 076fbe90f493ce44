"""The speed fuzzer's suite: large random fusions. A name always stands for the same program."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from random import Random

from bench.contest import Row
from bench.fuzzer import steps
from bench.fuzzer.program import Program, Unsuitable
from bench.listings import listing, workload_of
from bench.measuring import OURS
from bench.workloads import Workload

_LEAST_BYTES = 30_000_000  # and up to ten times as many
_COUNT = 200
_NAME = re.compile(r"fuzz_\d+_\d+")
_REUSED = re.compile(r"out(\d) = (x|scale)$(?!\s*return)", re.MULTILINE)
_DIVISOR = re.compile(r"(x / scale)(\).*\n\s*out(\d) = scale\b(?!\.))")
_FAMILY_OF = {step: family for family, table in steps.FAMILIES.items() for step in table}
_STRUCTURAL = {step: often for table in steps.FAMILIES.values() for step, often in table.items()}


def _take_step(program: Program, table: dict) -> str:
    """Its family. Some step of each table applies to any value that is not tiny."""
    for _ in range(20):
        (step,) = program.random.choices(list(table), list(table.values()))
        with suppress(Unsuitable):
            step(program)
            return _FAMILY_OF.get(step, "pointwise")
    raise Unsuitable


def _write(random: Random, least_bytes: int) -> tuple[Program, str]:
    program = Program(random, int(least_bytes * 0.15 * 12 ** random.random()))
    tables = [_STRUCTURAL] * random.choices((0, 1, 2, 3, 4), (1, 7, 8, 3, 1))[0]
    tables += [steps.POINTWISE] * random.randint(1, 4)
    random.shuffle(tables)
    steps.start(program)
    families = []
    for table in tables:
        # Work on what a reduction leaves would take no time.
        if table is steps.POINTWISE or program.numel * 40 > program.elements:
            families.append(_take_step(program, table))
    if program.is_view:
        steps.activation(program)
    program.output(steps.stored(program))
    return program, next((family for family in families if family != "pointwise"), "pointwise")


def _generate(name: str, least_bytes: int) -> tuple[str, str]:
    """The program's family and its text."""
    for attempt in itertools.count():
        with suppress(Unsuitable):
            program, family = _write(Random(f"{name} {attempt}"), least_bytes)
            # The check holds several float32 copies of the largest value, in every worker at once.
            fits = program.largest <= 2.3 * least_bytes and 4 <= len(program.lines) <= 16
            if fits and least_bytes <= program.moved_bytes <= 10 * least_bytes:
                body = [*program.lines, f"return {', '.join(program.outputs)}"]
                return family, listing(name, program.inputs, body)


def source(name: str) -> str | None:
    return _generate(name, _LEAST_BYTES)[1] if _NAME.fullmatch(name) else None


def named(name: str, least_bytes: int = _LEAST_BYTES) -> Workload:
    """A result that is used further on is used as it is stored, so the check's reference is too."""
    family, text = _generate(name, least_bytes)
    workload = workload_of(name, family, text)
    if not _REUSED.search(text):
        return workload
    declared = workload.function(*workload.inputs("meta"))
    rounded = _REUSED.sub(
        lambda m: f"{m[0]} = {m[2]}.to({declared[int(m[1])].dtype}).float()", text
    )
    rounded = _DIVISOR.sub(
        lambda m: f"{m[1]}.to({declared[int(m[3])].dtype}).float(){m[2]}", rounded
    )
    reference = workload_of(f"{name}_as_stored", family, rounded.replace(name, f"{name}_as_stored"))
    return dataclasses.replace(workload, replay=lambda _, *wide: reference.function(*wide))


def names(wanted: Sequence[str], count: int | None, seed: int) -> list[str]:
    """The programs that are wanted by name, or else the seed's first, if of a wanted family."""
    if wanted and all(map(_NAME.fullmatch, wanted)):
        return list(wanted)
    first = [f"fuzz_{seed}_{number}" for number in range(count or _COUNT)]
    return [name for name in first if not wanted or named(name).family in wanted]


def summary(rows: dict[str, Row]) -> list[str]:
    """A workload that we failed counts against us."""
    raced = [
        row
        for row in rows.values()
        if "inductor" in row and (row["inductor"].time or row[OURS].error)
    ]
    if not raced:
        return []
    ratios = [row[OURS].time / row["inductor"].time for row in raced if not row[OURS].error]
    close = sum(ratio <= 1.05 for ratio in ratios)
    return [
        f"within 5% of Inductor or ahead: {close} of {len(raced)} ({close / len(raced):.1%});"
        f" twice as slow: {sum(ratio >= 2 for ratio in ratios)};"
        f" failed: {len(raced) - len(ratios)}"
    ]
