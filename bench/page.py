"""Turns the figures of `python -m bench --json` into the manual's table and chart."""

import argparse
import json
import statistics
from pathlib import Path

from bench.reference_times import best_time

_OURS = "fusermlir"
_BEST = "best reference time"
_COLOURS = {_OURS: "#1a6fdf", _BEST: "#7a4fb3", "inductor": "#e8833a", "eager": "#9aa3ad"}
_LEFT, _SCALE, _ROW, _TOP = 190, 500, 34, 50  # pixels; _SCALE is a copy's rate


def _cell(found: dict | None, key: str, spec: str) -> str:
    return format(found[key], spec) if found and found[key] is not None else ""


def table(rows: dict, dynamic: dict) -> str:
    lines = [
        "| workload | µs | share of copy | sizes `-1` | via torch.compile | inductor | eager "
        "| best reference time |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, row in rows.items():
        others = (dynamic.get(name, {}).get(_OURS), *map(row.get, ("backend", "inductor", "eager")))
        best = best_time(name)
        cells = [
            name,
            _cell(row[_OURS], "time", ".1f"),
            "" if name.startswith("decode") else _cell(row[_OURS], "share", ".0%"),
            *(_cell(found, "time", ".1f") for found in others),
            f"{best:.1f}" if best else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _share(name: str, row: dict, compiler: str) -> float:
    if compiler == _BEST:
        return row[_OURS]["share"] * row[_OURS]["time"] / best_time(name)
    return row[compiler]["share"]


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def chart(rows: dict) -> str:
    """Each compiler's share of a copy's rate, on the large workloads that peers have run too."""
    rows = {n: row for n, row in rows.items() if best_time(n) and not n.startswith("decode")}
    width, bottom = _LEFT + _SCALE + 70, _TOP + _ROW * len(rows)
    parts = [f'<rect width="{width}" height="{bottom + 30}" fill="white"/>']
    for percent in range(0, 101, 25):
        x = _LEFT + _SCALE * percent / 100
        parts.append(f'<path d="M{x} {_TOP - 6}V{bottom}" stroke="#ddd"/>')
        parts.append(_text(x, bottom + 16, f"{percent}%", "middle"))
    for place, (compiler, colour) in enumerate(_COLOURS.items()):
        shares = [_share(name, row, compiler) for name, row in rows.items()]
        label = f"■ {compiler}: {statistics.geometric_mean(shares):.0%}"
        parts.append(_text(20 + 185 * place, 34, label, colour=colour))
        for number, share in enumerate(shares):
            y, length = _TOP + _ROW * number + 7 * place, _SCALE * share
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="6" fill="{colour}"/>'
            )
    parts += [_text(_LEFT - 8, _TOP + _ROW * n + 18, name, "end") for n, name in enumerate(rows)]
    parts.append(_text(_LEFT, 16, "Share of a device copy's rate, and its geometric mean"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}"'
        ' font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.page", description=__doc__)
    parser.add_argument("static", type=Path, help="figures with all peers")
    parser.add_argument("dynamic", type=Path, help="figures of a run with --dynamic")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG chart here")
    arguments = parser.parse_args()
    rows, dynamic = (
        json.loads(p.read_text())["rows"] for p in (arguments.static, arguments.dynamic)
    )
    print(table(rows, dynamic))
    if arguments.chart:
        arguments.chart.write_text(chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
