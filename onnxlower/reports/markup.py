"""The elements of a page. They are built as a tree, so text from a model stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement

from ..ir import printable


def add(parent: Element, tag: str, content: str = "", /, **attributes: object) -> Element:
    child = SubElement(
        parent, tag, {name.rstrip("_").replace("_", "-"): str(item) for name, item in attributes.items()}
    )
    child.text = printable(content)
    return child


def add_table(parent: Element, rows: Iterable[Sequence[object]]) -> None:
    table = add(parent, "table")
    for number, row in enumerate(rows):
        line = add(table, "tr")
        for cell in row:
            add(line, "td" if number else "th", str(cell))


def folded(parent: Element, title: str, opened: bool = False) -> Element:
    details = add(parent, "details", **({"open": "open"} if opened else {}))
    add(details, "summary", title)
    return details


def add_list(parent: Element, title: str, lines: Sequence[str]) -> None:
    if lines:
        items = add(folded(parent, f"{title} ({len(lines)})", len(lines) < 8), "ul")
        for line in lines:
            add(items, "li", line)
