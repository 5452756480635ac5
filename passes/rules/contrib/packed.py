"""Weights of a few bits. They stay in the file as they are, behind a DequantizeLinear, as far as the target allows."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    FLOAT,
    INT8,
    UINT8,
    DType,
    Op,
    Tensor,
    Value,
    normal_axis,
    ops,
    product,
    require,
    static,
)

from ...engine import Builder, rule
from .. import bounded
from ..facts import counted
from ..quantization import WORTH_PACKING, note_widening, reads_packed
from ..tables import gathered, with_axis

_UNSIGNED = {2: DType.UINT2, 4: DType.UINT4, 8: UINT8}
_NORMAL_FLOAT_4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_FLOAT_4 = tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3))


def unpacked(b: Builder, packed: Value, bits: int) -> Value:
    """The integers in constant bytes, along the last axis. They are widened to bytes unless the target reads them so."""
    require(bits in _UNSIGNED, f"it has {bits} bits")
    if packed.tensor is None:
        return _fields(b, packed, bits)
    steps = (
        b.constant(packed.tensor.unpacked(_UNSIGNED[bits])) if packed.dtype is UINT8 and bits < 8 else packed
    )
    if steps.dtype.bits == 8 or (
        b.opset >= 21 and steps.dtype.bits == 4 and reads_packed(b.handler, steps.dtype)
    ):
        return steps
    byte = INT8 if steps.dtype.bounds[0] else UINT8
    if packed.tensor.nbytes >= WORTH_PACKING:
        note_widening(b, steps.dtype, byte)
    return b.cast(steps, byte)


def _fields(b: Builder, packed: Value, bits: int) -> Value:
    """The same for bytes that come at run time, as floats."""
    require(packed.dtype is UINT8, "its integers come at run time, and are not in bytes")
    shifted = b.op(
        "Floor", b.mul(with_axis(b, b.cast(packed, FLOAT), -1), [2.0**-n for n in range(0, 8, bits)])
    )
    fields = b.sub(shifted, b.mul(b.op("Floor", b.mul(shifted, 2.0**-bits)), 1 << bits))
    return counted(
        b, b.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits))), 0, (1 << bits) - 1
    )


def zero_points(
    b: Builder, given: Value | None, steps: Value, shape: tuple[int, ...], bits: int, usual: int
) -> Value:
    """One for each block. Packed ones start a new byte in each row."""
    if given is None:
        return b.constant(bounded.full(shape, usual), steps.dtype)
    if given.dtype.is_float:
        return b.reshape(given, shape)
    if given.dtype is not UINT8:
        return b.reshape(unpacked(b, given, bits), shape)
    rows = b.reshape(given, (*shape[:-1], static([product(given.shape)])[0] // math.prod(shape[:-1])))
    if rows.tensor is None:
        return b.slice(_fields(b, rows, bits), -1, 0, shape[-1])
    wide = rows.tensor.unpacked(_UNSIGNED[bits])
    wide = wide if wide.shape == shape else Tensor.of(wide.array()[..., : shape[-1]])
    return b.constant(wide if wide.dtype is steps.dtype else wide.cast(UINT8))


def dequantized(b: Builder, steps: Value, scales: Value, zeros: Value, size: int) -> Value:
    """(rows, columns), of which each run of `size` has one scale and zero point."""
    (rows, columns), count = static(steps.shape), static([product(scales.shape)])[0]
    require(count * size == rows * columns, "its scales do not fit its blocks")
    if steps.tensor is None or zeros.dtype is not steps.dtype:
        floats = (
            b.cast(steps, FLOAT)
            if steps.tensor is None
            else b.op("DequantizeLinear", steps, b.constant(1, FLOAT))
        )
        blocks = b.sub(b.reshape(floats, (count, size)), b.cast(b.reshape(zeros, (count, 1)), FLOAT))
        return b.cast(
            b.reshape(b.mul(blocks, b.cast(b.reshape(scales, (count, 1)), FLOAT)), (rows, columns)),
            scales.dtype,
        )
    usable = scales if b.opset >= 19 else b.cast(scales, FLOAT)
    if steps.dtype.bits < 8:
        by_block = (b.reshape(each, (rows, columns // size)) for each in (usable, zeros))
        return b.op("DequantizeLinear", steps, *by_block, axis=1, block_size=size)
    by_row = (b.reshape(each, (count,)) for each in (usable, zeros))
    made = b.op("DequantizeLinear", b.reshape(steps, (count, size)), *by_row, axis=0)
    return b.cast(b.reshape(made, (rows, columns)), scales.dtype)


def _times_rows(b: Builder, op: Op, weights: Value, bias: Value | None, x: Value | None = None) -> Value:
    x, depth = x or op.input, op.attr("K")
    require(x.shape[-1] == depth, "its operand is not as wide as its weights")
    rows = b.reshape(x, (product(x.shape[:-1]), depth))
    made = b.op("Gemm", rows, b.slice(weights, 1, 0, depth), bias, transB=1)
    return b.reshape(made, op.output.shape)


def _in_any_order(
    b: Builder, op: Op, steps: Value, scales: Value, zeros: Value, groups: Value, bias: Value | None
) -> Value:
    """Where each block has its full share of rows, the rows are sorted, and the operand with them. So the weights stay packed."""
    size = op.attr("block_size")
    if (
        groups.tensor
        and steps.tensor
        and np.array_equal(np.sort(groups.tensor.array()), bounded.arange(groups.tensor.size) // size)
    ):
        order = np.argsort(groups.tensor.array(), kind="stable")
        in_order = b.constant(steps.tensor.array()[:, order], steps.dtype)
        return _times_rows(
            b, op, dequantized(b, in_order, scales, zeros, size), bias, gathered(b, op.input, order, -1)
        )

    def floats(each: Value) -> Value:
        return (
            b.op("DequantizeLinear", each, b.constant(1, FLOAT))
            if each.dtype.is_integer
            else b.cast(each, FLOAT)
        )

    centred = b.sub(floats(steps), b.op("Gather", floats(zeros), groups, axis=1))
    return _times_rows(
        b, op, b.cast(b.mul(centred, b.op("Gather", floats(scales), groups, axis=1)), scales.dtype), bias
    )


@rule(
    "com.microsoft.MatMulNBits(_, packed, scales, optional(zeros), optional(groups), optional(bias), bits=bits, block_size=size)",
    mends=Cause, rounds=True, within=4, ignores="accuracy_level",
)  # fmt: skip
def packed_matmul_as_dequantize(
    op: Op,
    packed: Value,
    scales: Value,
    zeros: Value | None,
    groups: Value | None,
    bias: Value | None,
    bits: int,
    size: int,
    b: Builder,
) -> Value:
    """Dequantize the blocks, and multiply."""
    columns, blocks = op.attr("N"), -(-op.attr("K") // size)
    partly_known = packed.tensor and not all(each.tensor for each in (scales, zeros) if each)
    require(
        not (partly_known and op.attr("accuracy_level") == 4),
        "onnxruntime then ignores scales that come at run time",
    )
    require(
        groups is None or op.attr("K") % (2 * size) == 0,
        "with an index of blocks, onnxruntime misreads an odd or short one",
    )
    require(
        groups is None or zeros is None or zeros.dtype.is_float,
        "with an index of blocks, onnxruntime misreads packed zero points",
    )
    steps = unpacked(b, b.reshape(packed, (columns, blocks * size * bits // 8)), bits)
    points = zero_points(b, zeros, steps, (columns, blocks), bits, usual=1 << bits - 1)
    if groups is None or (
        groups.tensor and np.array_equal(groups.tensor.array(), bounded.arange(blocks * size) // size)
    ):
        return _times_rows(b, op, dequantized(b, steps, scales, points, size), bias)
    return _in_any_order(b, op, steps, b.reshape(scales, (columns, blocks)), points, groups, bias)


@rule(
    "com.microsoft.MatMulBnb4(_, const(packed), peaks, block_size=size, quant_type=kind, transB=1)",
    mends=Cause,
    rounds=True,
    within=4,
)
def coded_matmul_as_lookup(op: Op, packed: Value, peaks: Value, size: int, kind: int, b: Builder) -> Value:
    """Each four bits, the high ones first, name one of 16 numbers, which is scaled by its block's peak."""
    assert packed.tensor is not None
    columns, depth, count = op.attr("N"), op.attr("K"), static([product(peaks.shape)])[0]
    require(kind in (0, 1) and peaks.tensor, "its kind of numbers is unknown, or its scales are not constant")
    note_widening(b, DType.UINT4, peaks.dtype)
    codes = packed.tensor.unpacked(DType.UINT4).array().astype(np.uint8).reshape(-1, 2)[:, ::-1].reshape(-1)
    numbers = np.array(_NORMAL_FLOAT_4 if kind else _FLOAT_4, np.float32)[np.resize(codes, (count, size))]
    assert peaks.tensor is not None
    weights = (numbers * peaks.tensor.array().reshape(count, 1)).reshape(-1)[: columns * depth]
    return _times_rows(b, op, b.constant(weights.reshape(columns, depth), peaks.dtype), None)


@rule(
    "com.microsoft.GatherBlockQuantized(table, places, scales, optional(zeros), bits=bits, block_size=size)",
    mends=Cause,
    within=1,
)
def packed_gather_as_gathers(
    op: Op, table: Value, places: Value, scales: Value, zeros: Value | None, bits: int, size: int, b: Builder
) -> Value:
    """Gather the integers and their scales, so that only the rows that are read get scaled."""
    shape, rank = static(ops.contrib.packed.unpacked_shape(op)), table.rank
    axis, blocked = (normal_axis(op.attr(name), rank) for name in ("gather_axis", "quantize_axis"))
    require(
        table.dtype.is_integer and axis != blocked and size > 0,
        "its entries are floats, or its blocks are empty or lie along the axis that it gathers",
    )
    known = places.tensor.array() if places.tensor else np.zeros(0)
    require(
        ((-shape[axis] <= known) & (known < shape[axis])).all(),
        "an index lies outside the table, which it tolerates and Gather does not",
    )
    steps, usual = unpacked(b, table, bits), (1 << bits - 1) * (table.dtype is UINT8)
    points = zeros and zero_points(b, zeros, steps, static(scales.shape), bits, usual)
    if scales.dtype.bits < 32:
        b.rounds()

    def rows_of(each: Value, zero: int = 0) -> Value:
        if each.tensor and not each.dtype.is_float:
            each = b.op("DequantizeLinear", each, b.constant(1, FLOAT), b.constant(zero, each.dtype))
        elif zero:
            each = b.sub(each, zero)
        return b.op("Gather", b.cast(each, FLOAT), places, axis=axis)

    along_blocks = blocked + (places.rank - 1) * (blocked > axis)

    def spread(each: Value) -> Value:
        return gathered(b, rows_of(each), bounded.arange(shape[blocked]) // size, along_blocks)

    centred = b.sub(rows_of(steps), spread(points)) if points else rows_of(steps, usual)
    return b.cast(b.mul(centred, spread(scales)), scales.dtype)
