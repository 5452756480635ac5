"""How much noise quantization adds: to each output, and in each layer by itself."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend import Feed, execute, get_executor, opened, source_node
from ..ir import Graph, Module, Op, Segment, Value, is_float, with_outputs

_FEEDS_FOR_LAYERS = 4


@dataclass
class _Powers:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, want: Any, got: Any) -> None:
        if np.shape(want) != np.shape(got):
            self.noise = math.inf
            return
        exact = np.asarray(want, np.float64)
        finite = np.isfinite(exact)
        self.signal += float(np.sum(exact[finite] ** 2))
        self.noise += float(np.sum(np.nan_to_num((got - exact)[finite], nan=math.inf) ** 2))

    @property
    def ratio(self) -> float:
        """Of the noise to the signal."""
        return self.noise / self.signal if self.signal else math.inf if self.noise else 0.0

    @property
    def decibels(self) -> float:
        return round(-10 * math.log10(self.ratio), 1) if self.ratio else math.inf


def output_noise(exact: Module, quantized: Module, feeds: Sequence[Feed]) -> list[dict[str, Any]]:
    """For floats the signal-to-noise ratio, and for the rest the share of elements that stay the same."""
    ports = exact.graph.ports
    powers, same = [_Powers() for _ in ports], [list[float]() for _ in ports]
    with ExitStack() as stack:
        mine, theirs = (opened(each, get_executor("onnxruntime"), stack) for each in (exact, quantized))
        for feed in feeds:
            for slot, (want, got) in enumerate(zip(mine(feed), theirs(feed), strict=True)):
                if is_float(exact.graph.outputs[slot]):
                    powers[slot].add(want, got)
                else:
                    same[slot].append(float(np.mean(want == got)) if np.shape(want) == np.shape(got) else 0.0)
    return [
        {"name": port.name} | ({"same": float(np.mean(shares))} if shares else {"decibels": each.decibels})
        for port, each, shares in zip(ports, powers, same, strict=True)
    ]


def layer_noise(exact: Module, quantized: Module, feeds: Sequence[Feed]) -> list[dict[str, Any]]:
    """Each layer runs between its own quantizers on the float model's values. Its `share` is of the sum of these ratios."""
    twins = {op.name: op for op in exact.graph.ops}
    layers = {
        twins[op.name]: each
        for op in quantized.graph.ops
        if op.name in twins
        for each in _layer(quantized, op, twins[op.name])
    }
    if not layers:
        return []
    kept = {op.name for op in quantized.graph.ops}
    ends = {op: _end_of(exact.graph, op, kept) for op in layers}
    values = tuple(dict.fromkeys(v for op in layers for v in (*op.operands, ends[op]) if v.tensor is None))
    powers = {op: _Powers() for op in layers}
    with ExitStack() as stack:
        run = opened(with_outputs(exact, values), get_executor("onnxruntime"), stack)
        for feed in feeds[:_FEEDS_FOR_LAYERS]:
            known = dict(zip(values, run(feed), strict=True))
            for op, segment in layers.items():
                got = execute(segment.module, segment.feed(known))
                powers[op].add(known[ends[op]], got[0])
    total = sum(each.ratio for each in powers.values() if math.isfinite(each.ratio)) or 1
    return [
        {
            "node": source_node(op),
            "op": op.code,
            "decibels": each.decibels,
            "share": round(min(each.ratio / total, 1), 4),
        }
        for op, each in sorted(powers.items(), key=lambda pair: -pair[1].ratio)
    ]


def _end_of(graph: Graph, op: Op, kept: Collection[str]) -> Value:
    """A Relu or Clip after it may have become the range of its quantizer."""
    gone = [use.op for use in graph.uses(op.output) if use.op and use.op.name not in kept]
    return gone[0].output if gone else op.output


def _layer(module: Module, op: Op, twin: Op) -> Iterator[Segment]:
    """The op with the quantizers on both sides, keyed by the float model's values. Nothing, if it has none."""
    graph = module.graph
    before = [_quantizers_before(graph, value) for value in op.operands]
    if not any(before) or len(op.operands) != len(twin.operands) or not is_float(twin.output):
        return
    after = _quantizers_after(graph, op.output)
    starts = [chain[0].input if chain else value for chain, value in zip(before, op.operands, strict=True)]
    reads = {start: own for start, own in zip(starts, twin.operands, strict=True) if start.tensor is None}
    ops = list(dict.fromkeys([*(each for chain in before for each in chain), op, *after]))
    if all(own.tensor is None for own in reads.values()):
        cut = Segment.cut(module, ops, reads, [ops[-1].output])
        yield Segment(cut.module, tuple(reads.values()), cut.makes)


def _quantizers_before(graph: Graph, value: Value) -> list[Op]:
    last = graph.producer(value)
    if last is None or last.code != "DequantizeLinear":
        return []
    first = graph.producer(last.input)
    return [first, last] if first and first.code == "QuantizeLinear" else [last]


def _quantizers_after(graph: Graph, value: Value) -> list[Op]:
    for first in (use.op for use in graph.uses(value) if use.op and use.op.code == "QuantizeLinear"):
        if last := next((use.op for use in graph.uses(first.output) if use.op), None):
            return [first, last]
    return []
