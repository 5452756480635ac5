"""A report as one self-contained page."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

from . import text
from .data import Leftover, ReportData
from .figures import Point, draw_graph, draw_plot
from .markup import add, add_list, add_table, folded

_PICTURES, _NEIGHBOURS = 300, 5


def _around(left: Leftover) -> list[dict[str, Any]]:
    """The op between what makes its operands and what reads its results."""

    def box(label: str, value: dict[str, Any], reads: list[int], own: bool = False) -> dict[str, Any]:
        return {
            "op": label.partition(" ")[0],
            "name": value["name"],
            "type": value["type"],
            "reads": reads,
            "own": own,
        }

    above = [box(each["ops"][0], each, []) for each in left.operands[:_NEIGHBOURS]]
    result = left.results[0] if left.results else {"name": left.node, "type": ""}
    below = [box(op, each | {"type": ""}, [len(above)]) for each in left.results for op in each["ops"]]
    return [*above, box(left.op, result, list(range(len(above))), own=True), *below[:_NEIGHBOURS]]


def _leftovers(body: Element, report: ReportData) -> None:
    add(body, "h2", "What is left")
    groups = text.by_cause(report.illegal)
    for group in groups:
        section = add(body, "section")
        add(section, "h3", text.headline(group, report.target))
        add(section, "p", group[0].next_step, class_="next")
        for number, left in enumerate(group):
            details = folded(section, f"{left.op} {left.node}", number == 0)
            lines = [*left.reasons, *(f"{each['rule']} declined: {each['reason']}" for each in left.declines)]
            items = add(details, "ul")
            for line in lines + ([f"comes from {left.source}"] if left.source != left.node else []):
                add(items, "li", line)
            if number <= _PICTURES // len(groups):
                draw_graph(details, _around(left), "illegal")


def _head(head: Element, title: str) -> None:
    add(head, "meta", charset="utf-8")
    add(
        head,
        "meta",
        http_equiv="Content-Security-Policy",
        content="default-src 'none'; style-src 'unsafe-inline'",
    )
    add(head, "meta", name="viewport", content="width=device-width")
    add(head, "title", title)
    add(head, "style", Path(__file__).with_name("page.css").read_text(encoding="utf-8"))


def _verdict(body: Element, report: ReportData) -> None:
    """One verdict, which is good only if all that was checked is."""
    validation = report.validation
    right = validation is None or validation["outcome"] == "match"
    if validation and not right and report.legal:
        words = f"Not fit to use: {validation['summary']}"
    elif report.failure and report.legal:
        words = f"Not fit to use: {report.failure}"
    elif report.target:
        words = text.verdict(report)
    else:
        words = "The result matches the original" if validation else "Nothing was checked"
    add(body, "p", words, class_="good" if report.legal and right and not report.failure else "bad")
    if report.remedies:
        add(body, "pre", text.remedy_line(report), class_="command")
    if validation and (right or not report.legal):
        add(body, "p", f"Validation: {validation['summary']}")


def _along_the_layers(body: Element, report: ReportData) -> None:
    if len(report.layers) < 2:
        return
    add(body, "h2", "Along the layers")
    labels = [f"{each['op']} {each['node']}" for each in report.layers]
    places = {name: place for place, each in enumerate(report.layers) for name in each["results"]}
    errors = [
        Point(places[each["name"]], float(each["relative"]))
        for each in (report.validation or {}).get("segments", ())
        if each["name"] in places
    ]
    draw_plot(body, "Error of each segment by itself, as a share of its peak", labels, {"after": errors})
    nodes = {each["node"]: place for place, each in enumerate(report.layers)}
    noise = [
        Point(nodes[each["node"]], 10 ** (-float(each["decibels"]) / 20))
        for each in (report.quantization or {}).get("layers", ())
        if each["node"] in nodes
    ]
    draw_plot(
        body, "Noise that quantizing adds in each layer, as a share of its signal", labels, {"after": noise}
    )
    for key, title in (("multiplications", "Multiplications"), ("moved_bytes", "Bytes moved")):
        series = {
            side: [Point(place, each[side][key]) for place, each in enumerate(report.layers)]
            for side in ("before", "after")
        }
        draw_plot(body, title, labels, series)


def _expansions(body: Element, report: ReportData) -> None:
    if report.expansions:
        add(body, "h2", "What grew most")
    for number, each in enumerate(report.expansions):
        section = folded(
            add(body, "section"),
            f"{each['op']} {each['node']} became {each['ops']} op{'' if each['ops'] == 1 else 's'}",
            number < 2,
        )
        sides = add(section, "div", class_="sides")
        for side in ("before", "after"):
            figure = add(sides, "figure")
            shown = sum(box["own"] for box in each[side])
            add(
                figure,
                "figcaption",
                side if side == "before" or shown == each["ops"] else f"after: the first {shown} ops",
            )
            draw_graph(figure, each[side], side)
        _rules(add(sides, "div", class_="rules"), report, each["rules"])


def _rules(parent: Element, report: ReportData, names: Iterable[str]) -> None:
    terms = add(parent, "dl")
    for name in names:
        add(terms, "dt", name)
        add(terms, "dd", report.rules.get(name, ""))


def _findings(body: Element, report: ReportData) -> None:
    if validation := report.validation:
        add_list(body, "Set aside", validation["set_aside"])
        add_list(
            body,
            "Largest errors",
            [f"{o['name']}: {float(o['absolute']):.2g}" for o in validation["outputs"]],
        )
    if found := report.quantization:
        add_list(body, "Signal to noise", text.noise_lines(found))
        add_list(body, "Noisiest layers, each by itself", text.layer_noise_lines(found))
    add_list(body, "Nodes that no quantizer may touch", text.spared_lines(report))
    add_list(body, "Bounded sizes", text.size_lines(report))


def _details(body: Element, report: ReportData) -> None:
    add(body, "h2", "Details")
    codes = sorted({*report.before.ops, *report.after.ops})
    counts = [(code, report.before.ops.get(code, 0), report.after.ops.get(code, 0)) for code in codes]
    add_table(folded(body, "Ops by type"), [("op", "before", "after"), *counts])
    _rules(folded(body, f"What each rule does ({len(report.rules)})"), report, sorted(report.rules))
    if report.passes:
        add(folded(body, "Passes"), "pre", text.timings(report))
    traced = [
        (each["node"], each["op"], each["source"], " → ".join(each["rules"])) for each in report.provenance
    ]
    add_table(
        folded(body, f"Where each new node comes from ({len(traced)})"),
        [("node", "op", "source node", "rules"), *traced],
    )


def as_page(report: ReportData) -> str:
    root = Element("html", lang="en")
    head, body = add(root, "head"), add(root, "body")
    title = f"onnxlower report: {report.model}" if report.model else "onnxlower report"
    _head(head, title)
    add(body, "h1", title)
    _verdict(body, report)
    if report.command:
        add(body, "pre", report.command, class_="command")
    add(
        body,
        "p",
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        class_="versions",
    )
    add_table(body, text.summary_rows(report))
    _findings(body, report)
    add_list(body, "Grew most", text.growth_lines(report))
    add_list(
        body,
        "Relies on",
        [f"{assumption}, in {', '.join(rules)}" for assumption, rules in report.assumptions.items()],
    )
    if report.rounding:
        _rules(
            folded(body, f"Rules that may change rounding ({len(report.rounding)})"), report, report.rounding
        )
    for topic in dict.fromkeys(note["topic"] for note in report.notes):
        add_list(
            body,
            text.NOTE_TITLES.get(topic, topic),
            [note["text"] for note in report.notes if note["topic"] == topic],
        )
    add_list(body, "Edge adapters to apply", list(text.io_lines(report.io)) if report.io else [])
    add_list(body, "Shapes stop being static at", report.dynamic)
    for each in report.denied:
        details = folded(body, f"Denied {text.denial_line(each)}")
        for part in filter(None, (each["lines"], each["model"], each["reproducer"])):
            add(details, "pre", part)
    if report.illegal:
        _leftovers(body, report)
    if report.pieces and report.illegal:
        rows = [
            ("target" if p["on_target"] else "host", p["nodes"], ", ".join(p["cut_by"]))
            for p in report.pieces
        ]
        add_table(folded(body, text.pieces_line(report)), [("runs on", "nodes", "cut by"), *rows])
    _expansions(body, report)
    _along_the_layers(body, report)
    _details(body, report)
    return "<!doctype html>\n" + tostring(root, encoding="unicode", method="html")
