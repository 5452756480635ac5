"""Ops that read an image at positions that are known only at run time, as gathers and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import INT32, Array, Declined, Dim, Op, Range, Value, ops, product, require, static

from ..engine import Builder, rule
from . import bounded
from .convolutions import weighed
from .facts import as_position, counted, flag
from .indexing import valid_positions
from .powers import polynomial
from .precision import widened
from .tables import along, moved, require_room, require_table, with_axis
from .windows import merged_positions, taps_of, with_padding

# Beyond this, float32 has no fraction left to tell where in a reflected image a position is.
_FAR = 1 << 22
_CUBIC_A = -0.75
MAX_SAMPLES_PER_BIN = 64


class _Taps(NamedTuple):
    """The pixels along one axis that some samples read, and their weights. The first axis lists the taps."""

    places: Value
    weights: Value | None


def _by_tap(items: Any, like: Value) -> Array:
    return along(items, 0, like.rank + 1)


def _interpolating(b: Builder, x: Value, mode: str, low: int, high: int) -> _Taps:
    """Positions beyond the bounds are moved onto them, so the caller has to treat all such pixels alike."""
    x = b.op("Clip", x, min=low, max=high)
    if mode == "nearest":
        return _Taps(with_axis(b, as_position(b, b.op("Round", x), low, high), 0), None)
    below = b.op("Floor", x)
    t, offsets = b.sub(x, below), bounded.arange(-1, 3) if mode == "cubic" else bounded.arange(2)
    t = b.vouch(t, Range(0, 1, may_be_nan=b.range(x).may_be_nan))
    if mode == "cubic":
        a = _CUBIC_A  # each row has one power of t, for the four taps
        rows: list[list[float]] = [
            [0, 1, 0, 0],
            [a, 0, -a, 0],
            [-2 * a, -a - 3, 2 * a + 3, a],
            [a, a + 2, -a - 2, -a],
        ]
    else:
        rows = [[1, 0], [-1, 1]]
    weights = polynomial(b, t, [_by_tap(row, t) for row in rows])
    return _Taps(b.add(as_position(b, below, low, high), _by_tap(offsets, x)), weights)


def _clamped(b: Builder, taps: _Taps, size: int, border: int = 0) -> _Taps:
    """For an image that has a border of so many zeros."""
    places = b.add(taps.places, border) if border else taps.places
    return taps._replace(places=b.op("Clip", places, min=0, max=size - 1 + 2 * border))


def _reflected(b: Builder, taps: _Taps, size: int, at_centres: bool) -> _Taps:
    period = max(2 * (size - at_centres), 1)
    turn = b.op("Mod", taps.places, period)
    return taps._replace(
        places=counted(b, b.op("Min", turn, b.sub(period - (not at_centres), turn)), 0, size - 1)
    )


def _weighed_taps(b: Builder, image: Value, items: Value, axes: Sequence[_Taps]) -> Value:
    """(taps, samples..., channels): the pixels of these items of the batch, each times its weight."""
    (batch, channels, *space), places, weights = static(image.shape), with_axis(b, items, 0), None
    require(0 < batch * math.prod(space) <= INT32.bounds[1], "the image is empty, or too large")

    def crossed(combine: Callable[[Value, Value], Value], earlier: Value, later: Value) -> Value:
        both = combine(with_axis(b, earlier, 1), with_axis(b, later, 0))
        return b.reshape(both, (product(both.shape[:2]), *both.shape[2:]))

    for size, taps in zip(space, axes, strict=True):
        places = crossed(b.add, b.mul(places, size), taps.places)
        weights = crossed(b.mul, weights, taps.weights) if weights and taps.weights else taps.weights
    rows = b.reshape(moved(b, image, 1, -1), (batch * math.prod(space), channels))
    pixels = b.op("Gather", rows, places)
    return b.mul(pixels, b.cast(with_axis(b, weights, -1), pixels.dtype)) if weights else pixels


def _sampled(b: Builder, image: Value, items: Value, axes: Sequence[_Taps]) -> Value:
    """(samples..., channels)."""
    terms = _weighed_taps(b, image, items, axes)
    return (
        b.reshape(terms, terms.shape[1:])
        if terms.shape[0] == 1
        else b.reduce("ReduceSum", terms, [0], keep=False)
    )


def _each_item(b: Builder, count: Dim, rank: int) -> Value:
    return b.constant(along(bounded.arange(static([count])[0]), 0, rank), INT32)


def _precise(b: Builder, positions: Value, image: Value) -> Value:
    """A backend that has nothing but half precision has rounded the positions itself, but must tell pixels apart."""
    wide, extent = widened(b, positions), max(static(image.shape[2:]), default=0)
    fine = wide.dtype.bits >= 32 and 2 * extent <= b.precision(wide).exact_bounds[1]
    require(fine, "half precision is too coarse for positions")
    return wide


def _with_border(b: Builder, image: Value) -> Value:
    return with_padding(b, image, (1,) * 2 * (image.rank - 2))


@rule(
    "GridSample(image, grid, mode=mode, padding_mode=outside, align_corners=aligned)",
    mends=Cause,
    last_resort=True,
    rounds=True,
    within=8,
)
def grid_sample_as_gather(
    op: Op, image: Value, grid: Value, mode: str, outside: str, aligned: int, b: Builder
) -> Value:
    """Gather the pixels around each position, and sum them by their weights."""
    mode = mode.removeprefix("bi")
    require(image.dtype.is_float or mode == "nearest", "runtimes differ in how they round between integers")
    batch, _, *space = static(image.shape)
    points, axes = b.reshape(_precise(b, grid, image), (batch, product(grid.shape[1:-1]), len(space))), []
    for column, size in zip(reversed(range(len(space))), space, strict=True):
        unit = b.add(b.reshape(b.slice(points, 2, column, column + 1), points.shape[:2]), 1)
        x = b.mul(unit, (size - 1) / 2) if aligned else b.sub(b.mul(unit, size / 2), 0.5)
        if outside == "reflection":
            axes.append(_reflected(b, _interpolating(b, x, mode, -_FAR, _FAR), size, bool(aligned)))
        else:
            axes.append(_clamped(b, _interpolating(b, x, mode, -3, size + 2), size, outside == "zeros"))
    source = _with_border(b, image) if outside == "zeros" else image
    return b.reshape(
        b.transpose(_sampled(b, source, _each_item(b, batch, 2), axes), (0, 2, 1)), op.output.shape
    )


@rule("AffineGrid(theta, _, align_corners=aligned)", mends=Cause, rounds=True, within=4)
def affine_grid_as_sums(op: Op, theta: Value, aligned: int, b: Builder) -> Value:
    """The translation, plus each column of the matrix times the coordinates along its axis."""
    batch, *space, count = static(op.output.shape)
    require(min(space) > aligned, "an axis is empty, or has no two corners to align")
    columns = [b.reshape(each, (batch, *[1] * count, count)) for each in b.split(theta, 2, [1] * (count + 1))]
    total = columns[-1]
    for axis, size in enumerate(space, 1):
        require_table(size)
        steps = np.linspace(-1, 1, size) * (1 if aligned else 1 - 1 / size)
        total = b.add(total, b.mul(columns[count - axis], along(steps, axis, count + 2)))
    return total


@rule("DeformConv(x, _, offsets, optional(bias), optional(mask))", mends=Cause, rounds=True, within=8)
def deformed_conv_as_sampling(
    op: Op, x: Value, offsets: Value, bias: Value | None, mask: Value | None, b: Builder
) -> Value:
    """Sample the image at each tap of each window, with zeros outside it, and multiply by the weights."""
    found, groups, (batch, channels, *space) = (
        ops.windows.window(op),
        op.attr("offset_group"),
        static(x.shape),
    )
    counts, taps = static(op.output.shape[2:]), math.prod(found.kernel)
    shape = (batch * groups, taps, math.prod(counts))
    shifts, axes = b.reshape(_precise(b, offsets, x), (*shape[:2], len(space), shape[2])), []
    tables = taps_of(found, counts)
    for axis, size in enumerate(space):
        plain = merged_positions([each * (i == axis) for i, each in enumerate(tables)], [1] * len(space))
        positions = b.add(b.reshape(b.slice(shifts, 2, axis, axis + 1), shape), plain)
        axes.append(_clamped(b, _interpolating(b, positions, "linear", -2, size + 1), size, border=1))
    image = _with_border(b, b.reshape(x, (batch * groups, channels // groups, *space)))
    samples = _sampled(b, image, _each_item(b, batch * groups, 3), axes)
    samples = b.mul(samples, b.reshape(mask, (*shape, 1))) if mask else samples
    return weighed(b, op, op.operands[1], moved(b, samples, -1, 1), bias)


class _Bins(NamedTuple):
    taps: _Taps  # (2, regions, samples along the axis)
    counts: Value  # (regions, 1): of samples in each bin


def _needs_border(b: Builder, image: Value) -> bool:
    """A weight of 0 does not hide an infinity, so such samples read a pixel of 0 that is added at the end."""
    return not b.range(image).finite


def _bins(b: Builder, op: Op, start: Value, end: Value, size: int, count: int) -> _Bins:
    """The samples of a RoiAlign along one axis. One outside the image, or beyond its bin's number, has no weight."""
    length = b.sub(end, start)
    length = length if op.attr("coordinate_transformation_mode") == "half_pixel" else b.op("Max", length, 1)
    width, most = b.div(length, count), op.attr("sampling_ratio")
    samples = b.constant([[most]], start.dtype)
    if adapts := most <= 0:
        samples = b.op("Ceil", width)
        if not (found := b.range(samples)).high <= MAX_SAMPLES_PER_BIN:
            raise Declined(
                f"a bin may have more than {MAX_SAMPLES_PER_BIN} samples along an axis", b.range_hint(width)
            )
        most = max(int(found.high), 1)
    bins, turns = np.indices((count, most)).reshape(2, -1)
    divisor = b.op("Max", samples, 1)
    x = b.add(b.add(start, b.mul(width, bins)), b.div(b.mul(width, turns + 0.5), divisor))
    used = flag(b, "Equal", x, b.op("Clip", x, min=-1, max=size), x.dtype)
    used = b.mul(used, flag(b, "Less", turns, samples, x.dtype)) if adapts else used
    taps = _clamped(b, _interpolating(b, x, "linear", 0, size - 1), size)
    places = taps.places
    if _needs_border(b, op.input):
        places = counted(b, b.add(b.mul(b.sub(places, size), b.cast(used, INT32)), size), 0, size)
    return _Bins(_Taps(places, b.mul(taps.weights, used)), divisor)


@rule("RoiAlign(image, boxes, items, mode=mode, spatial_scale=scale)", mends=Cause, rounds=True, within=8)
def roi_align_as_sampling(
    op: Op, image: Value, boxes: Value, items: Value, mode: str, scale: float, b: Builder
) -> Value:
    """Sample a grid in each bin of each box, and reduce it."""
    regions, channels, *counts = static(op.output.shape)
    require(
        regions and (mode == "avg" or op.attr("sampling_ratio") > 0),
        "it has no box, or a maximum over a varying number",
    )
    corners = b.mul(_precise(b, boxes, image), scale)
    corners = b.sub(corners, 0.5) if op.attr("coordinate_transformation_mode") == "half_pixel" else corners
    left, top, right, bottom = b.split(corners, 1, [1] * 4)
    sizes = static(image.shape[2:])
    rows, columns = (
        _bins(b, op, *each) for each in zip((top, left), (bottom, right), sizes, counts, strict=True)
    )
    axes = [
        _Taps(*(with_axis(b, v, place) for v in each.taps if v)) for each, place in ((rows, 3), (columns, 2))
    ]
    chosen = b.reshape(valid_positions(b, items, static(image.shape[:1])[0]), (regions, 1, 1))
    source = with_padding(b, image, (0, 0, 1, 1)) if _needs_border(b, image) else image
    terms = _weighed_taps(b, source, chosen, axes)
    high, wide = (size // count for size, count in zip(static(terms.shape[2:4]), counts, strict=True))
    # the maximum is one of weighted pixels, as runtimes have it
    code = "ReduceSum" if mode == "avg" else "ReduceMax"
    grids = b.reshape(b.reduce(code, terms, [0]), (regions, counts[0], high, counts[1], wide, channels))
    pooled = b.reduce(code, grids, [2, 4], keep=False)
    if mode == "avg":
        taken = b.cast(b.mul(rows.counts, columns.counts), image.dtype)
        pooled = b.div(pooled, b.reshape(taken, (taken.shape[0], 1, 1, 1)))
    return moved(b, pooled, -1, 1)


@rule("MaxRoiPool(image, boxes, spatial_scale=scale)", mends=Cause)
def roi_pool_as_masks(op: Op, image: Value, boxes: Value, scale: float, b: Builder) -> Value:
    """For each axis, mask what is outside each bin and take the maximum. An empty bin gives 0."""
    (regions, channels, *counts), (batch, _, *space) = static(op.output.shape), static(image.shape)
    require_room(regions, channels, *space, max(counts))
    boxes = _precise(b, boxes, image)
    scaled = b.mul(b.slice(boxes, 1, 1, 5), scale)
    below = b.op("Floor", size := b.op("Abs", scaled))  # to add a half first would round
    nearest = b.add(below, b.op("Floor", b.mul(b.sub(size, below), 2)))
    corners = b.split(b.mul(b.op("Sign", scaled), nearest), 1, [1] * 4)
    x = b.op(
        "Gather",
        image,
        as_position(b, b.op("Floor", b.reshape(b.slice(boxes, 1, 0, 1), (regions,))), 0, batch - 1),
    )
    filled = []
    for axis, (start, end) in enumerate(((corners[1], corners[3]), (corners[0], corners[2]))):
        width, bins = (
            b.div(b.op("Max", b.add(b.sub(end, start), 1), 1), counts[axis]),
            bounded.arange(counts[axis]),
        )
        first, last = (
            with_axis(b, b.add(b.op(code, b.mul(width, bins + n)), start), 2)
            for n, code in enumerate(("Floor", "Ceil"))
        )
        places = bounded.arange(space[axis])
        inside = b.op("And", b.op("LessOrEqual", first, places), b.op("Less", places, last))
        mask = b.reshape(inside, (regions, 1, *[1] * axis, counts[axis], space[axis], *[1] * (1 - axis)))
        x = b.reduce(
            "ReduceMax", b.op("Where", mask, with_axis(b, x, 2 + axis), -math.inf), [3 + axis], keep=False
        )
        filled.append(b.reduce("ReduceMax", b.cast(mask, x.dtype), [3 + axis], keep=False))
    return b.op("Where", b.op("Less", 0, b.mul(*filled)), x, 0)
