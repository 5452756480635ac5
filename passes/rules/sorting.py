"""The first few of each row in descending order, by a bitonic network that drops the losers as it goes."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnxlower.ir import DType, Value, static

from ..engine import Builder
from . import bounded
from .facts import choice, counted
from .tables import require_table

_SHORT = 4096


class Entries(NamedTuple):
    """Rows of keys. Of equal keys, the one with the lower turn comes first."""

    keys: Value
    turns: Value


def iota(b: Builder, length: int, dtype: DType) -> Value:
    """0 to length - 1. A long one is the sum of two short ones, which keeps it out of the file."""
    if length <= _SHORT:
        return b.constant(bounded.arange(length), dtype)
    width = math.isqrt(length)
    require_table(width)
    starts = b.constant(bounded.arange(-(-length // width))[:, None] * width, dtype)
    grid = b.add(starts, bounded.arange(width))
    return counted(b, b.slice(b.reshape(grid, (math.prod(static(grid.shape)),)), 0, 0, length), 0, length - 1)


def _padded(b: Builder, rows: Entries, multiple: int, last: tuple[float, int]) -> Entries:
    if not (missing := -static(rows.keys.shape[1:])[0] % multiple):
        return rows
    keys, turns = (
        b.op("Pad", x, pads=[0, 0, 0, missing], value=fill) for x, fill in zip(rows, last, strict=True)
    )
    return Entries(keys, turns)


def _exchanged(b: Builder, rows: Entries, distance: int, run: int | None) -> Entries:
    """Order each pair at this distance. Runs of that length go down and up in turn. Without one, only the winners stay."""
    count, length = rows.keys.shape[0], static(rows.keys.shape[1:])[0]
    pairs = length // (2 * distance)
    first, second = (
        Entries(*side)
        for side in zip(
            *(b.split(b.reshape(x, (count, pairs, 2 * distance)), 2, [distance] * 2) for x in rows),
            strict=True,
        )
    )
    by_key = choice(b, b.op("Less", second.keys, first.keys), 1, -1, rows.turns.dtype)
    lead = b.op("Where", b.op("Equal", first.keys, second.keys), b.sub(second.turns, first.turns), by_key)
    if run and run < length:
        by_runs = b.reshape(lead, (count, length // (2 * run), run))
        lead = b.reshape(b.mul(by_runs, 1 - 2 * (bounded.arange(run) >= run // 2)), lead.shape)
    stays = b.op("Less", 0, lead)

    def ordered(one: Value, other: Value) -> Value:
        winners = b.op("Where", stays, one, other)
        if run is None:
            return b.reshape(winners, (count, length // 2))
        return b.reshape(b.concat([winners, b.op("Where", stays, other, one)], 2), (count, length))

    return Entries(ordered(first.keys, second.keys), ordered(first.turns, second.turns))


def _merged(b: Builder, rows: Entries, run: int, last: tuple[float, int]) -> Entries:
    """Sort each bitonic run."""
    if rows.keys.shape[1] != run:
        rows = _padded(b, rows, 2 * run, last)
    for power in reversed(range(run.bit_length() - 1)):
        rows = _exchanged(b, rows, 1 << power, run)
    return rows


def first_in_order(b: Builder, rows: Entries, count: int, last_turn: int) -> Entries:
    """The `count` greatest of each row. No turn reaches `last_turn`. The work grows as length log^2(count)."""
    block, last = 1 << (count - 1).bit_length(), (b.range(rows.keys).low, last_turn)
    require_table(block)
    rows = _padded(b, Entries(rows.keys, b.expand(rows.turns, rows.keys.shape)), block, last)
    for power in range(block.bit_length()):
        rows = _merged(b, rows, 1 << power, last)
    while rows.keys.shape[1] != block:  # the winners of two opposite runs are bitonic again
        rows = _merged(b, _exchanged(b, rows, block, None), block, last)
    return Entries(b.slice(rows.keys, 1, 0, count), b.slice(rows.turns, 1, 0, count))
