"""A report for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..ir import flag, printable
from .data import Leftover, ReportData, Summary

_SHOWN = 5
_GROUPS_SHOWN = 12
NOTE_TITLES = {
    "overruled": "The table was overruled",
    "nan-guard": "NaN guards removed",
    "saturated": "Constants saturated",
    "overflow": "May overflow in float16",
    "narrowed": "Precision reduced",
    "widened": "Weights that the target cannot take packed",
    "relied": "Its lowering relied on",
    "upgraded": "Upgraded",
    "tripped": "Rules that met an op which makes no sense",
    "pitfall": "Known pitfalls",
    "masks": "Masks made smaller",
    "carriers": "Before you quantize it",
    "advice": "It could be leaner",
    "dropped": "Dropped",
    "stayed": "Left as it was",
}


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def _count(count: float) -> str:
    return f"{count:,}" if count < 1e6 else f"{count:.3g}"


def growth_lines(report: ReportData) -> list[str]:
    columns = {"ops": _count, "multiplications": _count, "moved_bytes": _size, "largest_bytes": _size}
    return [
        f"{each['op']} {each['node']!r}: "
        + ", ".join(
            f"{key.removesuffix('_bytes')} {spell(each['before'][key])} -> {spell(each['after'][key])}"
            for key, spell in columns.items()
            if each["after"][key] > each["before"][key]
        )
        for each in report.grown
    ]


def size_lines(report: ReportData) -> list[str]:
    def line(size: Mapping[str, Any]) -> str:
        largest = f", in tensors of up to {_count(size['elements'])} elements" if size["elements"] else ""
        return f"{size['name']}: at most {size['bound']} ({size['basis']}){largest}"

    return [
        line(each)
        for each in sorted(report.sizes, key=lambda each: (each["basis"] == "proved", -each["elements"]))
    ]


def _counts(counts: Mapping[str, int]) -> str:
    return " ".join(f"{key}:{count}" for key, count in counts.items()) or "-"


def summary_rows(report: ReportData) -> list[tuple[str, ...]]:
    def column(title: str, summary: Summary) -> list[str]:
        ops = str(sum(summary.ops.values()))
        costs = (summary.multiplications, _count), (summary.moved_bytes, _size), (summary.peak_bytes, _size)
        return [
            title,
            ops,
            _counts(summary.ranks),
            _counts(summary.dtypes),
            _size(summary.weight_bytes),
            str(summary.opset),
            *("?" if each is None else spell(each) for each, spell in costs),
        ]

    sides = (
        [column("before", report.before), column("after", report.after)]
        if report.pipeline
        else [column("model", report.after)]
    )
    return list(
        zip(
            ["", "ops", "ranks", "dtypes", "weights", "opset", "multiplications", "moved", "peak memory"],
            *sides,
            strict=True,
        )
    )


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def by_cause(illegal: Sequence[Leftover]) -> list[list[Leftover]]:
    """The largest group first, but for the bridges, which only follow from others."""
    groups: dict[tuple[str, ...], list[Leftover]] = {}
    for each in illegal:
        key = ("",) if each.cause == "dynamic" else (each.op, each.reasons[0])
        groups.setdefault(key, []).append(each)
    return sorted(
        groups.values(),
        key=lambda group: (group[0].cause != "dynamic", group[0].op in ("Cast", "Reshape"), -len(group)),
    )


def headline(group: Sequence[Leftover], target: str | None) -> str:
    first = group[0]
    more = f" and {len(group) - 1} more are" if len(group) > 1 else " is"
    return f"{first.op} {first.node!r}{more} not legal on {target}: {first.reasons[0]}"


def verdict(report: ReportData) -> str:
    """What was checked, and on what."""
    count, asked, validation = len(report.illegal), report.asked, report.validation
    if not report.legal:
        return f"{report.target}: {count} node{'s are' if count > 1 else ' is'} not legal"
    pitfalls = (
        ", but see the known pitfalls" if any(note["topic"] == "pitfall" for note in report.notes) else ""
    )
    right = validation is not None and validation["outcome"] == "match"
    if asked and not right:
        return f"{report.target}: the table allows every node, but the result is not shown to be right on {asked['runtime']}"
    if asked and asked["to"] == "run":
        return f"{report.target}: it runs on {asked['runtime']}, and gives the right results there{pitfalls}"
    if asked:
        return f"{report.target}: {asked['runtime']} compiles all of it{pitfalls}. Its results were checked only in onnxruntime"
    basis = "" if report.target_checked else ", which is derived from documents"
    how = (
        f'; for the runtime, pip install ".[{report.runtime}]" or give --executor {report.runtime}@PYTHON'
        if report.runtime
        else ""
    )
    return f"{report.target}: every node is legal{pitfalls}. Only the table was asked{basis}{how}"


def remedy_line(report: ReportData) -> str:
    command, flags = report.command, [each for each in report.remedies if each != "drop --exact"]
    command = command if flags == report.remedies else command.replace(" --exact", "")
    lead = "With bounds that are narrow enough, this" if any("LO:HI" in each for each in flags) else "This"
    return f"{lead} succeeds: {' '.join([command, *flags])}"


def noise_lines(quantization: Mapping[str, Any]) -> list[str]:
    return [
        f"{each['name']!r}: "
        + (f"{each['same']:.1%} the same" if "same" in each else f"{each['decibels']} dB")
        for each in quantization["outputs"]
    ]


def layer_noise_lines(quantization: Mapping[str, Any]) -> list[str]:
    return [
        f"{each['op']} {each['node']!r}: {each['decibels']} dB, {each['share']:.0%} of the noise"
        for each in quantization["layers"]
    ]


def spared_lines(report: ReportData) -> list[str]:
    return [f"{each['node']!r}: {each['why']}" for each in report.spared]


def _quantization(report: ReportData) -> Iterator[str]:
    if found := report.quantization:
        yield f"quantized to {found['activations']}, with {found['weights']} weights, on {found['feeds']} feeds"
        yield from _some("Signal to noise", noise_lines(found))
        yield from _some("Noisiest layers, each by itself", layer_noise_lines(found))
    yield from _some("Left in float" if found else "A quantizer has to leave alone", spared_lines(report))


def pieces_line(report: ReportData) -> str:
    on_target = [piece["nodes"] for piece in report.pieces if piece["on_target"]]
    sizes = _first(list(map(str, on_target)), 12)
    return f"pieces: {len(on_target)} on {report.target} ({sizes or 'no'} nodes), {len(report.pieces) - len(on_target)} on the host"


def denial_line(denied: Mapping[str, str]) -> str:
    when = f" when {denied['when']}" if denied["when"] else ""
    return f"{denied['op']}{when}: {denied['result']} ({denied['message']})"


def io_lines(io: Mapping[str, Any]) -> Iterator[str]:
    for verb, side in (("feed", "inputs"), ("read", "outputs")):
        for entry in io[side]:
            steps = ", ".join(f"{name} to {item}" for step in entry["steps"] for name, item in step.items())
            yield f"{verb} {entry['name']!r}: {entry['from']!r}{', ' if steps else ''}{steps}"


def _some(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield f"{title}:"
        yield from (f"  {line}" for line in lines[:_SHOWN])
    if len(lines) > _SHOWN:
        yield f"  and {len(lines) - _SHOWN} more (see --report)"


def _declines(left: Leftover, verbose: bool) -> Iterator[str]:
    """Those with a hint are the ones that a flag can remove. Without any, the first says what is missing."""
    by_hint = {each["hint"]: each for each in reversed(left.declines) if each["hint"]}
    shown = (
        left.declines
        if verbose
        else [each for each in left.declines if each in by_hint.values()][:2] or left.declines[:1]
    )
    for each in shown:
        hint = "" if each["hint"] in ("", left.next_step) else f"; {each['hint']}"
        yield f"  {each['rule']} declined: {each['reason']}{hint}"
    if hidden := len(left.declines) - len(shown):
        yield f"  {hidden} more declined (--verbose)"


def _first(items: Sequence[str], count: int) -> str:
    return ", ".join(items if len(items) <= count else [*items[:count], "..."])


def _refusals(report: ReportData, verbose: bool) -> Iterator[str]:
    groups = by_cause(report.illegal)
    shown = len(groups) if verbose else _GROUPS_SHOWN
    for group in groups[:shown]:
        yield ""
        yield headline(group, report.target)
        yield from _declines(group[0], verbose)
        if len(group) > 1:
            yield f"  also: {_first([repr(each.node) for each in group[1:]], 3)}"
        yield f"  {group[0].next_step}"
    if len(groups) > shown:
        yield f"\nand {len(groups) - shown} more causes (--verbose)"
    if len(groups) > shown or any(len(group) > 4 for group in groups):
        yield "\n--report FILE.html or FILE.json lists every node"


def _denials(report: ReportData) -> Iterator[str]:
    for each in report.denied:
        yield f"denied {denial_line(each)}"
        if each["reproducer"]:
            yield f"  reproducer: {each['reproducer']}"
    if report.repaired_target:
        yield f"To keep these for the next model, give {flag('--target', report.repaired_target)}"
    elif report.denied:
        yield "To keep these, add to the target file:\n\n" + "\n".join(
            each["lines"] for each in report.denied
        )


def _lines(report: ReportData, verbose: bool) -> Iterator[str]:
    yield from table(summary_rows(report))
    yield from _some("Grew most", growth_lines(report))
    yield from _some("Bounded sizes", size_lines(report))
    if report.assumptions:
        yield f"relies on: {', '.join(report.assumptions)}"
    if report.rounding:
        yield f"rounding may differ through: {', '.join(report.rounding)}"
    for topic in dict.fromkeys(note["topic"] for note in report.notes):
        yield from _some(
            NOTE_TITLES.get(topic, topic), [note["text"] for note in report.notes if note["topic"] == topic]
        )
    if report.io:
        yield from _some("The edge adapters are yours to apply", list(io_lines(report.io)))
    yield from _denials(report)
    yield from _quantization(report)
    yield from _refusals(report, verbose)
    yield from _some("Shapes stop being static at", report.dynamic)
    if report.pieces and not report.legal:
        yield pieces_line(report)
        yield from _some(
            "cut by", [", ".join(piece["cut_by"][:4]) for piece in report.pieces if piece["cut_by"]]
        )
    if report.validation:
        yield from _some("Set aside", report.validation["set_aside"])
        yield from _some(
            "Largest errors",
            [f"{o['name']!r}: {float(o['absolute']):.2g}" for o in report.validation["outputs"]],
        )
        yield f"validation{' before quantizing' if report.quantization else ''}: {report.validation['summary']}"
    if report.target:
        yield verdict(report)


def as_text(report: ReportData, verbose: bool) -> str:
    return printable("\n".join(_lines(report, verbose)))


def timings(report: ReportData) -> str:
    rows = [("pass", "seconds", "ops", "rules fired")]
    for each in report.passes:
        fired = dict(sorted(each["fired"].items(), key=lambda pair: -pair[1]))
        rows.append(
            (
                each["name"],
                f"{each['seconds']:.3f}",
                f"{each['ops_before']} -> {each['ops_after']}",
                _counts(fired),
            )
        )
    return "\n".join(table(rows))
