"""The report: one HTML page that loads nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.backend_nvptx import emit_cuda_lines
from fusermlir.backend_nvptx.spills import assemble
from fusermlir.dialects import gpu
from fusermlir.errors import FusionError
from fusermlir.report.drawing import colour_class, draw, palette
from fusermlir.report.history import History, Snapshot, replay
from fusermlir.report.listings import MOST_LINES, compare, highlighted, listing, omission
from fusermlir.report.source_lines import SourceLines
from fusermlir.report.summary import COLUMNS, Step, headline, steps_of


def write_report(
    path: str | os.PathLike[str],
    source: ModuleOp,
    passes: Sequence[ModulePass],
    *,
    sizes: Mapping[str, int] | None = None,
    finish: bool = False,
    context: Context | None = None,
) -> None:
    """Apply `passes` to a copy of `source`, and with `finish` the rest of the pipeline too.

    The figures are for `sizes`, or else for the program's own.
    """
    history = replay(source, passes, finish, context)
    page = _page(history, sizes or history.program.example())
    try:
        Path(path).write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise FusionError(f"cannot write the report {path}: {error.strerror}") from None


def _page(history: History, sizes: Mapping[str, int]) -> str:
    program, lines = history.program, SourceLines()
    steps = steps_of(program, lambda kernel, _: assemble(kernel)[1], sizes)
    lineages = history.lineages()
    launches = enumerate(lineages)
    cards, sections = [], []
    for step in steps:
        if isinstance(step.op, gpu.KernelOp):
            number, lineage = next(launches)
            texts = {"Loop nest": lineage.nest, "Schedule": lineage.schedule}
            views = {"CUDA": _cuda(step.op, lines)}
            views |= {name: listing(text) for name, text in texts.items() if text}
            link = f'<a href="#kernel-{number}">{escape(step.title)}</a>'
            cards.append(_card(step, link, colour_class(number)))
            sections.append(
                f'<section id="kernel-{number}" class="panel {colour_class(number)}">'
                f"<h3>{escape(step.title)}</h3>{_tabs(f'views-{number}', views)}</section>"
            )
        else:
            cards.append(_card(step, escape(step.title), "call"))
    assumed = ", ".join(map(str, program.assumed.data))
    if assumed:
        cards.append(f'<p class="quiet">Valid while <code>{escape(assumed)}</code></p>')
    title = escape(program.title.data)
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in _ASSETS)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · fusermlir</title><style>{style}{palette(len(lineages))}</style></head><body>
<header><h1>{title}</h1><p>{escape(headline(program, steps, sizes))}</p>
<nav><a href="#graph">Graph</a><a href="#kernels">Kernels</a><a href="#passes">Passes</a></nav>
</header><main>
<div id="graph" class="overview"><div class="panel graph">{draw(history.graph(), lines)}</div>
<div>{"".join(cards)}</div></div>
<h2 id="kernels">Kernels</h2>{"".join(sections) or '<p class="quiet">Nothing is launched.</p>'}
<h2 id="passes">Passes</h2><div class="panel passes">{_passes(history.snapshots)}</div>
</main><script>{script}</script></body></html>
"""


_ASSETS = ("page.css", "page.js")


def _card(step: Step, title: str, colour: str) -> str:
    figures = "".join(
        f"<div><dt>{column}</dt><dd>{escape(step.figures[column])}</dd></div>"
        for column in COLUMNS[1:]
        if column in step.figures
    )
    notes = "".join(f"<p><i>{kind}</i> {escape(note)}</p>" for kind, note in step.notes.items())
    return (
        f'<article class="panel card {colour}"><h3>{title}'
        f"<span>{escape(step.figures['scheduler'])}</span></h3><dl>{figures}</dl>{notes}</article>"
    )


def _tabs(name: str, views: Mapping[str, str]) -> str:
    """Radio buttons, so that they work without the script."""
    tabs = (
        f'<input type="radio" name="{name}" id="{name}-{number}"{"" if number else " checked"}>'
        f'<label for="{name}-{number}">{label}</label><div class="view">{view}</div>'
        for number, (label, view) in enumerate(views.items())
    )
    return f'<div class="tabs">{"".join(tabs)}</div>'


def _cuda(kernel: gpu.KernelOp, lines: SourceLines) -> str:
    pairs = emit_cuda_lines(kernel)
    rows = [
        f'<div class="row"{lines.attribute(line)}><i>{(line or "").rpartition(":")[2]}</i>'
        f"{highlighted(text)}</div>"
        for text, line in pairs[:MOST_LINES]
    ]
    if start := _end_of_helpers([text for text, _ in pairs]):
        summary = f"<summary>{start} lines of helpers</summary>"
        rows[:start] = [f"<details>{summary}{''.join(rows[:start])}</details>"]
    code = f'<pre class="code">{"".join(rows)}{omission(len(pairs))}</pre>'
    cited = lines.listing(line for _, line in pairs[:MOST_LINES] if line)
    return f'<div class="tied"><pre class="source">{cited}</pre>{code}</div>' if cited else code


def _end_of_helpers(lines: Sequence[str]) -> int:
    """The number of the line after the last blank one before the kernel."""
    kernel = next(number for number, line in enumerate(lines) if line.startswith('extern "C"'))
    return max((number + 1 for number in range(kernel) if not lines[number]), default=0)


def _passes(snapshots: Sequence[Snapshot]) -> str:
    rows = [_pass_row(snapshots[0], "", listing(snapshots[0].text))]
    for number, (before, after) in enumerate(pairwise(snapshots)):
        if before.text == after.text:
            rows.append(_pass_row(after, '<span class="quiet">no change</span>', None))
        elif before.level != after.level or not (diff := compare(before.text, after.text)):
            rows.append(
                _pass_row(after, f"{len(after.text.splitlines())} lines", listing(after.text))
            )
        else:
            change = f"<ins>+{diff.added}</ins> <del>-{diff.removed}</del>"
            views = {"Changes": diff.html, "IR": listing(after.text)}
            rows.append(_pass_row(after, change, _tabs(f"pass-{number}", views)))
    return "".join(rows)


def _pass_row(snapshot: Snapshot, change: str, body: str | None) -> str:
    time = f"{snapshot.seconds * 1000:.1f} ms" if snapshot.seconds else ""
    cells = (
        f'<span class="level {snapshot.level}">{snapshot.level}</span>'
        f"<code>{escape(snapshot.name)}</code>"
        f'<span>{change}</span><span class="quiet">{time}</span>'
    )
    if body is None:
        return f'<div class="pass idle">{cells}</div>'
    return f'<details><summary class="pass">{cells}</summary>{body}</details>'
