"""Convolutions and pools, from one another and in other forms."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Value, ops, product, require, static

from ..engine import Builder, rule
from .precision import wide_enough


def _geometry(op: Op) -> tuple[tuple[int, ...], ...]:
    """Kernel, strides, dilations and pads."""
    found = ops.windows.window(op)
    return found.kernel, found.strides, found.dilations, found.pads


def _padded(b: Builder, x: Value, pads: tuple[int, ...], fill: float = 0) -> Value:
    half = len(pads) // 2
    return b.op("Pad", x, pads=[0, 0, *pads[:half], 0, 0, *pads[half:]], value=fill) if any(pads) else x


@rule("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool", mends=Cause.FORM)
def automatic_padding_spelt_out(op: Op, b: Builder) -> list[Value] | None:
    """With static sizes, `auto_pad` says the same as `pads`."""
    if op.attr("auto_pad") == "NOTSET":
        return None
    return b.like(op, *op.inputs, pads=ops.windows.window(op).pads, auto_pad=None)


@rule("Conv", mends=Cause.FORM)
def conv_with_separate_padding(op: Op, b: Builder) -> Value | None:
    """Pad first."""
    pads = ops.windows.window(op).pads
    return (
        b.like(op, _padded(b, op.input, pads), *op.inputs[1:], pads=None, auto_pad=None)[0]
        if any(pads)
        else None
    )


@rule("Conv", mends=Cause.FORM, rounds=True, within=2)
def patch_conv_as_pointwise(op: Op, b: Builder) -> Value | None:
    """Windows that do not overlap are folded into the channels."""
    kernel, strides, dilations, pads = _geometry(op)
    if op.input.rank != 4 or strides != kernel or set(strides) == {1} or any(pads) or set(dilations) != {1}:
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


@rule("Conv", mends=(Cause.OP, Cause.FORM), last_resort=True, rounds=True, within=2)
def convolution_as_matmul(op: Op, b: Builder) -> Value | None:
    """Gather each window's elements into a column, and multiply by the weights."""
    x, weights = op.operands[:2]
    kernel, strides, dilations, pads = _geometry(op)
    padded, groups, batch = _padded(b, x, pads), op.attr("group"), x.shape[0]
    space, out = static(padded.shape[2:]), static(op.output.shape[2:])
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
    found = ops.windows.transposed_window(op)
    if not any(found.pads) or min(found.pads) < 0:
        return None
    made = b.like(op, *op.inputs, pads=None, auto_pad=None, output_padding=None, output_shape=None)[0]
    for axis, (start, size) in enumerate(zip(found.before, static(op.output.shape[2:]), strict=True), 2):
        made = b.slice(made, axis, start, start + size)
    return made


@rule("ConvTranspose", mends=(Cause.OP, Cause.FORM), rounds=True, within=2, last_resort=True)
def transposed_conv_as_conv(op: Op, b: Builder) -> Value | None:
    """Spread the input out with zeros, and convolve with the flipped kernel."""
    x, weights = op.operands[:2]
    b.require_finite(weights)
    (kernel, strides, dilations, pads, _), groups = ops.windows.transposed_window(op), op.attr("group")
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


@rule("MaxPool", mends=Cause.FORM, ignores="storage_order")
def max_pool_in_steps(op: Op, b: Builder) -> Value | None:
    """A window is the union of two overlapping smaller ones."""
    kernel, strides, dilations, pads = _geometry(op)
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


@rule("MaxPool", mends=(Cause.OP, Cause.DTYPE), last_resort=True, ignores="storage_order")
def max_pool_as_slices(op: Op, b: Builder) -> Value | None:
    """The maximum of one strided Slice for each tap, one axis at a time."""
    kernel, strides, dilations, pads = _geometry(op)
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


@rule("AveragePool", rounds=True, within=4)
def average_pool_as_conv(op: Op, b: Builder) -> Value:
    """A depthwise convolution with ones, divided by the number of elements in each window."""
    kernel, strides, dilations, pads = _geometry(op)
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


@rule("LpPool(x, p=p, ceil_mode=0)", rounds=True, within=4)
def lp_pool_as_average(op: Op, x: Value, p: int, b: Builder) -> Value:
    """The p-th root of the window's size times its mean of |x|^p."""
    kernel, strides, dilations, pads = _geometry(op)
    powers = b.op("Pow", b.op("Abs", wide_enough(b, x, p, math.prod(kernel))), p)
    spacing = dilations if set(dilations) != {1} else None
    mean = b.op(
        "AveragePool",
        powers,
        count_include_pad=1,
        kernel_shape=kernel,
        strides=strides,
        dilations=spacing,
        pads=pads,
    )
    return b.cast(b.op("Pow", b.mul(mean, math.prod(kernel)), 1 / p), x.dtype)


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
    powers = b.op("Pow", b.op("Abs", wide_enough(b, x, p, product(x.shape[2:]))), p)
    return b.cast(b.op("Pow", b.reduce("ReduceSum", powers, range(2, x.rank)), 1 / p), x.dtype)
