"""What all ops with a sliding window share: their forms, and cutting a tensor into windows and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Array, Declined, Op, Trait, Value, Window, integers, ops, require, static

from ..engine import Builder, rule
from . import bounded
from .facts import refuses_for
from .tables import gathered, require_table

# A larger table of positions is stored as one for each axis.
_MAX_MERGED_TABLE = 1 << 14
_SLIDING = ("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool")


@rule(*_SLIDING, mends=Cause.FORM)
def automatic_padding_spelt_out(op: Op, b: Builder) -> list[Value] | None:
    """With static sizes, `auto_pad` says the same as `pads`."""
    if op.attr("auto_pad") == "NOTSET":
        return None
    return b.like(op, *op.inputs, pads=ops.windows.window(op).pads, auto_pad=None)


def geometry(op: Op) -> tuple[tuple[int, ...], ...]:
    """Kernel, strides, dilations and pads."""
    found = ops.windows.window(op)
    return found.kernel, found.strides, found.dilations, found.pads


def with_padding(b: Builder, x: Value, pads: tuple[int, ...], fill: float = 0) -> Value:
    half = len(pads) // 2
    return b.op("Pad", x, pads=[0, 0, *pads[:half], 0, 0, *pads[half:]], value=fill) if any(pads) else x


def taps_of(found: Window, counts: Sequence[int]) -> list[Array]:
    """For each axis, the position that each tap (row) of each window (column) reads. It may be in the padding."""
    rows = zip(found.kernel, found.strides, found.dilations, found.before, counts, strict=True)
    for size, count in zip(found.kernel, counts, strict=True):
        require_table(size * count)
    return [
        bounded.arange(size)[:, None] * step + bounded.arange(count) * stride - pad
        for size, stride, step, pad, count in rows
    ]


def merged_positions(tables: Sequence[Array], space: Sequence[int]) -> Array:
    """(taps, windows) over all axes at once, as flat positions in `space`."""
    merged = bounded.zeros((1, 1), int)
    require_table(math.prod(each.size for each in tables))
    for table, size in zip(tables, space, strict=True):
        merged = (merged[:, None, :, None] * size + table[:, None]).reshape(len(merged) * len(table), -1)
    return merged


def patches(b: Builder, x: Value, tables: Sequence[Array]) -> Value:
    """(batch, channels, taps, windows), of positions that are all inside `x`."""
    (batch, channels), space, count = x.shape[:2], static(x.shape[2:]), len(tables)
    taps, windows = (math.prod(each.shape[side] for each in tables) for side in (0, 1))
    gathers = b.handler is None or b.handler.supported_dtypes("Gather", "data")
    if taps * windows <= _MAX_MERGED_TABLE and gathers:
        return gathered(
            b, b.reshape(x, (batch, channels, math.prod(space))), merged_positions(tables, space), 2
        )
    for axis in reversed(range(count)):
        x = gathered(b, x, tables[axis], 2 + axis)
    x = b.transpose(x, (0, 1, *range(2, 2 + 2 * count, 2), *range(3, 3 + 2 * count, 2)))
    return b.reshape(x, (batch, channels, taps, windows))


def sources_of(table: Array, size: int) -> Array:
    """For each position along an axis (column), the flat entries of the table that name it. -1 fills the rest."""
    flat = table.reshape(-1)
    entries = np.flatnonzero((flat >= 0) & (flat < size))
    entries = entries[np.argsort(flat[entries], kind="stable")]
    turns = bounded.arange(entries.size) - np.searchsorted(flat[entries], flat[entries])
    require_table((turns.max(initial=0) + 1) * size)
    sources = bounded.full((turns.max(initial=0) + 1, size), -1)
    sources[turns, flat[entries]] = entries
    return sources


def folded(b: Builder, columns: Value, found: Window, counts: Sequence[int], space: Sequence[int]) -> Value:
    """The inverse of `patches`, in which the taps that fall on one position are summed."""
    (batch, channels), count = columns.shape[:2], len(space)
    x = b.reshape(columns, (batch * channels, *found.kernel, *counts))
    tiles = found.strides == found.kernel and found.reach == found.kernel and not any(found.pads)
    if tiles and all(k * n == size for k, n, size in zip(found.kernel, counts, space, strict=True)):
        x = b.transpose(x, (0, *(axis for each in range(1, count + 1) for axis in (count + each, each))))
        return b.reshape(x, (batch, channels, *space))
    tables = taps_of(found, counts)
    x = b.transpose(x, (0, *(axis for each in range(1, count + 1) for axis in (each, count + each))))
    for axis, table in enumerate(tables):
        sources = sources_of(table, space[axis])
        x = b.reshape(
            x,
            (
                batch * channels * math.prod(space[:axis]),
                table.size,
                math.prod(t.size for t in tables[axis + 1 :]),
            ),
        )
        x = b.op("Pad", x, pads=[0, 0, 0, 0, 1, 0]) if sources.min() < 0 else x
        x = gathered(b, x, np.where(sources < 0, table.size, sources), 1)
        if len(sources) > 1:
            if x.dtype.is_float:
                b.rounds()
            x = b.reduce("ReduceSum", x, [1], keep=False)
    return b.reshape(x, (batch, channels, *space))


@rule("Col2Im(columns, ...)", mends=Cause, within=2)
def columns_folded_back(op: Op, columns: Value, b: Builder) -> Value:
    """Each pixel gathers the taps that fall on it. Where windows tile the image, that is a Transpose."""
    require(0 not in (*columns.shape, *op.output.shape), "the tensor is empty")
    found, space = ops.windows.as_written(op, integers(op, "block_shape")), static(op.output.shape[2:])
    counts = static(ops.windows.windowed(op, space, found))
    require(math.prod(counts) == columns.shape[2], "its columns are not as many as its windows")
    shape = (*op.output.shape[:2], math.prod(found.kernel), math.prod(counts))
    return folded(b, b.reshape(columns, shape), found, counts, space)


@rule(*_SLIDING, mends=Cause.FORM)
def padding_as_automatic(op: Op, b: Builder) -> list[Value] | None:
    """For a target that takes padding only by the name of a scheme."""
    found = ops.windows.window(op)
    if op.attr("auto_pad") != "NOTSET" or op.attr("ceil_mode") or not refuses_for(b, "auto_pad", "pads"):
        return None
    for scheme in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        with suppress(Declined):
            require(
                scheme == "VALID" or min(ops.windows.automatic_padding(op)) >= 0, "a runtime fails on that"
            )
            made = b.like(op, *op.inputs, pads=None, auto_pad=scheme)
            if (new := b.producer(made[0])) and ops.windows.window(new) == found:
                return made
    return None


@rule("Conv", "MaxPool", "AveragePool", mends=Cause.FORM, last_resort=True, within=2)
def strides_as_slice(op: Op, b: Builder) -> Value | None:
    """Compute every window, and keep some."""
    found = ops.windows.window(op)
    if (
        set(found.strides) == {1}
        or len(op.results) > 1
        or op.attr("ceil_mode")
        or not refuses_for(b, "strides")
    ):
        return None
    if not op.has(Trait.SELECTS):
        b.rounds()
    dense = b.like(op, *op.inputs, strides=None, pads=found.pads, auto_pad=None)[0]
    steps = zip(static(op.output.shape[2:]), found.strides, strict=True)
    return b.slices(dense, {axis: (0, (n - 1) * s + 1, s) for axis, (n, s) in enumerate(steps, 2) if s > 1})
