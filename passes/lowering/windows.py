"""Convolutions, pools and resizes whose attributes are beyond a target's limits."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Value, product, static

from ..layout.spatial import resize_factors, resized
from ..rewriting import Builder, rule


def _explicit(op: Op) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Strides, dilations and pads, with `auto_pad` worked out."""
    space = static(op.input.shape[2:])
    strides, dilations = (op.attr(name) or (1,) * len(space) for name in ("strides", "dilations"))
    pads, mode = op.attr("pads") or (0,) * 2 * len(space), op.attr("auto_pad")
    if mode.startswith("SAME"):
        if op.code == "ConvTranspose" or set(dilations) != {1}:
            raise Declined("runtimes disagree on its automatic padding")
        rows = zip(space, _kernel(op), strides, strict=True)
        totals = [max((-(-size // stride) - 1) * stride + kernel - size, 0) for size, kernel, stride in rows]
        starts = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
        pads = (*starts, *(total - start for total, start in zip(totals, starts, strict=True)))
    return strides, dilations, pads


def _kernel(op: Op) -> tuple[int, ...]:
    return op.attr("kernel_shape") or static(op.operands[1].shape[2:])


def _padded(b: Builder, x: Value, pads: tuple[int, ...], fill: float = 0) -> Value:
    half = len(pads) // 2
    return b.op("Pad", x, pads=[0, 0, *pads[:half], 0, 0, *pads[half:]], value=fill) if any(pads) else x


@rule("Conv", mends=Cause.FORM)
def conv_with_separate_padding(op: Op, b: Builder) -> Value | None:
    """Pad first."""
    _, _, pads = _explicit(op)
    return (
        b.like(op, _padded(b, op.input, pads), *op.inputs[1:], pads=None, auto_pad=None)[0]
        if any(pads)
        else None
    )


@rule("Conv", mends=Cause.FORM, rounds=True)
def patch_conv_as_pointwise(op: Op, b: Builder) -> Value | None:
    """Windows that do not overlap are folded into the channels."""
    strides, dilations, pads = _explicit(op)
    if (
        op.input.rank != 4
        or strides != _kernel(op)
        or set(strides) == {1}
        or any(pads)
        or set(dilations) != {1}
    ):
        return None
    (batch, channels), (rows, columns), (high, wide) = (
        op.input.shape[:2],
        static(op.output.shape[2:]),
        strides,
    )
    used = b.slice(b.slice(op.input, 2, 0, rows * high), 3, 0, columns * wide)
    patches = b.transpose(b.reshape(used, (batch * channels, rows, high, columns, wide)), (0, 2, 4, 1, 3))
    weights = op.operands[1]
    flat = b.reshape(weights, (weights.shape[0], product(weights.shape[1:]), 1, 1))
    return b.op(
        "Conv",
        b.reshape(patches, (batch, channels * high * wide, rows, columns)),
        flat,
        op.optional(2),
        group=op.attr("group"),
    )


@rule("Conv", mends=(Cause.OP, Cause.FORM), last_resort=True, rounds=True)
def convolution_as_matmul(op: Op, b: Builder) -> Value | None:
    """Gather each window's elements into a column, and multiply by the weights."""
    x, weights = op.operands[:2]
    strides, dilations, pads = _explicit(op)
    padded, groups, batch = _padded(b, x, pads), op.attr("group"), x.shape[0]
    space, out, kernel = static(padded.shape[2:]), static(op.output.shape[2:]), _kernel(op)
    if math.prod(out) * math.prod(kernel) > 1 << 22:
        raise Declined("its table of positions would be too large")
    taps, starts = (np.indices(each).reshape(len(space), -1) for each in (kernel, out))
    positions = taps[:, :, None] * np.reshape(dilations, (-1, 1, 1)) + starts[:, None] * np.reshape(
        strides, (-1, 1, 1)
    )
    columns = b.reshape(padded, (batch, x.shape[1], math.prod(space)))
    if set(kernel) != {1} or set(strides) != {1}:
        table = np.ravel_multi_index(tuple(positions), space).astype(np.int32)
        columns = b.op("Gather", columns, b.constant(table), axis=2)
    filters, depth = static([weights.shape[0], product(weights.shape[1:])])
    columns = b.reshape(columns, (batch, groups, depth, math.prod(out)))
    made = b.reshape(
        b.op("MatMul", b.reshape(weights, (groups, filters // groups, depth)), columns), op.output.shape
    )
    return b.add(made, b.reshape(bias, (filters, *(1,) * len(out)))) if (bias := op.optional(2)) else made


@rule("ConvTranspose", mends=Cause.FORM)
def transposed_conv_then_crop(op: Op, b: Builder) -> Value | None:
    """Its padding only crops the result."""
    _, _, pads = _explicit(op)
    extra = op.attr("output_padding") or (0,) * (len(pads) // 2)
    if (
        not any(pads)
        or op.attr("output_shape")
        or any(e > p for e, p in zip(extra, pads[len(extra) :], strict=True))
    ):
        return None
    made = b.like(op, *op.inputs, pads=None, output_padding=None)[0]
    for axis, size in enumerate(static(op.output.shape[2:])):
        made = b.slice(made, axis + 2, pads[axis], pads[axis] + size)
    return made


@rule("ConvTranspose", mends=(Cause.OP, Cause.FORM), rounds=True, last_resort=True)
def transposed_conv_as_conv(op: Op, b: Builder) -> Value | None:
    """Spread the input out with zeros, and convolve with the flipped kernel."""
    x, weights = op.operands[:2]
    if op.attr("output_shape"):
        return None
    b.require_finite(weights)
    (strides, dilations, pads), kernel, groups = _explicit(op), _kernel(op), op.attr("group")
    for axis, stride in enumerate(strides, 2):
        spaced = b.reshape(x, (product(x.shape[: axis + 1]), 1, product(x.shape[axis + 1 :])))
        spaced = b.op("Pad", spaced, pads=[0, 0, 0, 0, stride - 1, 0]) if stride > 1 else spaced
        x = b.reshape(spaced, (*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :]))
    reach = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    before = [each - pad for each, pad in zip(reach, pads, strict=False)]
    rows = zip(static(op.output.shape[2:]), reach, before, static(x.shape[2:]), strict=True)
    x = _padded(b, x, (*before, *(out + each - start - size for out, each, start, size in rows)))
    inputs, per_group = static(weights.shape[:2])
    flipped = b.slice(
        b.reshape(weights, (groups, inputs // groups, per_group, math.prod(kernel))), 3, -1, -(2**63), -1
    )
    flipped = b.reshape(b.transpose(flipped, (0, 2, 1, 3)), (groups * per_group, inputs // groups, *kernel))
    return b.op("Conv", x, flipped, op.optional(2), group=groups, dilations=dilations)


@rule("MaxPool", mends=Cause.FORM)
def max_pool_in_steps(op: Op, b: Builder) -> Value | None:
    """A window is the union of two overlapping smaller ones."""
    (strides, dilations, pads), kernel = _explicit(op), _kernel(op)
    if len(op.results) > 1 or op.attr("ceil_mode") or set(dilations) != {1} or max(kernel) < 3:
        return None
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


@rule("MaxPool", mends=(Cause.OP, Cause.DTYPE), last_resort=True)
def max_pool_as_slices(op: Op, b: Builder) -> Value | None:
    """The maximum of one strided Slice for each tap, one axis at a time."""
    (strides, dilations, pads), kernel = _explicit(op), _kernel(op)
    if len(op.results) > 1 or op.attr("ceil_mode"):
        return None
    x = _padded(b, op.input, pads, -math.inf if op.input.dtype.is_float else op.input.dtype.bounds[0])
    for axis, size in enumerate(static(op.output.shape[2:])):
        starts = [tap * dilations[axis] for tap in range(kernel[axis])]
        x = b.op(
            "Max",
            *(b.slice(x, axis + 2, s, s + (size - 1) * strides[axis] + 1, strides[axis]) for s in starts),
        )
    return x


@rule("AveragePool", rounds=True)
def average_pool_as_conv(op: Op, b: Builder) -> Value | None:
    """A depthwise convolution with ones, divided by the number of elements in each window."""
    (strides, dilations, pads), kernel = _explicit(op), _kernel(op)
    if op.attr("ceil_mode"):
        return None
    channels, *space = static(op.input.shape[1:])
    weights = np.full((channels, 1, *kernel), 1 / math.prod(kernel))
    mean = b.op("Conv", op.input, weights, group=channels, strides=strides, dilations=dilations, pads=pads)
    if op.attr("count_include_pad") or not any(pads):
        return mean
    counts = np.ones(())
    for axis, size in enumerate(static(op.output.shape[2:])):
        taps = (
            np.arange(size)[:, None] * strides[axis] + np.arange(kernel[axis]) * dilations[axis] - pads[axis]
        )
        counts = np.multiply.outer(counts, ((taps >= 0) & (taps < space[axis])).sum(1))
    return b.mul(mean, math.prod(kernel) / counts)


@rule("Resize", mends=Cause.FORM)
def sizes_as_scales(op: Op, b: Builder) -> Value | None:
    """Sizes that are whole multiples say the same as scales."""
    kind, sizes = resize_factors(op)
    ratios = [size / old for size, old in zip(sizes, static(op.input.shape), strict=True)]
    return (
        resized(b, op, op.input, "scales", ratios)
        if kind == "sizes" and all(r == int(r) for r in ratios)
        else None
    )


@rule("Resize", "Upsample", mends=Cause, last_resort=True)
def nearest_as_repetition(op: Op, b: Builder) -> Value | None:
    """Enlarging by whole factors with the nearest element repeats each one."""
    modes = (op.attr("coordinate_transformation_mode", "asymmetric"), op.attr("nearest_mode", "floor"))
    repeats = modes == ("asymmetric", "floor") or (modes[0] == "half_pixel" and modes[1].startswith("round"))
    before, after = static(op.input.shape), static(op.output.shape)
    if op.attr("mode") != "nearest" or not repeats or 0 in before:
        return None
    kind, factors = ("scales", op.attr("scales")) if op.kind.version < 9 else resize_factors(op)
    ratios = [f / size if kind == "sizes" else f for f, size in zip(factors, before, strict=True)]
    if any(ratio != int(ratio) for ratio in ratios):
        return None
    spaced = b.reshape(op.input, [each for size in before for each in (size, 1)])
    return b.reshape(
        b.expand(spaced, [e for size, r in zip(before, ratios, strict=True) for e in (size, int(r))]), after
    )
