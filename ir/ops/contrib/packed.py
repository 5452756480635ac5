"""Weights of a few bits each, in blocks that share a scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...definition import Trait
from ...dims import Shape
from ...drawing import Draw, Fixed, Instance
from ...dtypes import UINT8
from ...graph import Op
from ...parameters import normal_axis
from .declaring import contrib, in_float32, operand


def _packed_products(d: Draw) -> Instance:
    in_float32(d)
    bits, size, columns = d.one_of(4, 4, 4, 8, 2), d.one_of(16, 32), d.between(1, 4)
    depth = d.one_of(size, 2 * size, 3 * size, 2 * size - 8)
    blocks, in_order = -(-depth // size), np.arange(depth, dtype=np.int32) // size
    weights, scales = (
        d.within((columns, blocks, size * bits // 8), 0, 255, 1),
        d.within(d.one_of([columns * blocks], (columns, blocks)), -0.2, 0.2),
    )
    zeros = d.one_of(
        None,
        d.within([columns * -(-blocks * bits // 8)], 0, 255, 1),
        d.within(scales.array.shape, 0, 9) if bits == 4 else None,
    )
    return d.instance(
        d.within((*d.shape(0, 2, least=1), depth), -2, 2),
        weights,
        scales,
        zeros,
        Fixed(d.one_of(in_order, d.numpy.permutation(in_order), d.numpy.choice(in_order, depth)), True)
        if bits == 4 and d.chance(0.3)
        else None,
        d.maybe(d.data([columns])),
        K=depth,
        N=columns,
        bits=bits,
        block_size=size,
        accuracy_level=d.one_of(None, 0, 1, 4) if bits > 2 else None,
    )


_PACKED: dict[str, Any] = {
    "infer": lambda op: (*op.input.shape[:-1], op.attr("N") + 0),
    "terms": lambda op: op.input.shape[-1],
    "coupled_axes": lambda op: (op.input.rank - 1,),
}
contrib(
    "MatMulNBits",
    "T uint8 T Z? int32? T? -> T",
    Trait.CONTRACTS,
    Trait.UNPACKS,
    variables={"Z": "uint8 float32 float16"},
    attributes={"K": int, "N": int, "bits": 4, "block_size": int, "accuracy_level": 0, "weight_prepacked": 0},
    draw=_packed_products,
    **_PACKED,
)


def _coded_products(d: Draw) -> Instance:
    in_float32(d)
    depth, columns = d.one_of(16, 24, 32), d.between(1, 3)
    return d.instance(
        d.within((*d.shape(1, 2, least=1), depth), -2, 2),
        d.within([depth * columns // 2], 0, 255, 1),
        d.within([-(-depth * columns // 16)], 0.1, 1),
        K=depth,
        N=columns,
        block_size=16,
        quant_type=d.between(0, 1),
        transB=d.maybe(1),
    )


contrib(
    "MatMulBnb4",
    "T uint8 T -> T",
    Trait.CONTRACTS,
    draw=_coded_products,
    **_PACKED,
    attributes={"K": int, "N": int, "block_size": int, "quant_type": int, "transB": 1, "training_mode": 0},
)


def unpacked_shape(op: Op) -> Shape:
    """Of the table of a GatherBlockQuantized. Bytes hold several entries along its last axis."""
    *outer, last = op.input.shape
    return *outer, last * (8 // op.attr("bits") if op.input.dtype is UINT8 else 1)


def _gathered_blocks(op: Op) -> Shape:
    shape, axis = unpacked_shape(op), normal_axis(op.attr("gather_axis"), op.input.rank)
    return *shape[:axis], *operand(op, 1).shape, *shape[axis + 1 :]


def _block_gathers(d: Draw) -> Instance:
    in_float32(d)
    d.dtypes["W"], bits, rows, blocks = UINT8, d.one_of(4, 4, 8), d.between(1, 4), d.one_of(2, 4)
    zeros = d.maybe(d.within((rows, blocks * bits // 8), 0, 255))
    return d.instance(
        d.within((rows, blocks * 2 * bits), 0, 255),
        d.within(d.shape(1, 2, least=1), -rows, rows - 1, 1),
        d.within((rows, blocks), -0.2, 0.2, 2),
        zeros,
        bits=bits,
        block_size=16,
        gather_axis=d.maybe(0),
        quantize_axis=d.maybe(1),
    )


contrib(
    "GatherBlockQuantized",
    "W I T W? -> T",
    Trait.UNPACKS,
    Trait.CAN_FAIL,
    variables={"W": "uint8 int4 uint4", "I": "int32 int64"},
    attributes={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    infer=_gathered_blocks,
    draw=_block_gathers,
    lookups=lambda op: {1: op.input.shape[op.attr("gather_axis")]},
)
