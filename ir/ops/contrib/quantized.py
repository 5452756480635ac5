"""Operators on integers that come with their scales and zero points."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ...definition import Trait
from ...dims import Shape, broadcast, plus, resized
from ...drawing import Draw, Fixed, Instance
from ...dtypes import FLOAT, UINT8
from ...graph import Op, Value
from ...parameters import normal_axis
from ...types import TensorType
from ..elementwise import broadcast_pair, no_axes, same_shape
from ..products import matmul_shape
from ..quantization import dequantized_range, quantized_dtype
from ..windows import (
    NEUTRAL,
    convolution_terms,
    convolved_shape,
    drawn_convolution,
    drawn_window,
    pooled_shape,
)
from .declaring import WINDOW, contrib, in_float32, operand


def _scaling(d: Draw, slot: int, optional: bool = False) -> list[Fixed | None]:
    """A scale and a zero point."""
    zero = d.within((), 0, 5, slot)
    return [Fixed(np.array(d.one_of(0.5, 0.25, 0.1, 0.03), np.float32)), d.maybe(zero) if optional else zero]


def _quantizers(d: Draw) -> Instance:
    in_float32(d)
    shape, quantizes = d.shape(2, 3, least=1), d.kind.type == "QuantizeLinear"
    axis = d.maybe(d.between(0, len(shape) - 1))
    each = () if axis is None else (shape[axis],)
    return d.instance(
        d.data(shape), d.within(each, 0.01, 0.5, 1), d.within(each, 0, 5, 2 * quantizes), axis=axis
    )


_QUANTIZER: dict[str, Any] = {
    "variables": {"Q": "uint8 int8 uint16 int16 int4 uint4"},
    "attributes": {"axis": 1},
    "infer": same_shape,
    "coupled_axes": no_axes,
    "draw": _quantizers,
}
_QUANTIZES = (Trait.QUANTIZES, Trait.COUPLES_TYPES, Trait.CORRECTLY_ROUNDED)
contrib(
    "QuantizeLinear",
    "T T Q? -> Q",
    *_QUANTIZES,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    dtype=quantized_dtype,
    **_QUANTIZER,
)
contrib(
    "DequantizeLinear",
    "Q T Q? -> T",
    *_QUANTIZES,
    ranges=dequantized_range,
    **_QUANTIZER,
)


def _pairs(d: Draw) -> Instance:
    shapes = broadcast_pair(d)
    return d.instance(
        *(each for shape in shapes for each in (d.data(shape), *_scaling(d, 0, True))), *_scaling(d, 0, True)
    )


contrib(
    "QLinearAdd QLinearMul",
    "Q float32 Q? Q float32 Q? float32 Q? -> Q",
    Trait.DECIDES,
    draw=_pairs,
    infer=lambda op: broadcast(op.input.shape, operand(op, 3).shape),
)


def _one_operand(d: Draw) -> Instance:
    shape = d.shape(1, 4, least=1)
    return d.instance(
        d.data(shape),
        *_scaling(d, 0, True),
        *_scaling(d, 0),  # onnxruntime aborts without this zero point
        alpha=d.maybe(0.2),
        axis=d.maybe(d.between(0, len(shape) - 1)),
        opset=d.one_of(11, 13),
    )


_ONE = "Q float32 Q? float32 Q? -> Q"
contrib("QLinearSigmoid", _ONE, Trait.DECIDES, infer=same_shape, draw=_one_operand)
contrib(
    "QLinearLeakyRelu", _ONE, Trait.DECIDES, infer=same_shape, draw=_one_operand, attributes={"alpha": 0.01}
)
contrib(
    "QLinearSoftmax",
    _ONE,
    Trait.DECIDES,
    infer=same_shape,
    draw=_one_operand,
    attributes={"axis": -1, "opset": int},
)


def has_channels_last(op: Op) -> bool:
    return op.kind.type == "NhwcMaxPool" or bool(op.attr("channels_last"))


def _in_either_layout(rule: Callable[[Op], Any]) -> Callable[[Op], Shape]:
    def shape(op: Op) -> Shape:
        if not has_channels_last(op):
            return tuple(rule(op))
        batch, *space, channels = op.input.shape
        first = Value("", TensorType(op.input.dtype, (batch, channels, *space)))
        batch, channels, *space = rule(op.rewired([first, *op.inputs[1:]]))
        return batch, *space, channels

    return shape


def _laid_out(d: Draw, shape: tuple[int, ...]) -> tuple[Any, int | None]:
    last = 1 if d.kind.type == "NhwcMaxPool" else d.flag()
    return d.data((shape[0], *shape[2:], shape[1]) if last else shape), last


def _pools(d: Draw) -> Instance:
    space, settings = drawn_window(d, 2)
    image, last = _laid_out(d, (d.between(1, 2), d.between(1, 3), *space))
    if settings["auto_pad"] or settings["dilations"]:  # as for the standard's pools
        settings |= {"pads": None, "dilations": None if settings["auto_pad"] else settings["dilations"]}
    overhangs = None if settings["auto_pad"] else d.one_of(None, None, 1)
    settings |= {"count_include_pad": d.flag(), "channels_last": last, "ceil_mode": overhangs}
    scalings = [] if d.kind.type == "NhwcMaxPool" else [*_scaling(d, 0), *_scaling(d, 0)]
    return d.instance(image, *scalings, **settings)


def _convolutions(d: Draw) -> Instance:
    d.dtypes["Q"] = UINT8
    shape, weights, settings = drawn_convolution(d, 2)
    image, last = _laid_out(d, shape)
    operands = (
        image,
        *_scaling(d, 0),
        d.data(weights, 3),
        *_scaling(d, 3),
        *_scaling(d, 0),
        d.maybe(d.data(weights[:1], 8)),
    )
    return d.instance(*operands, channels_last=last, **settings)


_POOL: dict[str, Any] = {"infer": _in_either_layout(pooled_shape), "draw": _pools, "neutral": NEUTRAL}
_SLIDES = {name: kind for name, kind in WINDOW.items() if name != "dilations"} | {"ceil_mode": 0}
contrib(
    "QLinearAveragePool",
    _ONE,
    Trait.DECIDES,
    attributes={**_SLIDES, "count_include_pad": 0, "channels_last": 0},
    **_POOL,
)
contrib("NhwcMaxPool", "Q -> Q", Trait.EXACT, attributes={**WINDOW, "ceil_mode": 0}, **_POOL)
contrib(
    "QLinearGlobalAveragePool",
    "Q float32 Q float32 Q -> Q",
    Trait.DECIDES,
    attributes={"channels_last": 0},
    draw=_pools,
    infer=_in_either_layout(lambda op: (*op.input.shape[:2], *[1] * (op.input.rank - 2))),
)
contrib(
    "QLinearConv",
    "Q float32 Q W float32 W float32 Q int32? -> Q",
    Trait.CONTRACTS,
    Trait.DECIDES,
    draw=_convolutions,
    attributes={**WINDOW, "group": 1, "channels_last": 0},
    infer=_in_either_layout(convolved_shape),
    terms=convolution_terms,
    told_by_types=("kernel_shape",),
    neutral=NEUTRAL,
)


def _joined_shape(op: Op) -> Shape:
    parts, axis = op.operands[2::3], normal_axis(op.attr("axis"), operand(op, 2).rank)
    return resized(parts[0].shape, axis, reduce(plus, (each.shape[axis] for each in parts)))


def _joins(d: Draw) -> Instance:
    shape = d.shape(1, 3, least=1)
    parts = [each for _ in range(d.between(1, 3)) for each in (d.data(shape, 1), *_scaling(d, 1))]
    return d.instance(*_scaling(d, 1), *parts, axis=d.between(-1, len(shape) - 1))


def _choices(d: Draw) -> Instance:
    shape = d.shape(1, 3, least=1)
    # onnxruntime crashes if only some of these are constants.
    first, second, result = ([each and Fixed(each.array, True) for each in _scaling(d, 1)] for _ in "xyz")
    x, y = (d.data(d.broadcastable(shape), 1) for _ in "xy")
    return d.instance(d.data(shape), x, *first, y, *second, *result)


contrib(
    "QLinearConcat",
    "float32 Q Q float32 Q -> Q",
    Trait.DECIDES,
    attributes={"axis": int},
    infer=_joined_shape,
    draw=_joins,
)
contrib(
    "QLinearWhere",
    "bool Q float32 Q Q float32 Q float32 Q -> Q",
    Trait.DECIDES,
    draw=_choices,
    infer=lambda op: broadcast(*(operand(op, slot).shape for slot in (0, 1, 4))),
)


def _gemm_type(op: Op) -> TensorType:
    rows, columns = op.input.shape[op.attr("transA")], operand(op, 3).shape[1 - op.attr("transB")]
    return TensorType(zero.dtype if (zero := op.optional(8)) else FLOAT, (rows, columns))


def _weight_scaling(d: Draw, slot: int, columns: int) -> tuple[Fixed, Fixed]:
    each = d.one_of((), (columns,))
    return Fixed(d.numpy.choice([0.5, 0.1, 0.03], each).astype(np.float32)), d.within(each, 0, 3, slot)


def _gemms(d: Draw) -> Instance:
    d.dtypes["Q"] = UINT8
    (rows, depth, columns), (first, second) = d.several(3, 1, 4), (d.flag(), d.flag())
    left, right = (
        d.data((rows, depth)[:: -1 if first else 1]),
        d.data((depth, columns)[:: -1 if second else 1], 3),
    )
    return d.instance(
        left,
        *_scaling(d, 0),
        right,
        *_weight_scaling(d, 3, columns),
        d.maybe(d.data([columns], 6)),
        *d.one_of([], _scaling(d, 0)),
        transA=first,
        transB=second,
        alpha=d.maybe(0.5),
    )


contrib(
    "QGemm",
    "Q float32 Q W float32 W int32? float32? Q? -> Y",
    Trait.CONTRACTS,
    Trait.DECIDES,
    variables={"Y": "float32 uint8 int8"},
    attributes={"transA": 0, "transB": 0, "alpha": 1.0},
    infer=_gemm_type,
    draw=_gemms,
    terms=lambda op: op.input.shape[1 - op.attr("transA")],
)


def _float_products(d: Draw) -> Instance:
    d.dtypes |= {"T": FLOAT, "Q": UINT8}
    depth, columns = d.several(2, 1, 4)
    x, weights, (scale, zero) = (
        d.data((*d.shape(1, 2, least=1), depth)),
        d.data((depth, columns), 1),
        _weight_scaling(d, 1, columns),
    )
    bias = d.maybe(d.values([columns], FLOAT))
    if d.kind.type == "DynamicQuantizeMatMul":
        return d.instance(x, weights, scale, d.maybe(zero), bias)
    x_scale, x_zero = _scaling(d, 0, True)
    return d.instance(x, weights, x_scale, scale, x_zero, d.maybe(zero), bias)


_TO_FLOAT: dict[str, Any] = {
    "infer": lambda op: matmul_shape(op.input.shape, operand(op, 1).shape),
    "terms": lambda op: op.input.shape[-1],
    "draw": _float_products,
}
contrib("MatMulIntegerToFloat", "Q W T T Q? W? T? -> T", Trait.CONTRACTS, **_TO_FLOAT)
contrib(
    "DynamicQuantizeMatMul",
    "T W T W? T? -> T",
    Trait.CONTRACTS,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    **_TO_FLOAT,
)
