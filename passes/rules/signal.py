"""Fourier transforms, as products with tables of sines and cosines."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Array, Op, Value, ops, parameter, product, require, static

from ..engine import Builder, rule
from . import bounded
from .precision import widened
from .tables import gathered, moved, require_table, with_axis

# A longer transform is factored, so that its tables grow with its length rather than with the square of that.
MAX_DIRECT_POINTS = 512


def _turns(products: Array, length: int, inverse: bool) -> Array:
    return np.asarray(np.exp((2j if inverse else -2j) * np.pi * (products % length) / length))


def _real_matrix(matrix: Array, parts: int) -> Array:
    """(samples x parts, bins x 2): the complex product, on numbers whose two parts are neighbours."""
    rows = [np.stack([each.real, each.imag], -1) for each in (matrix, 1j * matrix)[:parts]]
    return np.stack(rows, 1).reshape(len(matrix) * parts, -1)


def _transform_matrix(samples: int, bins: int, length: int, parts: int, inverse: bool = False) -> Array:
    require_table(samples * bins * parts * 2)
    return _real_matrix(
        _turns(np.outer(bounded.arange(samples), bounded.arange(bins)), length, inverse), parts
    )


def _factored(b: Builder, x: Value, length: int, inverse: bool) -> Value:
    """All bins of (rows, length, parts), not yet divided by the length. It is Cooley and Tukey's step."""
    rows, _, parts = x.shape
    first = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    if length <= MAX_DIRECT_POINTS or first == 1:
        matrix = _transform_matrix(length, length, length, static([parts])[0], inverse)
        return b.reshape(b.op("MatMul", b.reshape(x, (rows, length * parts)), matrix), (rows, length, 2))

    def across(y: Value, count: int, others: int) -> Value:
        columns = b.transpose(b.reshape(y, (rows, count, others, y.shape[-1])), (0, 2, 1, 3))
        made = _factored(b, b.reshape(columns, (rows * others, count, y.shape[-1])), count, inverse)
        return b.reshape(made, (rows, others, count, 2))

    second = length // first
    inner, turns = (
        across(x, first, second),
        _turns(np.outer(bounded.arange(second), bounded.arange(first)), length, inverse),
    )
    real, imaginary = b.split(inner, 3, [1, 1])
    turned = b.add(
        *(b.mul(part, np.stack([t.real, t.imag], -1)) for part, t in ((real, turns), (imaginary, 1j * turns)))
    )
    return b.reshape(b.transpose(across(turned, second, first), (0, 2, 1, 3)), (rows, length, 2))


def _fitted(b: Builder, x: Value, length: int) -> Value:
    (given,) = static(x.shape[1:2])
    return (
        b.op("Pad", x, pads=[0, 0, 0, 0, length - given, 0]) if given < length else b.slice(x, 1, 0, length)
    )


@rule("DFT(x, ...)", mends=Cause, rounds=True, within=8)
def fourier_as_products(op: Op, x: Value, b: Builder) -> Value:
    """A product with a table for a short transform, and two rounds of shorter ones for a long one."""
    axis, inverse, onesided = ops.signal.transformed_axis(op), bool(op.attr("inverse")), op.attr("onesided")
    length, bins = static([ops.signal.transform_length(op), op.output.shape[axis]])
    require(
        length and 0 not in x.shape and axis < x.rank - 1,
        "the tensor is empty, or its axis is that of the parts",
    )
    rows = moved(b, widened(b, x), axis, -2)
    signal = b.reshape(rows, (product(rows.shape[:-2]), *rows.shape[-2:]))
    if inverse and onesided:  # the other half is the mirror image, so all but the ends count twice
        places = bounded.arange(length // 2 + 1)
        signal = b.mul(_fitted(b, signal, len(places)), np.where(2 * places % length, 2, 1)[:, None])
    made = b.slice(_factored(b, _fitted(b, signal, length), length, inverse), 1, 0, bins)
    made = b.slice(b.div(made, length) if inverse else made, 2, 0, static(op.output.shape[-1:])[0])
    return b.cast(moved(b, b.reshape(made, (*rows.shape[:-2], *made.shape[1:])), -2, axis), x.dtype)


def _framing(op: Op) -> tuple[int, int, int, int, int]:
    """Batch, frames, the step between them, their length, and the parts of a sample."""
    batch, frames, length = static([*op.output.shape[:2], ops.signal.frame_length(op)])
    require(batch and frames, "the tensor is empty")
    return batch, frames, parameter(op, "frame_step"), length, static([product(op.input.shape[2:])])[0]


@rule("STFT(x, _, optional(window), ...)", mends=Cause, rounds=True, within=8)
def spectrogram_as_conv(op: Op, x: Value, window: Value | None, b: Builder) -> Value:
    """A strided convolution, whose filters are the windowed sines and cosines."""
    (batch, _, step, length, parts), (bins,) = _framing(op), static(op.output.shape[2:3])
    table = _transform_matrix(length, bins, length, parts).reshape(length, parts, -1).T
    filters = b.mul(table, window) if window else b.constant(table, x.dtype)
    signal = b.transpose(b.reshape(x, (batch, x.shape[1], parts)), (0, 2, 1))
    return b.reshape(b.transpose(b.op("Conv", signal, filters, strides=[step]), (0, 2, 1)), op.output.shape)


@rule("STFT(x, _, optional(window), ...)", mends=Cause, rounds=True, within=8, last_resort=True)
def spectrogram_as_frames(op: Op, x: Value, window: Value | None, b: Builder) -> Value:
    """Gather the frames, weigh them by the window, and transform each."""
    batch, frames, step, length, parts = _framing(op)
    require_table(frames * length)
    signal = b.reshape(widened(b, x), (batch, x.shape[1], parts))
    cut = gathered(b, signal, bounded.arange(frames)[:, None] * step + bounded.arange(length), 1)
    cut = b.mul(cut, with_axis(b, widened(b, window), 1)) if window else cut
    made = _factored(b, b.reshape(cut, (batch * frames, length, parts)), length, inverse=False)
    return b.cast(b.reshape(b.slice(made, 1, 0, static(op.output.shape[2:3])[0]), op.output.shape), x.dtype)
