"""The IR as text for people."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Callable, Iterator

from .dtypes import DType
from .graph import Graph, Op, Value, Verbatim

Annotation = Callable[[Value], str]


def printable(text: str) -> str:
    """Text from a model, with control characters spelt out so that no terminal obeys them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def format_graph(graph: Graph, annotate: Annotation | None = None) -> str:
    """One line for each op. `annotate` adds a comment about each value that is defined."""
    lines = _Printer(annotate).graph(graph, "graph", "")
    return "\n".join(line if line.isprintable() else printable(line) for line in lines)


def format_html(title: str, counts: Counter[str], text: str) -> str:
    """A summary for notebooks, with the start of the listing folded away."""
    ops = ", ".join(f"{code} {count}" for code, count in counts.most_common())
    lines = text.splitlines()
    listing = "\n".join(lines[:500] + ([f"... {len(lines) - 500} more lines"] if len(lines) > 500 else []))
    return (
        f"<details><summary><b>{html.escape(title.strip('<>'))}</b><br>{html.escape(ops)}</summary>"
        f"<pre>{html.escape(listing)}</pre></details>"
    )


class _Printer:
    def __init__(self, annotate: Annotation | None) -> None:
        self.annotate = annotate
        self.names: dict[Value, str] = {}
        self.seen: Counter[str] = Counter()

    def name(self, value: Value | None) -> str:
        if value is None:
            return "_"
        if value.tensor is not None and value.tensor.size <= 8:
            return f"{value.dtype}({value.tensor.array().tolist()})"
        if value not in self.names:
            self.seen[value.name] += 1
            repeat = self.seen[value.name]
            self.names[value] = f"%{value.name}" + (f"#{repeat}" if repeat > 1 else "")
        return self.names[value] + (f":{value.type}" if value.tensor else "")

    def typed(self, value: Value | None) -> str:
        return f"{self.name(value)}: {value.type or '?'}" if value else "_"

    def comment(self, values: list[Value]) -> str:
        notes = "; ".join(map(self.annotate, values)) if self.annotate else ""
        return f"  # {notes}" if notes else ""

    def graph(self, graph: Graph, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title} {graph.name} {{"
        for value in graph.inputs:
            default = f" = {graph.defaults[value]}" if value in graph.defaults else ""
            yield f"{indent}  input {self.typed(value)}{default}{self.comment([value])}"
        for op in graph.ops:
            yield from self.op(op, indent + "  ")
        for port, value in zip(graph.ports, graph.outputs, strict=True):
            yield f"{indent}  output {port.name} = {self.name(value)}"
        yield f"{indent}}}"

    def op(self, op: Op, indent: str) -> Iterator[str]:
        parts = [self.name(value) for value in op.inputs]
        nested = []
        for name, item in op.attrs.items():
            items = item if isinstance(item, tuple) else (item,)
            if isinstance(items[0], Graph):
                nested += [(name, each) for each in items]
            elif name == "to" and op.kind.standard:
                parts.append(f"to={DType(item)}")
            else:
                shown = list(item) if isinstance(item, tuple) else item
                parts.append(f"{name}={'...' if isinstance(item, Verbatim) else repr(shown)}")
        results = ", ".join(map(self.typed, op.outputs))
        yield f"{indent}{results} = {op.code}({', '.join(parts)}){self.comment(op.results)}"
        for name, graph in nested:
            yield from self.graph(graph, name, indent + "  ")
