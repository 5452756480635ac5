"""What the rules for attention share. Heads are on the second of four axes throughout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxlower.ir import Op, Value, product, require, static

from ...engine import Builder
from .. import bounded
from ..facts import counted
from ..tables import with_axis


def by_heads(b: Builder, x: Value, heads: int) -> Value:
    if x.rank == 4:
        return x
    batch, length, packed = x.shape
    return b.transpose(b.reshape(x, (batch, length, heads, static([packed])[0] // heads)), (0, 2, 1, 3))


def heads_joined(b: Builder, x: Value) -> Value:
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def rotated(b: Builder, x: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """x cos + partner sin. The tables broadcast to x, but have one column for each pair."""
    width, half = static([x.shape[3], cosines.shape[3]])
    require(0 < 2 * half <= width, "its tables do not fit its heads")
    turning, outer = b.slice(x, 3, 0, 2 * half), x.shape[:3]
    if interleaved:
        pairs = b.reshape(turning, (*outer, half, 2))
        partners = b.reshape(b.concat(b.split(pairs, 4, [1, 1])[::-1], 4), turning.shape)
        tables = [
            b.concat([with_axis(b, each, 4) for each in pair], 4)
            for pair in ((cosines, cosines), (b.op("Neg", sines), sines))
        ]
        cosines, sines = (b.reshape(each, (*each.shape[:3], 2 * half)) for each in tables)
    else:
        partners = b.concat(b.split(turning, 3, [half, half])[::-1], 3)
        cosines, sines = b.concat([cosines, cosines], 3), b.concat([b.op("Neg", sines), sines], 3)
    turned = b.add(b.mul(turning, cosines), b.mul(partners, sines))
    return turned if 2 * half == width else b.concat([turned, b.slice(x, 3, 2 * half, width)], 3)


def angles(b: Builder, tables: Sequence[Value], places: Value) -> list[Value]:
    """The rows of the cosines and sines for (batch, length) positions."""
    return [with_axis(b, b.op("Gather", table, places), 1) for table in tables]


def counting_from(b: Builder, starts: Value, length: int, most: int) -> Value:
    """(batch, length): each start, and the positions after it."""
    return counted(b, b.add(b.reshape(starts, (product(starts.shape), 1)), bounded.arange(length)), 0, most)


def attention_scores(b: Builder, op: Op, queries: Value, keys: Value) -> Value:
    """Heads that share their keys become rows of one product, so that no key is repeated."""
    batch, heads, length, width = queries.shape
    shared = static(keys.shape[1:2])[0]
    scaled = b.mul(queries, op.attr("scale") or 1 / math.sqrt(static([width])[0]))
    rows = b.reshape(scaled, (batch, shared, static([heads])[0] // shared * length, width))
    return b.reshape(
        b.op("MatMul", rows, b.transpose(keys, (0, 1, 3, 2))), (batch, heads, length, keys.shape[2])
    )


def weighed_values(b: Builder, weights: Value, values: Value) -> Value:
    (batch, heads, length, total), shared = weights.shape, static(values.shape[1:2])[0]
    rows = b.reshape(weights, (batch, shared, static([heads])[0] // shared * length, total))
    return heads_joined(b, b.reshape(b.op("MatMul", rows, values), (batch, heads, length, values.shape[3])))
