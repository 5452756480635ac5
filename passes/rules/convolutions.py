"""Convolutions in other forms, and as matrix products."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Value, ops, product, require, resized, static

from ..engine import Builder, rule
from .facts import refuses_for
from .precision import is_half, largest, widened
from .tables import MAX_BRANCHES, require_table
from .windows import folded, geometry, patches, taps_of, with_padding


@rule("Conv", mends=Cause.FORM)
def conv_with_separate_padding(op: Op, b: Builder) -> Value | None:
    """Pad first."""
    pads = ops.windows.window(op).pads
    return (
        b.like(op, with_padding(b, op.input, pads), *op.inputs[1:], pads=None, auto_pad=None)[0]
        if any(pads)
        else None
    )


@rule("Conv", mends=Cause.FORM, rounds=True, within=2)
def patch_conv_as_pointwise(op: Op, b: Builder) -> Value | None:
    """Windows that do not overlap are folded into the channels."""
    kernel, strides, dilations, pads = geometry(op)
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


@rule("ConvTranspose", mends=(Cause.OP, Cause.FORM, Cause.LAYOUT), rounds=True, within=2, last_resort=True)
def transposed_conv_as_conv(op: Op, b: Builder) -> Value | None:
    """Spread the input out with zeros, and convolve with the flipped kernel."""
    x, weights = op.operands[:2]
    b.require_finite(weights)
    (kernel, strides, dilations, pads, _), groups = ops.windows.transposed_window(op), op.attr("group")
    x = _spaced(b, x, strides)
    reach = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    before = [each - pad for each, pad in zip(reach, pads, strict=False)]
    rows = zip(static(op.output.shape[2:]), reach, before, static(x.shape[2:]), strict=True)
    x = with_padding(b, x, (*before, *(out + each - start - size for out, each, start, size in rows)))
    inputs, per_group = static(weights.shape[:2])
    flipped = b.slice(
        b.reshape(weights, (groups, inputs // groups, per_group, math.prod(kernel))), 3, -1, -(2**63), -1
    )
    flipped = b.reshape(b.transpose(flipped, (0, 2, 1, 3)), (groups * per_group, inputs // groups, *kernel))
    return b.op("Conv", x, flipped, op.optional(2), group=groups, dilations=dilations)


def _with_bias(b: Builder, made: Value, bias: Value | None) -> Value:
    return b.add(made, b.reshape(bias, (made.shape[1], *(1,) * (made.rank - 2)))) if bias else made


def weighed(b: Builder, op: Op, weights: Value, columns: Value, bias: Value | None) -> Value:
    """The result of a convolution, from its patches (batch, channels, taps, windows)."""
    groups = op.attr("group")
    filters, depth = static([weights.shape[0], product(weights.shape[1:])])
    columns = b.reshape(columns, (op.input.shape[0], groups, depth, product(op.output.shape[2:])))
    made = b.op("MatMul", b.reshape(weights, (groups, filters // groups, depth)), columns)
    return _with_bias(b, b.reshape(made, op.output.shape), bias)


def patches_of(b: Builder, op: Op, x: Value) -> Value:
    found = ops.windows.window(op)
    tables = taps_of(found._replace(before=(0,) * len(found.kernel)), static(op.output.shape[2:]))
    return patches(b, with_padding(b, x, found.pads), tables)


@rule("Conv", mends=(Cause.OP, Cause.FORM, Cause.LAYOUT), last_resort=True, rounds=True, within=2)
def convolution_as_matmul(op: Op, b: Builder) -> Value:
    """Gather each window's elements into a column, and multiply by the weights."""
    return weighed(b, op, op.operands[1], patches_of(b, op, op.input), op.optional(2))


@rule(
    "Conv(x, weights, optional(bias), group=groups)",
    mends=Cause.FORM,
    last_resort=True,
    rounds=True,
    within=2,
)
def taps_as_channels(
    op: Op, x: Value, weights: Value, bias: Value | None, groups: int, b: Builder
) -> Value | None:
    """Gather each window's elements into the channels. Then the kernel is 1, with no stride, dilation or padding."""
    kernel, strides, _, pads = geometry(op)
    if {*kernel, *strides} == {1} and not any(pads):
        return None
    image = b.reshape(
        patches_of(b, op, x), (x.shape[0], x.shape[1] * math.prod(kernel), *op.output.shape[2:])
    )
    flat = b.reshape(weights, (weights.shape[0], product(weights.shape[1:]), *[1] * len(kernel)))
    return b.op("Conv", image, flat, bias, group=groups)


def _spaced(b: Builder, x: Value, steps: Sequence[int]) -> Value:
    """With zeros after each element, so that they are so many steps apart along each spatial axis."""
    for axis, step in enumerate(steps, 2):
        rows = b.reshape(x, (product(x.shape[: axis + 1]), 1, product(x.shape[axis + 1 :])))
        rows = b.op("Pad", rows, pads=[0, 0, 0, 0, step - 1, 0]) if step > 1 else rows
        x = b.reshape(rows, resized(x.shape, axis, x.shape[axis] * step))
    return x


@rule("Conv", "ConvTranspose", mends=Cause.FORM, rounds=True, within=2)
def dilation_as_zeros(op: Op, b: Builder) -> Value | None:
    """A larger kernel, with zeros between its taps."""
    found = ops.windows.as_written(op)
    if found.reach == found.kernel or not refuses_for(b, "dilations"):
        return None
    b.require_finite(op.input)
    spaced = _spaced(b, op.operands[1], found.dilations)
    weights = b.slices(spaced, {axis: (0, size, 1) for axis, size in enumerate(found.reach, 2)})
    return b.like(op, op.input, weights, *op.inputs[2:], dilations=None, kernel_shape=None)[0]


def _halves(size: int) -> list[tuple[int, int]]:
    return [(0, size // 2), (size // 2, size)]


def _on_channels(b: Builder, op: Op, inputs: tuple[int, int], filters: tuple[int, int], groups: int) -> Value:
    """The convolution of some channels with some filters, which are whole groups or else part of the only one."""
    x, weights, bias = b.slice(op.input, 1, *inputs), op.operands[1], op.optional(2)
    bias = b.slice(bias, 0, *filters) if bias and (op.attr("group") > 1 or not inputs[0]) else None
    first, second = (filters, inputs) if op.code == "Conv" else (inputs, filters)
    weights = b.slice(weights, 0, *first)
    weights = b.slice(weights, 1, *second) if op.attr("group") == 1 else weights
    return b.like(op, x, weights, *([bias] if bias else []), group=groups)[0]


@rule("Conv", "ConvTranspose", mends=Cause.FORM, within=2)
def groups_as_branches(op: Op, b: Builder) -> Value | None:
    """As few convolutions side by side as the target's limits on groups and channels allow."""
    groups, (channels, filters) = op.attr("group"), static([op.input.shape[1], op.output.shape[1]])
    too_wide = any(each.axis in (0, 1) for each in b.refusals)
    if groups == 1 or not (too_wide or refuses_for(b, "group")):
        return None
    allowed = next((each.limit for each in b.refusals if each.attribute == "group" and each.limit), None)
    size = -(-groups // 2) if too_wide else max(1, min(int(max(allowed)), groups - 1)) if allowed else 1
    require(groups <= size * MAX_BRANCHES, f"it would take more than {MAX_BRANCHES} branches")
    b.rounds()
    wide, high = channels // groups, filters // groups
    spans = [(start, min(start + size, groups)) for start in range(0, groups, size)]
    return b.concat(
        [_on_channels(b, op, (s * wide, e * wide), (s * high, e * high), e - s) for s, e in spans], 1
    )


@rule("Conv(x, weights, ...)", mends=Cause.FORM, last_resort=True, rounds=True, within=2)
def groups_as_zeros(op: Op, x: Value, weights: Value, b: Builder) -> Value | None:
    """One group, whose weights are zero outside the blocks on the diagonal."""
    groups, (filters, wide, *kernel) = op.attr("group"), static(weights.shape)
    if groups == 1 or not refuses_for(b, "group"):
        return None
    b.require_finite(x, weights)
    require_table(groups * math.prod(static(weights.shape)), "weights")
    blocks = b.mul(
        b.reshape(weights, (groups, filters // groups, 1, wide * math.prod(kernel))),
        np.eye(groups)[:, None, :, None],
    )
    return b.like(op, x, b.reshape(blocks, (filters, groups * wide, *kernel)), *op.inputs[2:], group=None)[0]


@rule("Conv", "ConvTranspose", mends=Cause.FORM, rounds=True, within=2)
def channels_in_halves(op: Op, b: Builder) -> Value | None:
    """Halve the filters and join the results, or halve the channels and add them."""
    channels, filters = static([op.input.shape[1], op.output.shape[1]])
    long = {(each.role, each.axis) for each in b.refusals}
    if op.attr("group") > 1:
        return None
    if filters > 1 and long & {("Y", 1), ("B", 0), ("W", op.code != "Conv")}:
        return b.concat([_on_channels(b, op, (0, channels), half, 1) for half in _halves(filters)], 1)
    if channels > 1 and long & {("X", 1), ("W", op.code == "Conv")}:
        # Widened, since a part may be larger than the sum.
        wide = op.rewired([each and widened(b, each) for each in op.inputs])
        parts = (_on_channels(b, wide, half, (0, filters), 1) for half in _halves(channels))
        return b.cast(b.add(*parts), op.input.dtype)
    return None


@rule("Conv(x, weights, optional(bias))", mends=Cause.FORM, rounds=True, within=2)
def kernel_in_halves(op: Op, x: Value, weights: Value, bias: Value | None, b: Builder) -> Value | None:
    """Each half of the longest side reads its own stretch of the padded image, and the results are added."""
    found = ops.windows.window(op)
    long = any(
        each.attribute == "kernel_shape" or (each.role == "W" and (each.axis or 0) > 1) for each in b.refusals
    )
    if max(found.kernel) < 2 or not (long or not b.refusals):
        return None
    axis = found.kernel.index(max(found.kernel))
    x, size, step = with_padding(b, x, found.pads), found.kernel[axis], found.dilations[axis]
    (length,) = static([x.shape[2 + axis]])
    # In half precision either part may overflow where their sum does not.
    x, weights, bias = widened(b, x), widened(b, weights), bias and widened(b, bias)
    total = b.add(*(
        b.like(
            op, b.slice(x, 2 + axis, start * step, length - (size - end) * step), b.slice(weights, 2 + axis, start, end),
            *([bias] if bias and not start else []), pads=None, auto_pad=None, kernel_shape=None,
        )[0]
        for start, end in _halves(size)
    ))  # fmt: skip
    return b.cast(total, op.output.dtype)


@rule("Conv", mends=Cause.FORM, rounds=True, within=2)
def image_in_halves(op: Op, b: Builder) -> Value | None:
    """Each half of the result along a long axis reads its own stretch of the padded image."""
    axis = next((e.axis for e in b.refusals if e.role in ("X", "Y") and e.axis not in (None, 1)), None)
    if axis is None or (count := static([op.output.shape[axis]])[0]) < 2:
        return None
    found = ops.windows.window(op)
    x, (stride, reach) = (
        with_padding(b, op.input, found.pads),
        (found.strides[axis - 2], found.reach[axis - 2]) if axis else (1, 1),
    )
    parts = [b.slice(x, axis, start * stride, (end - 1) * stride + reach) for start, end in _halves(count)]
    return b.concat([b.like(op, part, *op.inputs[1:], pads=None, auto_pad=None)[0] for part in parts], axis)


@rule("(Conv | ConvTranspose)(x, weights, bias)", mends=Cause.FORM, rounds=True, within=2)
def bias_added_afterwards(op: Op, x: Value, weights: Value, bias: Value, b: Builder) -> Value | None:
    """For a target that takes no bias, or only a constant one."""
    if not any(each.role == "B" or each.attribute == "operands" for each in b.refusals) and b.refusals:
        return None
    return _with_bias(b, b.like(op, x, weights)[0], bias)


@rule(
    "ConvTranspose(x, weights, optional(bias), group=groups)",
    mends=Cause,
    rounds=True,
    within=2,
    last_resort=True,
)
def transposed_conv_as_matmul(
    op: Op, x: Value, weights: Value, bias: Value | None, groups: int, b: Builder
) -> Value:
    """Multiply each pixel by every tap's weights, and fold the products onto the result."""
    found, counts, (batch, filters) = (
        ops.windows.transposed_window(op),
        static(x.shape[2:]),
        op.output.shape[:2],
    )
    channels, depth = static([x.shape[1], product(weights.shape[1:])])
    # Widened, since a tap may exceed the sum.
    pixels = b.reshape(widened(b, x), (batch, groups, channels // groups, math.prod(counts)))
    taps = b.transpose(b.reshape(widened(b, weights), (groups, channels // groups, depth)), (0, 2, 1))
    columns = b.reshape(
        b.op("MatMul", taps, pixels), (batch, filters, math.prod(found.kernel), math.prod(counts))
    )
    if (
        any(map(operator.gt, found.reach, found.strides))
        and is_half(b, columns)
        and b.range(columns).magnitude > largest(b, columns)
    ):
        raise Declined("a tap's product may overflow half precision where the sum does not", b.range_hint(x))
    total = folded(b, columns, found, counts, static(op.output.shape[2:]))
    return b.cast(_with_bias(b, total, bias and widened(b, bias)), x.dtype)
