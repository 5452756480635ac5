"""Pools in other forms, and from slices and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    INT32,
    INT64,
    Array,
    Op,
    Trait,
    Value,
    Window,
    is_disputed,
    ops,
    product,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import BUT_LAYOUT, counted, counter, flag, not_negative, refuses_for
from .indexing import valid_positions
from .precision import is_half, may_overflow, smallest_normal, widened
from .scaling import norm
from .scatters import scattered
from .tables import along, gathered, require_table
from .windows import geometry, merged_positions, patches, sources_of, taps_of, with_padding

_MAX_SLICED_TAPS = 16


@rule("MaxPool", mends=Cause.FORM, ignores="storage_order")
def max_pool_in_steps(op: Op, b: Builder) -> Value | None:
    """A window is the union of two overlapping smaller ones."""
    kernel, strides, dilations, pads = geometry(op)
    if len(op.results) > 1 or op.attr("ceil_mode") or set(dilations) != {1} or max(kernel) < 3:
        return None
    require(op.output.known_shape is not None, "its window does not fit its operand")
    first = [(size + 1) // 2 for size in kernel]
    second = [size - part + 1 for size, part in zip(kernel, first, strict=True)]
    # Each step may be padded by less than its window, so that no window is all padding.
    early = [min(pad, part - 1) for pad, part in zip(pads, first * 2, strict=True)]
    inner = b.op("MaxPool", op.input, kernel_shape=first, pads=early)
    return b.op(
        "MaxPool",
        inner,
        kernel_shape=second,
        strides=strides,
        pads=[p - e for p, e in zip(pads, early, strict=True)],
    )


_NOT_FOR_LAYOUT = (Cause.OP, Cause.DTYPE, Cause.OPSET)


@rule("GlobalMaxPool(x)", mends=_NOT_FOR_LAYOUT)
def global_maximum_as_reduction(x: Value, b: Builder) -> Value:
    """A reduction over the spatial axes."""
    return b.reduce("ReduceMax", x, range(2, x.rank))


@rule("GlobalAveragePool(x)", mends=_NOT_FOR_LAYOUT, rounds=True, within=2)
def global_average_as_reduction(x: Value, b: Builder) -> Value:
    """A reduction over the spatial axes."""
    return b.reduce("ReduceMean", x, range(2, x.rank))


@rule("GlobalLpPool(x, p=p)", mends=_NOT_FOR_LAYOUT, rounds=True, within=4)
def global_norm_as_reduction(x: Value, p: int, b: Builder) -> Value:
    """The p-th root of the sum of |x|^p over the spatial axes."""
    return norm(b, x, range(2, x.rank), p)


def _lowest(x: Value) -> float:
    return -math.inf if x.dtype.is_float else x.dtype.bounds[0]


def _covered(op: Op) -> Window:
    """The geometry, padded as far as the last window of `ceil_mode` reaches."""
    found, _ = ops.windows.window(op), op.attr("ceil_mode")
    rows = zip(
        static(op.input.shape[2:]),
        static(op.output.shape[2:]),
        found.strides,
        found.reach,
        found.before,
        found.after,
        strict=True,
    )
    return found._replace(
        after=tuple(
            max(after, (n - 1) * s + reach - before - size) for size, n, s, reach, before, after in rows
        )
    )


def _counts(op: Op, with_pads: bool) -> Array:
    """How many taps of each window are in the image, or in that and its stated padding."""
    found, counts = ops.windows.window(op), bounded.ones(())
    rows = zip(
        taps_of(found, static(op.output.shape[2:])),
        static(op.input.shape[2:]),
        found.before,
        found.after,
        strict=True,
    )
    for table, size, before, after in rows:
        along_axis = ((table >= -before * with_pads) & (table < size + after * with_pads)).sum(0)
        counts = np.multiply.outer(counts, along_axis[:1] if len(set(along_axis)) == 1 else along_axis)
    require(counts.all(), "runtimes disagree on a window that is all padding")
    return counts


def _as_mean_of(b: Builder, op: Op, mean: Value, divisors: Array | int) -> Value:
    """The op's own mean, from one that was taken with other divisors."""
    factors = divisors / _counts(op, bool(op.attr("count_include_pad")))
    if (factors == 1).all():
        return mean
    if _sums_first(b, op):
        b.require_undecided()
    return b.mul(mean, factors)


def _sums_first(b: Builder, op: Op) -> bool:
    """Before a decision, a mean is a sum over a count, which is exact on whole numbers."""
    return b.decides and not may_overflow(b, op.input, math.prod(op.attr("kernel_shape")))


def _over_counts(b: Builder, op: Op, sums: Value) -> Value:
    return b.div(sums, _counts(op, bool(op.attr("count_include_pad"))))


@rule("MaxPool(x, ceil_mode=1)", mends=Cause.FORM, ignores="storage_order")
def ceil_mode_as_padding(op: Op, x: Value, b: Builder) -> list[Value] | None:
    """The last window gets padding, which never wins."""
    found = _covered(op)
    if any(pad >= size for pad, size in zip(found.pads, found.kernel * 2, strict=True)):
        return None
    made = b.like(op, x, ceil_mode=None, auto_pad=None, pads=found.pads)
    return made if made[0].shape == op.output.shape else None


@rule("MaxPool(x)", "AveragePool(x)", mends=Cause.FORM, ignores="storage_order", within=2)
def pool_with_separate_padding(op: Op, x: Value, b: Builder) -> Value | None:
    """Pad first, as far as `ceil_mode` reaches. A mean is then scaled to the taps that count."""
    found, averages = _covered(op), op.code == "AveragePool"
    if len(op.results) > 1 or not (any(found.pads) or op.attr("ceil_mode") or op.attr("count_include_pad")):
        return None
    image = with_padding(b, x, found.pads, 0 if averages else _lowest(x))
    made = b.like(op, image, **dict.fromkeys(("pads", "auto_pad", "ceil_mode", "count_include_pad")))[0]
    for axis, size in enumerate(static(op.output.shape[2:]), 2):
        made = b.slice(made, axis, 0, size)
    if not averages:
        return made
    b.rounds()
    return _as_mean_of(b, op, made, math.prod(found.kernel))


@rule("AveragePool(x, count_include_pad=included)", mends=Cause.FORM, rounds=True, within=2)
def padding_counted_otherwise(op: Op, x: Value, included: int, b: Builder) -> Value | None:
    """Count the padding or do not, as the target has it, and scale each mean."""
    if not refuses_for(b, "count_include_pad"):
        return None
    require(not is_disputed(op, b.dialect), "in this opset, onnx infers another shape than the one that runs")
    return _as_mean_of(b, op, b.like(op, x, count_include_pad=1 - included)[0], _counts(op, not included))


def _inside(op: Op) -> list[Array]:
    """The taps, with each one in the padding moved onto the nearest of its own window in the image."""
    tables = []
    for table, size in zip(
        taps_of(_covered(op), static(op.output.shape[2:])), static(op.input.shape[2:]), strict=True
    ):
        valid = (table >= 0) & (table < size)
        require(valid.any(0).all(), "runtimes disagree on a window that is all padding")
        tables.append(np.clip(table, np.where(valid, table, size).min(0), np.where(valid, table, 0).max(0)))
    return tables


@rule("MaxPool", mends=BUT_LAYOUT, last_resort=True, ignores="storage_order")
def max_pool_as_slices(op: Op, b: Builder) -> Value | None:
    """The maximum of one strided Slice for each tap, one axis at a time."""
    found = _covered(op)
    if len(op.results) > 1 or max(found.kernel) > _MAX_SLICED_TAPS:
        return None
    x = with_padding(b, op.input, found.pads, _lowest(op.input))
    for axis, size in enumerate(static(op.output.shape[2:])):
        starts, stride = (
            [tap * found.dilations[axis] for tap in range(found.kernel[axis])],
            found.strides[axis],
        )
        x = b.op("Max", *(b.slice(x, axis + 2, s, s + (size - 1) * stride + 1, stride) for s in starts))
    return x


@rule("MaxPool", mends=Cause, last_resort=True, ignores="storage_order")
def max_pool_as_reduction(op: Op, b: Builder) -> Value | None:
    """Gather the taps of each window and reduce them, one axis at a time."""
    if len(op.results) > 1:
        return None
    x = op.input
    for axis, table in enumerate(_inside(op), 2):
        x = b.reduce("ReduceMax", gathered(b, x, table, axis), [axis], keep=False)
    return x


@rule("MaxPool(x)", mends=Cause)
def max_pool_positions(op: Op, x: Value, b: Builder) -> list[Value] | None:
    """The first position in each window at which its maximum is reached."""
    if len(op.results) < 2:
        return None
    tables, space, (batch, channels) = _inside(op), static(x.shape[2:]), static(x.shape[:2])
    columns = keys = patches(b, x, tables)
    if b.range(x).may_be_nan:  # a scan that starts at a NaN never leaves it, and passes over any other
        instead = np.where(bounded.arange(static(columns.shape)[2]), -math.inf, math.inf)[:, None]
        keys = b.op("Where", b.op("Equal", columns, columns), columns, instead)
    best, last, first = b.reduce("ReduceMax", keys, [2]), math.prod(space) - 1, b.slice(columns, 2, 0, 1)
    hit = flag(b, "Equal", keys, best, counter(b, last))
    best = best if keys is columns else b.op("Where", b.op("Equal", first, first), best, first)
    from_the_end = b.reduce("ReduceMax", b.mul(hit, last - merged_positions(tables, space)), [2], keep=False)
    places = b.cast(b.sub(last, from_the_end), INT64)
    if op.attr("storage_order"):
        require_table(last + 1)
        by_columns = b.constant(bounded.arange(last + 1).reshape(space[::-1]).T.reshape(-1), INT64)
        places = b.op("Gather", by_columns, b.cast(places, INT32))
    places = b.add(places, bounded.arange(batch * channels).reshape(batch, channels, 1) * (last + 1))
    return [b.reshape(each, op.output.shape) for each in (best, places)]


def _covering_windows(pool: Op) -> list[Array]:
    """For each axis and position (column), the windows that may have it, the last one last."""
    found, tables = _covered(pool), []
    for table, size in zip(
        taps_of(found, static(pool.output.shape[2:])), static(pool.input.shape[2:]), strict=True
    ):
        tables.append(np.sort(np.maximum(sources_of(table.T, size), 0) // len(table), 0))
    return tables


@rule("MaxUnpool(x, places, ...)", mends=Cause, ignores="kernel_shape strides pads output_shape")
def unpool_by_comparing(op: Op, x: Value, places: Value, b: Builder) -> Value:
    """A scatter into zeros. If a MaxPool found the positions, each pixel has to ask only the windows that cover it."""
    shape, pool = static(op.output.shape), b.first_producer(places)
    require(0 not in (*shape, *x.shape), "the tensor is empty")
    if not (pool and pool.code == "MaxPool" and pool.input.shape == shape and not pool.attr("storage_order")):
        count, size = static([product(x.shape)])[0], math.prod(shape)
        zeros, flat = b.expand(b.constant(0, x.dtype), (1, size, 1)), b.reshape(places, (1, count))
        return b.reshape(
            scattered(b, zeros, valid_positions(b, flat, size), b.reshape(x, (1, count, 1))), shape
        )
    tables, plane = _covering_windows(pool), math.prod(shape[2:])
    require_table(plane)
    local = b.sub(places, along(bounded.arange(shape[0] * shape[1]).reshape(shape[:2]) * plane, 1, x.rank))
    named, values = (patches(b, each, tables) for each in (counted(b, local, 0, plane - 1), x))
    hit, result = b.op("Equal", named, bounded.arange(plane)), b.constant(0, x.dtype)
    for turn in range(static(hit.shape)[2]):
        result = b.op("Where", b.slice(hit, 2, turn, turn + 1), b.slice(values, 2, turn, turn + 1), result)
    return b.reshape(result, shape)


@rule("AveragePool(x)", rounds=True, within=4)
def average_pool_as_conv(op: Op, x: Value, b: Builder) -> Value:
    """A depthwise convolution with ones, divided by the number of elements in each window."""
    found, (channels,) = _covered(op), static(x.shape[1:2])
    require_table(channels * (taps := math.prod(found.kernel)), "weights")
    settings = {"strides": found.strides, "dilations": found.dilations, "pads": found.pads}
    require(
        1 / taps >= smallest_normal(b.precision(x)), f"{b.precision(x)} does not hold the share of one tap"
    )
    exact = _sums_first(b, op)
    weights = bounded.full((channels, 1, *found.kernel), 1 if exact else 1 / taps)
    made = b.op("Conv", x, weights, group=channels, **settings)
    for axis, size in enumerate(static(op.output.shape[2:]), 2):
        made = b.slice(made, axis, 0, size)
    return _over_counts(b, op, made) if exact else _as_mean_of(b, op, made, taps)


def _over_windows(b: Builder, op: Op, x: Value, reduced: Callable[[Value, list[int]], Value]) -> Value:
    """Reduce the taps one axis at a time, with zeros in the padding."""
    found = _covered(op)
    x, unpadded = with_padding(b, x, found.pads), found._replace(before=(0,) * len(found.kernel))
    for axis, table in enumerate(taps_of(unpadded, static(op.output.shape[2:])), 2):
        taps = gathered(b, x, table, axis)
        x = b.reshape(reduced(taps, [axis]), (*taps.shape[:axis], *taps.shape[axis + 1 :]))
    return x


def _window_means(b: Builder, op: Op, x: Value) -> Value:
    return _over_windows(b, op, x, partial(b.reduce, "ReduceMean", keep=False))


@rule("AveragePool(x)", mends=BUT_LAYOUT, rounds=True, within=4)
def average_pool_as_reduction(op: Op, x: Value, b: Builder) -> Value:
    """Gather the taps of each window and take their mean, one axis at a time."""
    if _sums_first(b, op):
        return _over_counts(b, op, _over_windows(b, op, x, partial(b.reduce, "ReduceSum", keep=False)))
    return _as_mean_of(b, op, _window_means(b, op, x), math.prod(op.attr("kernel_shape")))


@rule("LpPool(x, p=p)", mends=Cause, rounds=True, within=4)
def lp_pool_as_average(op: Op, x: Value, p: int, b: Builder) -> Value:
    """The p-th root of the window's size times its mean of |x|^p."""
    found = _covered(op)
    taps = math.prod(found.kernel)
    if is_half(b, wide := widened(b, x)):  # the norm of the norms of the rows
        return _over_windows(b, op, x, partial(norm, b, p=p))
    powers = b.op("Pow", b.op("Abs", wide), p)
    if op.attr("ceil_mode") or found.reach != found.kernel:
        mean = _window_means(b, op, powers)
    else:
        settings = {"kernel_shape": found.kernel, "strides": found.strides, "pads": found.pads}
        mean = b.op("AveragePool", powers, count_include_pad=1, **settings)
    return b.cast(b.op("Pow", b.mul(not_negative(b, mean), taps), 1 / p), x.dtype)


@rule("(GlobalMaxPool | GlobalAveragePool)(x)", mends=Cause.OP, within=2)
def global_pool_as_one_window(op: Op, x: Value, b: Builder) -> Value:
    """A window as large as the image."""
    require(x.rank > 2, "it has no image")
    if not op.has(Trait.SELECTS):
        b.rounds()
    return b.op(op.code.removeprefix("Global"), x, kernel_shape=static(x.shape[2:]))
