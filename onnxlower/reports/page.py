"""A report as one self-contained page. It is built as a tree, so text from a model stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from ..ir import printable
from . import text
from .data import Leftover, ReportData

_PICTURES = 300
_BOX_WIDTH, _BOX_HEIGHT, _ROW, _GAP = 220, 26, 76, 14


def _add(parent: Element, tag: str, content: str = "", /, **attributes: object) -> Element:
    child = SubElement(
        parent, tag, {name.rstrip("_").replace("_", "-"): str(item) for name, item in attributes.items()}
    )
    child.text = printable(content)
    return child


def _table(parent: Element, rows: Iterable[Sequence[object]]) -> None:
    table = _add(parent, "table")
    for number, row in enumerate(rows):
        line = _add(table, "tr")
        for cell in row:
            _add(line, "td" if number else "th", str(cell))


def _folded(parent: Element, title: str, opened: bool = False) -> Element:
    details = _add(parent, "details", **({"open": "open"} if opened else {}))
    _add(details, "summary", title)
    return details


def _list(parent: Element, title: str, lines: Sequence[str]) -> None:
    if lines:
        items = _add(_folded(parent, f"{title} ({len(lines)})", len(lines) < 8), "ul")
        for line in lines:
            _add(items, "li", line)


def _picture(parent: Element, left: Leftover) -> None:
    """The op between what makes its operands and what reads its results."""
    above = [(each["ops"][0], each) for each in left.operands][:5]
    below = [(op, each) for each in left.results for op in each["ops"]][:5]
    width = max(len(above), len(below), 1) * (_BOX_WIDTH + _GAP)
    height = 2 * _ROW + _BOX_HEIGHT + 2
    svg = _add(parent, "svg", viewBox=f"0 0 {width} {height}", width=width, role="img")

    def box(label: str, x: float, y: float, kind: str) -> None:
        group = _add(svg, "g", class_=kind)
        _add(group, "title", label)
        _add(group, "rect", x=x - _BOX_WIDTH / 2, y=y + 1, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5)
        _add(group, "text", label if len(label) <= 30 else f"{label[:13]}…{label[-16:]}", x=x, y=y + 18)

    for row, y, near, far in ((above, 0, _BOX_HEIGHT, _ROW), (below, 2 * _ROW, 2 * _ROW, _ROW + _BOX_HEIGHT)):
        for place, (label, value) in enumerate(row):
            x = width / 2 + (place - (len(row) - 1) / 2) * (_BOX_WIDTH + _GAP)
            _add(svg, "line", x1=x, y1=near + 1, x2=width / 2 + (x - width / 2) / 8, y2=far + 1)
            _add(svg, "text", value["type"], x=x, y=near + (16 if row is above else -7), class_="type")
            box(f"{label} {value['name']}" if " " not in label else label, x, y, "neighbour")
    box(f"{left.op} {left.node}", width / 2, _ROW, "illegal")


def _leftovers(body: Element, report: ReportData) -> None:
    _add(body, "h2", "What is left")
    groups = text.by_cause(report.illegal)
    for group in groups:
        section = _add(body, "section")
        _add(section, "h3", text.headline(group, report.target))
        _add(section, "p", group[0].next_step, class_="next")
        for number, left in enumerate(group):
            details = _folded(section, f"{left.op} {left.node}", number == 0)
            lines = [*left.reasons, *(f"{each['rule']} declined: {each['reason']}" for each in left.declines)]
            items = _add(details, "ul")
            for line in lines + ([f"comes from {left.source}"] if left.source != left.node else []):
                _add(items, "li", line)
            if number <= _PICTURES // len(groups):
                _picture(details, left)


def _head(head: Element, title: str) -> None:
    _add(head, "meta", charset="utf-8")
    _add(
        head,
        "meta",
        http_equiv="Content-Security-Policy",
        content="default-src 'none'; style-src 'unsafe-inline'",
    )
    _add(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", title)
    _add(head, "style", Path(__file__).with_name("page.css").read_text(encoding="utf-8"))


def _verdicts(body: Element, report: ReportData) -> None:
    if report.target:
        _add(body, "p", text.verdict(report), class_="good" if report.legal else "bad")
    if validation := report.validation:
        _add(
            body,
            "p",
            f"Validation: {validation['summary']}",
            class_="good" if validation["outcome"] == "match" else "bad",
        )
        _list(body, "Set aside", validation["set_aside"])
        _list(
            body,
            "Largest errors",
            [f"{o['name']}: {float(o['absolute']):.2g}" for o in validation["outputs"]],
        )


def _details(body: Element, report: ReportData) -> None:
    _add(body, "h2", "Details")
    codes = sorted({*report.before.ops, *report.after.ops})
    counts = [(code, report.before.ops.get(code, 0), report.after.ops.get(code, 0)) for code in codes]
    _table(_folded(body, "Ops by type"), [("op", "before", "after"), *counts])
    if report.passes:
        _add(_folded(body, "Passes"), "pre", text.timings(report))
    traced = [
        (each["node"], each["op"], each["source"], " → ".join(each["rules"])) for each in report.provenance
    ]
    _table(
        _folded(body, f"Where each new node comes from ({len(traced)})"),
        [("node", "op", "source node", "rules"), *traced],
    )


def as_page(report: ReportData) -> str:
    root = Element("html", lang="en")
    head, body = _add(root, "head"), _add(root, "body")
    title = f"onnxlower report: {report.model}" if report.model else "onnxlower report"
    _head(head, title)
    _add(body, "h1", title)
    if report.command:
        _add(body, "pre", report.command, class_="command")
    _add(
        body,
        "p",
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        class_="versions",
    )
    _verdicts(body, report)
    _table(body, text.summary_rows(report))
    _list(body, "Grew most", text.growth_lines(report))
    _list(
        body,
        "Relies on",
        [f"{assumption}, in {', '.join(rules)}" for assumption, rules in report.assumptions.items()],
    )
    _list(body, "Rules that may change rounding", report.rounding)
    for topic in dict.fromkeys(note["topic"] for note in report.notes):
        _list(
            body,
            text.NOTE_TITLES.get(topic, topic),
            [note["text"] for note in report.notes if note["topic"] == topic],
        )
    _list(body, "Edge adapters to apply", list(text.io_lines(report.io)) if report.io else [])
    _list(body, "Shapes stop being static at", report.dynamic)
    for each in report.denied:
        details = _folded(body, f"Denied {text.denial_line(each)}")
        for part in filter(None, (each["lines"], each["model"], each["reproducer"])):
            _add(details, "pre", part)
    if report.illegal:
        _leftovers(body, report)
    if report.pieces and report.illegal:
        rows = [
            ("target" if p["on_target"] else "host", p["nodes"], ", ".join(p["cut_by"]))
            for p in report.pieces
        ]
        _table(_folded(body, text.pieces_line(report)), [("runs on", "nodes", "cut by"), *rows])
    _details(body, report)
    return "<!doctype html>\n" + tostring(root, encoding="unicode", method="html")
