"""Resize in other forms, and as tables of positions and weights for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Array, Op, Value, ops, parameter, require, static

from ..engine import Builder, rule
from . import bounded
from .layout.spatial import plain_factors, resized_like
from .tables import along, gathered, moved, require_table


@rule("Resize", mends=Cause.FORM)
def sizes_as_scales(op: Op, b: Builder) -> Value | None:
    """Sizes that are whole multiples say the same as scales."""
    kind, sizes = plain_factors(op)
    ratios = [size / old for size, old in zip(sizes, static(op.input.shape), strict=True)]
    return (
        resized_like(b, op, op.input, "scales", ratios)
        if kind == "sizes" and all(r == int(r) for r in ratios)
        else None
    )


@rule(
    "Resize",
    "Upsample",
    mends=Cause,
    last_resort=True,
    ignores="roi cubic_coeff_a exclude_outside extrapolation_value",
)
def nearest_as_repetition(op: Op, b: Builder) -> Value | None:
    """Enlarging by whole factors with the nearest element repeats each one."""
    modes = (op.attr("coordinate_transformation_mode", "asymmetric"), op.attr("nearest_mode", "floor"))
    repeats = modes == ("asymmetric", "floor") or (modes[0] == "half_pixel" and modes[1].startswith("round"))
    before, after = static(op.input.shape), static(op.output.shape)
    if op.attr("mode") != "nearest" or not repeats or 0 in before:
        return None
    kind, factors = plain_factors(op)
    ratios = [f / size if kind == "sizes" else f for f, size in zip(factors, before, strict=True)]
    if any(ratio != int(ratio) for ratio in ratios):
        return None
    spaced = b.reshape(op.input, [each for size in before for each in (size, 1)])
    return b.reshape(
        b.expand(spaced, [e for size, r in zip(before, ratios, strict=True) for e in (size, int(r))]), after
    )


_FARTHEST = 2**24  # a region that reaches further could overflow the positions


class _Axis(NamedTuple):
    """How a Resize reads one axis. It computes positions in float32, as runtimes do."""

    size: int
    length: int  # of the result
    scale: np.float32
    region: tuple[np.float32, np.float32]


def _axes(op: Op) -> list[_Axis]:
    before, after, rank = static(op.input.shape), static(op.output.shape), op.input.rank
    require(0 not in (*before, *after), "the tensor is empty")
    kind, factors = ops.sampling.resize_factors(op)
    scales = np.array(factors, np.float32) / (
        np.array(before, np.float32) if kind == "sizes" else np.float32(1)
    )
    regions = dict.fromkeys(range(rank), (np.float32(0), np.float32(1)))
    if _transformation(op) == "tf_crop_and_resize":
        axes, ends = ops.sampling.resized_axes(op), np.array(parameter(op, "roi", ()), np.float32)
        usable = len(ends) == 2 * len(axes) and bool((np.abs(ends) < _FARTHEST).all())
        require(usable, "its region has not two ends for each axis, or one is NaN or huge")
        regions |= zip(axes, zip(ends, ends[len(axes) :], strict=False), strict=True)
    return [_Axis(*row) for row in zip(before, after, scales, regions.values(), strict=True)]


_NEAR_A_STEP = 1e-4  # of a pixel


def _transformation(op: Op) -> str:
    return str(op.attr("coordinate_transformation_mode", "asymmetric"))


def _coordinates(op: Op, axis: _Axis) -> Array:
    """Where each element of the result lies in the operand."""
    (size, count, scale, (start, end)), mode = axis, _transformation(op)
    x, half, last = bounded.arange(count, dtype=np.float32), np.float32(0.5), np.float32(size - 1)
    if mode == "tf_crop_and_resize":
        return (
            start * last + x * (end - start) * last / np.float32(count - 1)
            if count > 1
            else x + half * (start + end) * last
        )
    if scale == 1 or (count == 1 and mode in ("align_corners", "pytorch_half_pixel")):
        return x
    if mode == "align_corners":
        return x * last / np.float32(count - 1)
    if mode in ("asymmetric", "tf_half_pixel_for_nn"):
        return (x + half * (mode != "asymmetric")) / scale
    symmetric = np.float32(size / 2) * (1 - np.float32(count) / (scale * np.float32(size)))
    return symmetric * np.float32(mode == "half_pixel_symmetric") + (x + half) / scale - half


def _nearest(op: Op, axis: _Axis) -> Array:
    x = _coordinates(op, axis).astype(np.float64)
    mode = op.attr("nearest_mode", "ceil" if axis.scale < 1 else "floor")  # the latter before opset 11
    if _transformation(op) == "half_pixel_symmetric" and axis.scale * axis.size != axis.length:
        steps = x + 0.5 * mode.startswith("round")
        require(
            np.abs(steps - np.rint(steps)).min(initial=1) > _NEAR_A_STEP,
            "runtimes round its shift either way",
        )
    found = {
        "floor": np.floor(x),
        "ceil": np.ceil(x),
        "round_prefer_floor": np.ceil(x - 0.5),
        "round_prefer_ceil": np.floor(x + 0.5),
    }
    return np.asarray(np.clip(found[mode], 0, axis.size - 1).astype(int))


def _cubic_weights(distance: Array, a: float) -> Array:
    """In float32, as runtimes have them."""
    d, slope = distance.astype(np.float32), np.float32(a)
    near = ((slope + 2) * d - (slope + 3)) * d * d + 1
    far = ((slope * d - 5 * slope) * d + 8 * slope) * d - 4 * slope
    return np.where(d < 1, near, np.where((d > 1) & (d < 2), far, 0)).astype(np.float64)


def _taps(op: Op, axis: _Axis) -> tuple[Array, Array]:
    """The positions (taps, count) that each element of the result reads, and their weights."""
    cubic, x = op.attr("mode") == "cubic", _coordinates(op, axis).astype(np.float64)
    stretch = min(float(axis.scale), 1) if op.attr("antialias") else 1
    reach = math.ceil((1 + cubic) / stretch)
    require_table(2 * reach * axis.length)
    places = np.floor(x).astype(int) + bounded.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(places - x) * stretch
    weights = _cubic_weights(distance, op.attr("cubic_coeff_a")) if cubic else np.maximum(1 - distance, 0)
    if op.attr("exclude_outside") and (cubic or op.attr("antialias")):
        weights = weights * ((places >= 0) & (places < axis.size))
    total, used = weights.sum(0) * bool(op.attr("antialias") or op.attr("exclude_outside")), weights.any(1)
    return np.clip(places, 0, axis.size - 1)[used], (weights / np.where(total, total, 1))[used]


def _resized(op: Op, b: Builder, along_axis: Callable[[Value, int, _Axis], Value]) -> Value:
    x, axes, crops = op.input, _axes(op), _transformation(op) == "tf_crop_and_resize"
    if op.output.shape == x.shape:  # runtimes then copy, whatever the scales
        require(
            all(each.scale == 1 and list(map(float, each.region)) == [0, 1] for each in axes),
            "runtimes disagree on it",
        )
    # onnxruntime copies an axis whose scale is 1, where the standard crops it.
    cropped = (each for each in axes if list(map(float, each.region)) != [0, 1])
    require(
        all(each.scale != 1 for each in cropped),
        "runtimes disagree on a region along an axis that keeps its size",
    )
    # Shrinking first leaves less to enlarge.
    for number, axis in sorted(enumerate(axes), key=lambda each: each[1].length / each[1].size):
        if not np.array_equal(_coordinates(op, axis), bounded.arange(axis.size)):
            x = along_axis(x, number, axis)
    if crops:
        for number, axis in enumerate(axes):
            if (outside := (_coordinates(op, axis) < 0) | (_coordinates(op, axis) > axis.size - 1)).any():
                x = b.op("Where", along(outside, number, x.rank), op.attr("extrapolation_value"), x)
    return x


_BY_MODE = "roi cubic_coeff_a exclude_outside extrapolation_value nearest_mode antialias"


@rule("Resize", "Upsample", mends=Cause, last_resort=True, ignores=_BY_MODE)
def nearest_as_gather(op: Op, b: Builder) -> Value | None:
    """One Gather for each axis."""
    if op.attr("mode") != "nearest":
        return None
    return _resized(op, b, lambda x, number, axis: gathered(b, x, _nearest(op, axis), number))


def _interpolates(op: Op) -> bool:
    if op.attr("mode") == "nearest":
        return False
    require(op.attr("mode") in ("linear", "cubic"), f"its mode, {op.attr('mode')!r}, is unknown")
    require(op.input.dtype.is_float, "runtimes differ in how they round between integers")
    return True


@rule("Resize", "Upsample", mends=Cause, last_resort=True, rounds=True, within=4, ignores=_BY_MODE)
def interpolation_as_gathers(op: Op, b: Builder) -> Value | None:
    """For each axis, gather the neighbours and sum them by their weights."""

    def interpolated(x: Value, number: int, axis: _Axis) -> Value:
        places, weights = _taps(op, axis)
        terms = b.mul(gathered(b, x, places, number), along(weights, number, x.rank))
        return b.reduce("ReduceSum", terms, [number], keep=False)

    return _resized(op, b, interpolated) if _interpolates(op) else None


@rule("Resize", "Upsample", mends=Cause, last_resort=True, rounds=True, within=4, ignores=_BY_MODE)
def interpolation_as_products(op: Op, b: Builder) -> Value | None:
    """For each axis, a product with a matrix of weights. The image has to be finite."""

    def interpolated(x: Value, number: int, axis: _Axis) -> Value:
        require_table(axis.size * axis.length)
        places, weights = _taps(op, axis)
        matrix = bounded.zeros((axis.size, axis.length))
        np.add.at(matrix, (places, bounded.arange(axis.length)), weights)
        return moved(b, b.op("MatMul", moved(b, x, number, -1), matrix), -1, number)

    if not _interpolates(op):
        return None
    b.require_finite(op.input)
    return _resized(op, b, interpolated)
