"""The integers that a target takes around a product, found by asking it about one."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np

from ..backend import BackendHandler
from ..ir import FLOAT, INT8, INT16, INT32, UINT8, UINT16, Declined, DType, GraphBuilder, Module, Value
from ..passes import illegal_ops

WIDTHS = {"int8": (UINT8, INT8), "int16": (UINT16, INT16)}


class Scheme(NamedTuple):
    activations: DType
    symmetric: bool
    per_channel: bool  # of the weights, which are int8
    bias: bool  # whether that is int32
    reduced_range: bool  # of the weights, to 7 bits

    @property
    def headroom(self) -> int:
        """Of 16 bits, one is better spent on values beyond those that calibration saw."""
        return 2 if self.activations.bits > 8 else 1


def scheme_for(handler: BackendHandler, width: str, opset: int) -> Scheme:
    """The most accurate that it takes."""
    for per_channel, reduced, symmetric in product((True, False), (False, True), (False, True)):
        for dtype, bias in product(WIDTHS[width][symmetric:], (True, False)):
            scheme = Scheme(dtype, symmetric, per_channel, bias, reduced)
            if not illegal_ops(_probe(scheme, opset), handler):
                return scheme
    raise Declined(f"{handler.name} takes no convolution between quantizers of {width}")


def _probe(scheme: Scheme, opset: int) -> Module:
    b, channels, most = GraphBuilder(opset), 16, 64 if scheme.reduced_range else 127

    def pair(x: Value) -> Value:
        scaling = b.constant(0.1, FLOAT), b.constant(0 if scheme.symmetric else 3, scheme.activations)
        return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *scaling), *scaling)

    def stored(shape: tuple[int, ...], dtype: DType) -> Value:
        each = (channels,) if scheme.per_channel else ()
        scaling = b.constant(np.full(each, 0.1), FLOAT), b.constant(np.zeros(each), dtype)
        steps = np.resize([-most, most], shape)
        return b.op("DequantizeLinear", b.constant(steps, dtype), *scaling, axis=0 if each else None)

    x = pair(b.input("x", FLOAT, (1, channels, 8, 8)))
    bias = stored((channels,), INT32) if scheme.bias else b.constant(np.ones(channels), FLOAT)
    return b.module(
        {"y": pair(b.op("Conv", x, stored((channels, channels, 1, 1), INT8), bias, kernel_shape=[1, 1]))}
    )
