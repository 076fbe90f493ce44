"""Draws a graph as SVG, in layers from top to bottom."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from html import escape
from statistics import fmean

from fusermlir.report.graph import Node
from fusermlir.report.source_lines import SourceLines

MOST_NODES = 600
_FIRST_HUE, _GOLDEN_ANGLE = 260, 137.508  # in degrees: no hue returns, and neighbours are far apart
_LEAST_SCALE = 0.75  # a graph shrinks this far to fit, and then scrolls

# In pixels.
_CHARACTER, _HEIGHT, _ROW, _GAP = 6.7, 24, 40, 14


@dataclass(eq=False)
class _Box:
    """A node's place, or a bend that keeps a long edge clear of the nodes that it passes."""

    node: Node | None
    layer: int
    width: float
    x: float = 0.0
    above: list[_Box] = field(default_factory=list)
    below: list[_Box] = field(default_factory=list)

    @property
    def top(self) -> int:
        return self.layer * _ROW + 2


def colour_class(group: int) -> str:
    return f"k{group}"


def palette(count: int) -> str:
    """The CSS that gives each of `count` kernels its colour."""
    hues = ((_FIRST_HUE + group * _GOLDEN_ANGLE) % 360 for group in range(count))
    return "".join(
        f".{colour_class(group)} {{ --hue: oklch(0.64 0.16 {hue:.1f}); }}\n"
        for group, hue in enumerate(hues)
    )


def draw(nodes: list[Node], lines: SourceLines) -> str:
    if not nodes or len(nodes) > MOST_NODES:
        return f'<p class="quiet">A graph of {len(nodes)} nodes is not drawn.</p>'
    layers = _layered(nodes)
    _arrange(layers)
    boxes = [box for layer in layers for box in layer]
    left = min(box.x - box.width / 2 for box in boxes) - 2
    width = max(box.x + box.width / 2 for box in boxes) + 2 - left
    height = (len(layers) - 1) * _ROW + _HEIGHT + 4
    edges = "".join(_edge(box, lower) for box in boxes for lower in box.below)
    shapes = "".join(_shape(box, box.node, lines) for box in boxes if box.node)
    return (
        f'<svg role="img" aria-label="The fusion, coloured by kernel" width="{width:.0f}" '
        f'style="min-width: {width * _LEAST_SCALE:.0f}px" '
        f'viewBox="{left:.0f} 0 {width:.0f} {height}">'
        f'<path class="edge" d="{edges}"/>{shapes}</svg>'
    )


def _layered(nodes: list[Node]) -> list[list[_Box]]:
    depth: dict[Node, int] = {}
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        depth[node] = max((depth[source] + 1 for source in node.sources), default=0)
        for source in node.sources:
            readers[source].append(node)
    for node in reversed(nodes):  # a bias goes just above the op that adds it
        if readers[node] and len(node.sources) <= len(readers[node]):
            depth[node] = min(depth[reader] for reader in readers[node]) - 1

    layers: list[list[_Box]] = [[] for _ in range(max(depth.values()) + 1)]
    trails: dict[Node, list[_Box]] = {}  # a node's box, then its bends

    def place(box: _Box, above: list[_Box]) -> _Box:
        layers[box.layer].append(box)
        box.above = above
        for upper in above:
            upper.below.append(box)
        return box

    for node in nodes:
        above = []
        for source in node.sources:
            trail = trails[source]
            while trail[-1].layer < depth[node] - 1:
                trail.append(place(_Box(None, trail[-1].layer + 1, 0), [trail[-1]]))
            above.append(trail[depth[node] - 1 - depth[source]])
        width = len(" ".join(_texts(node))) * _CHARACTER + 20
        trails[node] = [place(_Box(node, depth[node], width), above)]
    return [layer for layer in layers if layer]


def _arrange(layers: list[list[_Box]]) -> None:
    """Sweeps down and up, moving each box towards its neighbours in the layer before."""
    for sweep in range(7):
        down = sweep % 2 == 0
        for layer in layers if down else reversed(layers):
            for box in layer:
                if neighbours := (box.above if down else box.below):
                    box.x = fmean(neighbour.x for neighbour in neighbours)
            layer.sort(key=lambda box: box.x)
            wanted, edge = fmean(box.x for box in layer), float("-inf")
            for box in layer:
                box.x = max(box.x, edge + _GAP + box.width / 2)
                edge = box.x + box.width / 2
            drift = fmean(box.x for box in layer) - wanted
            for box in layer:
                box.x -= drift


def _edge(upper: _Box, lower: _Box) -> str:
    start, end = upper.top + _HEIGHT, lower.top
    middle = (start + end) // 2
    path = (
        f"M{upper.x:.0f} {start}C{upper.x:.0f} {middle} {lower.x:.0f} {middle} {lower.x:.0f} {end}"
    )
    return path if lower.node else f"{path}v{_HEIGHT}"


def _texts(node: Node) -> list[str]:
    return [text if len(text) <= 26 else f"{text[:25]}…" for text in (node.label, node.detail)]


def _shape(box: _Box, node: Node, lines: SourceLines) -> str:
    kind = (
        "memory" if node.is_memory else "call" if node.group is None else colour_class(node.group)
    )
    label, detail = map(escape, _texts(node))
    tip = escape(
        "\n".join(filter(None, (" : ".join(filter(None, (node.label, node.detail))), node.line)))
    )
    return (
        f'<g class="node {kind}"{lines.attribute(node.line)}><title>{tip}</title>'
        f'<rect x="{box.x - box.width / 2:.0f}" y="{box.top}" width="{box.width:.0f}" '
        f'height="{_HEIGHT}" rx="{3 if node.is_memory else 12}"/>'
        f'<text x="{box.x:.0f}" y="{box.top + 16}">{label} <tspan>{detail}</tspan></text></g>'
    )
