"""Graphs and plots as inline SVG."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from .markup import add

_BOX_WIDTH, _BOX_HEIGHT, _ROW, _GAP, _LETTERS = 176, 34, 52, 14, 26
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 1100, 170, 52, 12
_BEND = 0.85 * _BOX_WIDTH
_TICKS, _MARKS = 5, 550  # at most


def _short(text: str) -> str:
    return text if len(text) <= _LETTERS else f"{text[: _LETTERS - 1]}…"


def _placed(boxes: Sequence[Mapping[str, Any]]) -> dict[int, tuple[float, int]]:
    """Each box is below those that it reads and just above its first reader, near its operands."""
    depths: list[int] = []
    for box in boxes:
        depths.append(max((depths[each] + 1 for each in box["reads"]), default=0))
    for number in (number for number, box in enumerate(boxes) if not box["reads"]):
        readers = [depths[other] - 1 for other, box in enumerate(boxes) if number in box["reads"]]
        depths[number] = min(readers, default=0)
    rows, places = defaultdict(list), dict[int, tuple[float, int]]()
    for number, depth in enumerate(depths):
        rows[depth].append(number)
    for depth, row in sorted(rows.items()):
        row.sort(key=lambda number: fmean([places[each][0] for each in boxes[number]["reads"]] or [math.inf]))
        places |= {number: (column - (len(row) - 1) / 2, depth) for column, number in enumerate(row)}
    return places


def draw_graph(parent: Element, boxes: Sequence[Mapping[str, Any]], kind: str) -> None:
    """`kind` is the class of the boxes that are `own`."""
    if not (places := _placed(boxes)):
        return
    step = _BOX_WIDTH + _GAP
    width = (2 * max(column for column, _ in places.values()) + 1.6) * step
    height = max(depth for _, depth in places.values()) * _ROW + _BOX_HEIGHT + 2
    svg = add(parent, "svg", viewBox=f"0 0 {width:.0f} {height}", width=round(width), role="img")
    centres = {
        number: (width / 2 + column * step, depth * _ROW + 1) for number, (column, depth) in places.items()
    }
    for number, box in enumerate(boxes):
        for each in box["reads"]:
            add(svg, "path", d=_edge(centres[each], centres[number]))
    for number, box in enumerate(boxes):
        (x, y), group = centres[number], add(svg, "g", class_=kind if box["own"] else "neighbour")
        add(group, "title", f"{box['op']} {box['name']}: {box['type']}")
        add(group, "rect", x=round(x - _BOX_WIDTH / 2), y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5)
        add(group, "text", _short(box["op"].rpartition(".")[2]), x=round(x), y=y + 14, class_="op")
        add(group, "text", _short(box["type"]), x=round(x), y=y + 28)


def _edge(start: tuple[float, int], end: tuple[float, int]) -> str:
    """One that passes a row bends around it."""
    (x1, y1), (x2, y2) = (start[0], start[1] + _BOX_HEIGHT), end
    bend = _BEND if y2 - y1 > _ROW else 0
    return f"M{x1:.0f} {y1} C{x1 + bend:.0f} {y1 + 10} {x2 + bend:.0f} {y2 - 10} {x2:.0f} {y2}"


class Point(NamedTuple):
    place: int
    value: float


def _thinned(points: Sequence[Point], count: int) -> list[Point]:
    """The highest in each column of the plot. A logarithmic axis has no place for 0."""
    rising = sorted((each for each in points if 0 < each.value < math.inf), key=lambda each: each.value)
    return list({each.place * _MARKS // count: each for each in rising}.values())


def draw_plot(
    parent: Element, title: str, labels: Sequence[str], series: Mapping[str, Sequence[Point]]
) -> None:
    shown = {name: _thinned(points, len(labels)) for name, points in series.items()}
    if not (powers := [math.log10(each.value) for points in shown.values() for each in points]):
        return
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    figure = add(parent, "figure")
    caption = add(figure, "figcaption", title)
    svg = add(figure, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT + 18}", role="img", class_="plot")

    def height(power: float) -> int:
        return round(_MARGIN + (_HEIGHT - 2 * _MARGIN) * (high - power) / (high - low))

    for power in range(low, high + 1, (high - low) // _TICKS + 1):
        add(svg, "line", x1=_LEFT, x2=_WIDTH, y1=height(power), y2=height(power))
        add(svg, "text", f"1e{power}", x=_LEFT / 2, y=height(power) + 4)
    add(
        svg,
        "text",
        f"the {len(labels)} nodes of the original, in running order",
        x=_WIDTH / 2,
        y=_HEIGHT + 12,
    )
    for name, points in shown.items():
        if len(shown) > 1:
            add(caption, "span", name, class_=f"key {name}")
        for place, value in points:
            x = round(_LEFT + _MARGIN + (_WIDTH - _LEFT - 2 * _MARGIN) * place / (len(labels) - 1))
            mark = add(
                svg,
                "circle",
                cx=x,
                cy=height(math.log10(value)),
                r=4 if name == "before" else 2.5,
                class_=name,
            )
            add(mark, "title", f"{labels[place]}: {value:.3g}")
