"""Moves that make the layers of real models."""

from __future__ import annotations

import math
from typing import Any

from ...ir import FLOAT, INT8, INT16, INT32, INT64, UINT8, Declined, Tensor, Value, is_static, static
from .draft import FLOATS, Draft, move


def _image(g: Draft, ranks: tuple[int, ...] = (4, 4, 3, 5)) -> Value:
    x = g.pick([FLOAT], ranks)
    if 0 in x.shape:
        raise Declined("runtimes disagree on empty images")
    return x


def _positive(g: Draft, size: int) -> Value:
    return g.b.constant(g.numpy.uniform(0.5, 2, size), FLOAT)


def _batch_norm(g: Draft, x: Value) -> Value:
    (channels,) = static(x.shape[1:2])
    return g.b.op(
        "BatchNormalization", x, *(g.constant(FLOAT, [channels]) for _ in range(3)), _positive(g, channels)
    )


def _window(g: Draft, x: Value) -> dict[str, Any]:
    kernel = [g.between(1, min(size, 3)) for size in static(x.shape[2:])]
    strides = kernel if g.chance(0.15) else [g.one_of(1, 1, 2) for _ in kernel]
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": [g.one_of(0, g.between(0, size - 1)) for size in kernel * 2],
    }


@move(5)
def convolution(g: Draft) -> Value:
    x, code = _image(g), g.one_of("Conv", "Conv", "Conv", "ConvTranspose")
    if g.chance(0.2):
        x = g.b.op("Pad", x, pads=([0, 0] + [g.between(0, 1)] * (x.rank - 2)) * 2, value=g.one_of(None, 1))
    (channels,), window = static(x.shape[1:2]), _window(g, x)
    group, per_group = g.one_of(1, 1, channels), g.between(1, 3)
    if g.chance(0.15):
        window |= {"pads": None, "auto_pad": "SAME_UPPER"} if code == "Conv" else {"pads": None}
    lead = [group * per_group, channels // group] if code == "Conv" else [channels, per_group]
    bias = g.constant(FLOAT, [group * per_group]) if g.chance(0.5) else None
    y = g.b.op(code, x, g.constant(FLOAT, lead + window["kernel_shape"]), bias, group=group, **window)
    if min(static(y.shape[2:])) < 1:
        raise Declined("nothing is left")
    if g.chance(0.3):
        return _batch_norm(g, y)
    return (
        g.b.op(g.one_of("Add", "Mul"), y, g.constant(FLOAT, [y.shape[1], *[1] * (y.rank - 2)]))
        if g.chance(0.4)
        else y
    )


@move(3)
def pooling(g: Draft) -> Value:
    x, code = (
        _image(g),
        g.one_of("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "GlobalLpPool"),
    )
    if code.startswith("Global"):
        return g.b.op(code, x)
    if g.chance(0.15):
        x = g.b.op("Tile", x, repeats=[1] * (x.rank - 1) + [10])
        return g.b.op(
            code, x, kernel_shape=[1] * (x.rank - 3) + [9], pads=[0] * (2 * x.rank - 5) + [g.between(0, 4)]
        )
    extra = {"count_include_pad": g.between(0, 1)} if code == "AveragePool" else {}
    return g.b.op(code, x, **_window(g, x), **extra, ceil_mode=1 if g.chance(0.15) else None)


@move(6)
def product(g: Draft) -> Value:
    x, b = g.pick(FLOATS if g.chance(0.8) else [INT32], range(1, 7)), g.b
    (depth,), columns = static(x.shape[-1:]), g.between(1, 4)
    if not depth:
        raise Declined("runtimes disagree on an empty sum")
    if x.rank == 2 and g.chance(0.4):
        flipped = g.between(0, 1)
        weights = g.constant(x.dtype, [depth, columns][:: -1 if flipped else 1])
        left = b.op("Transpose", x, perm=[1, 0]) if (turned := g.chance(0.3)) else x
        bias = g.constant(x.dtype, g.one_of([columns], [1], [x.shape[0], 1]))
        return b.op(
            "Gemm",
            left,
            weights,
            bias,
            transA=turned,
            transB=flipped,
            alpha=g.one_of(1, 1, 0.5),
            beta=g.one_of(1, 1, 2),
        )
    batch = (
        [g.one_of(size, 1) for size in static(x.shape[g.between(0, x.rank) : -2])] if g.chance(0.4) else []
    )
    dims = [depth] if g.chance(0.1) else [*batch, depth, columns]
    y = b.op("MatMul", x, g.constant(x.dtype, dims) if g.chance(0.65) else g.input(x.dtype, dims))
    return b.add(y, g.partner(y)) if g.chance(0.6) else y


@move(3)
def normalisation(g: Draft) -> Value:
    code = g.one_of(*("Layer Layer RMS Instance Batch Group MeanVariance".split()), "") + "Normalization"
    x, b = _image(g, (3, 4, 5, 2) if code[0] in "LRB" else (4, 3, 5)), g.b
    (channels,), axis = static(x.shape[1:2]), g.between(1, x.rank - 1)
    if code[0] in "LR":
        return b.op(
            code,
            x,
            *(g.constant(FLOAT, static(x.shape[axis:])) for _ in range(1 + (code[0] == "L"))),
            axis=axis,
        )
    if code[0] in "IG":
        groups = {"num_groups": g.one_of(1, channels)} if code[0] == "G" else {}
        if groups and b.opset < 21:
            raise Declined("that version is deprecated")
        return b.op(code, x, g.constant(FLOAT, [channels]), g.constant(FLOAT, [channels]), **groups)
    if code[0] == "M":
        return b.op(code, b.add(x, g.numpy.normal(0, 2, static(x.shape))), axes=[0, x.rank - 1])
    return _batch_norm(g, x) if code[0] == "B" else b.op("LRN", x, size=g.one_of(3, 1, 11), alpha=0.5)


@move(2)
def decomposed(g: Draft) -> Value:
    x, b = _image(g, (3, 2, 4, 5)), g.b
    if g.chance(0.5):
        axes = g.one_of([x.rank - 1], [x.rank - 2, x.rank - 1], [0])
        centred = b.sub(x, b.op("ReduceMean", x, axes=axes))
        variance = b.op(
            "ReduceMean", b.op("Pow", centred, 2) if g.chance(0.5) else b.mul(centred, centred), axes=axes
        )
        y = b.div(centred, b.op("Sqrt", b.add(variance, g.one_of(1e-5, 0.1))))
        return b.add(b.mul(y, g.constant(FLOAT, x.shape[-1:])), g.constant(FLOAT, x.shape[-1:]))
    if g.chance(0.5):
        curve = b.op("Erf", b.div(x, g.one_of(math.sqrt(2), math.sqrt(2), 1.5)))
    else:
        curve = b.op("Tanh", b.mul(b.add(x, b.mul(b.op("Pow", x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    gate = b.add(curve, 1)
    return b.mul(b.mul(x, gate), 0.5) if g.chance(0.5) else b.mul(b.mul(x, 0.5), gate)


@move(2)
def quantized(g: Draft) -> Value:
    x, b, dtype = _image(g, (4, 2, 3, 5)), g.b, g.one_of(INT8, UINT8)
    axis = g.between(0, x.rank - 1) if b.opset >= 13 and g.chance(0.4) else None
    dims = () if axis is None else static([x.shape[axis]])
    scaling = (
        b.constant(g.numpy.uniform(0.02, 0.1, dims), FLOAT),
        b.constant(g.numpy.integers(0, 9, dims), dtype),
    )
    y = b.op("DequantizeLinear", b.op("QuantizeLinear", x, *scaling, axis=axis), *scaling, axis=axis)
    if g.chance(0.5):
        return y
    per_column = {"axis": 1} if b.opset >= 13 else {}
    scale = _positive(g, 3) if per_column else b.constant(0.1, FLOAT)
    weights = b.op("DequantizeLinear", g.constant(INT8, [*static(y.shape[-1:]), 3]), scale, **per_column)
    return b.op("MatMul", y, weights)


@move(2)
def rare_forms(g: Draft) -> Value:
    """Forms that only a few targets refuse, or that only a few rules look for."""
    b = g.b
    match g.between(0, 6):
        case 0:
            x = _image(g, (3, 4))
            (depth,) = static(x.shape[-1:])
            y = b.op(
                "Gemm",
                b.op("Reshape", x, shape=[-1, depth]),
                g.constant(FLOAT, [depth, 2]),
                g.constant(FLOAT, [2]),
            )
            return b.op("Reshape", y, shape=[*static(x.shape[:-1]), 2])
        case 1:
            x, size = g.input(FLOAT, [1, 2, 18, 10]), g.one_of(9, 2)
            settings: dict[str, Any] = {"strides": [size, size]} if size == 9 else {"pads": [2, 3, 2, 0]}
            return b.op("Conv", x, g.constant(FLOAT, [2, 2, size, size]), **settings)
        case 2:
            padded = b.op("Pad", g.input(FLOAT, [1, 2, 3, 3]), pads=[0, 0, 1, 0, 0, 0, g.between(0, 2), 1])
            return b.op("Conv", padded, g.constant(FLOAT, [2, 2, 2, 2]))
        case 3:
            return b.op(
                "MatMulInteger", g.input(UINT8, [2, 3]), g.constant(UINT8, [3, 2]), b.constant(3, UINT8)
            )
        case 4:
            x = g.input(FLOAT, [2, 3], (-3, 3))
            scaling = b.constant(1e-4, FLOAT), b.constant(0, INT16)
            return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *scaling), *scaling)
        case 5:
            return b.op("Pow", g.pick([FLOAT]), g.input(INT32, (), (0, 3)))
    x = g.pick([FLOAT], (2, 3))
    if not is_static(x.shape):  # a fill of high rank and run-time size
        shape = b.op("Concat", b.op("Shape", x), b.constant([2, 1, 2], INT64), axis=0)
        return b.op("ReduceSum", b.op("ConstantOfShape", shape, value=Tensor.of([0.5], FLOAT)), axes=[0])
    return b.op("RMSNormalization", x, g.constant(FLOAT, x.shape[-1:]))
