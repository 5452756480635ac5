"""Operators of onnxruntime that become one of the standard's."""

from __future__ import annotations

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, Op, Value, ops

from ...engine import Builder, rule


@rule(
    "com.microsoft.GridSample(image, grid, mode=mode, padding_mode=outside, align_corners=aligned)",
    mends=Cause,
)
def grid_sample_as_standard(
    image: Value, grid: Value, mode: str, outside: str, aligned: int, b: Builder
) -> Value:
    """It is the standard's of opset 16."""
    mode = mode.removeprefix("bi") if b.opset >= 20 else mode
    return b.op("GridSample", image, grid, mode=mode, padding_mode=outside, align_corners=aligned)


@rule("com.microsoft.Trilu(x, optional(k), upper=upper)", mends=Cause)
def trilu_as_standard(x: Value, k: Value | None, upper: int, b: Builder) -> Value:
    """It is the standard's of opset 14."""
    return b.op("Trilu", x, k, upper=upper)


def _weights(op: Op, b: Builder, slot: int, scaling: int) -> Value:
    steps, scale, zero = (ops.contrib.declaring.operand(op, each) for each in (slot, scaling, scaling + 1))
    shape = (steps.shape[0], steps.shape[2] if scale.rank == 2 else 1, 1)
    centred = b.sub(b.cast(b.transpose(steps, (0, 2, 1)), FLOAT), b.cast(b.reshape(zero, shape), FLOAT))
    return b.mul(centred, b.reshape(scale, shape))


@rule("com.microsoft.DynamicQuantizeLSTM", mends=Cause, rounds=True, within=8)
def quantized_lstm_as_float(op: Op, b: Builder) -> list[Value]:
    """An LSTM of the dequantized weights. Its operand and state are no longer rounded to bytes."""
    others = [op.optional(slot) for slot in range(3, 8)]
    return b.multi(
        "LSTM", len(op.outputs), op.input, _weights(op, b, 1, 8), _weights(op, b, 2, 10), *others, **op.attrs
    )
