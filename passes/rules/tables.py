"""Constant tables of positions, and how large they may be."""

from __future__ import annotations

from onnxlower.ir import INT32, INT64, Array, Declined, Value

from ..engine import Builder

MAX_TABLE = 1 << 22


def index_table(b: Builder, positions: Array) -> Value:
    if positions.size > MAX_TABLE:
        raise Declined(f"it needs a table of more than {MAX_TABLE:,} positions")
    return b.constant(positions, INT32 if positions.max(initial=0) <= INT32.bounds[1] else INT64)
