"""What the optimiser fuses: norms with their sums, activations, and products with what follows them."""

from __future__ import annotations

from typing import Any

from ...definition import Trait
from ...dims import Dim, Shape, plus
from ...drawing import Draw, Instance
from ...dtypes import FLOAT
from ...graph import Op
from ...intervals import ANYTHING, positions
from ...types import TensorType
from ..elementwise import no_axes, one_operand, same_shape
from ..normalisation import coupled_count, trailing_axes
from ..products import matmul_shape
from ..windows import CONVOLUTION, convolution_terms, convolved_shape, drawn_convolution
from .declaring import WINDOW, contrib, in_float32, operand


def _normalised_types(op: Op) -> list[Any]:
    shape, axes = op.input.shape, trailing_axes(op)
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return [TensorType(op.operands[1].dtype, shape), *[TensorType(FLOAT, reduced)] * 2]


def _simplified_norms(d: Draw) -> Instance:
    shape = d.shape(2, 4, least=1)
    axis = d.one_of(-1, -1, len(shape) - 2)
    return d.instance(
        d.data(shape), d.data(shape[axis:]), axis=axis, epsilon=d.maybe(1e-3), stash_type=d.maybe(1)
    )


_NORM: dict[str, Any] = {
    "domain": "ai.onnx",  # onnxruntime registers them in the standard's own
    "attributes": {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
    "infer": _normalised_types,
    "coupled_axes": trailing_axes,
    "terms": coupled_count,
}
contrib(
    "SimplifiedLayerNormalization",
    "T T -> T float32?",
    Trait.OPEN_ON_INFINITY,
    draw=_simplified_norms,
    **_NORM,
)
# It had this one before the standard did, in opset 17.
contrib("LayerNormalization", "T T T? -> T float32? float32?", Trait.OPEN_ON_INFINITY, **_NORM)


def _skip_norm_shapes(op: Op) -> list[Shape]:
    statistics = (*op.input.shape[:-1], 1)
    return [op.input.shape, statistics, statistics, op.input.shape]


def _skip_norms(d: Draw) -> Instance:
    in_float32(d)
    shape = (*d.several(2, 1, 3), d.between(2, 5))
    vectors = [d.data(shape[2:]), *(d.maybe(d.data(shape[2:])) for _ in d.kind.operands[3:])]
    skip = d.data(d.one_of(shape, shape, (1, *shape[1:]), shape[1:]))
    return d.instance(d.data(shape), skip, *vectors, epsilon=d.maybe(1e-3))


_SKIP: dict[str, Any] = {
    "attributes": {"epsilon": 1e-12},
    "infer": _skip_norm_shapes,
    "terms": lambda op: op.input.shape[-1],
    "draw": _skip_norms,
}
contrib("SkipLayerNormalization", "T T T T? T? -> T float32? float32? T?", Trait.OPEN_ON_INFINITY, **_SKIP)
contrib(
    "SkipSimplifiedLayerNormalization", "T T T T? -> T float32? float32? T?", Trait.OPEN_ON_INFINITY, **_SKIP
)


def _embedded_shapes(op: Op) -> list[Shape]:
    shape = (*op.input.shape, operand(op, 2).shape[1])
    return [shape, shape[:1], shape]


def _tables(op: Op) -> dict[int, Dim]:
    slots = {0: 2, 1: 4} | ({8: 3} if op.kind.type == "EmbedLayerNormalization" else {})
    return {slot: table.shape[0] for slot, place in slots.items() if (table := op.optional(place))}


def _embeddings(d: Draw) -> Instance:
    in_float32(d)
    shape, width, segments = d.several(2, 1, 3), d.between(2, 5), d.chance()
    quantized = d.kind.type != "EmbedLayerNormalization"
    tables = [d.data((5, width), 2), d.data((4, width), 2), d.data((2, width), 2) if segments else None]
    operands = [d.within(shape, 0, 4), d.within(shape, 0, 1) if segments else None, *tables]
    operands += [d.data([width], 2), d.data([width], 2), d.maybe(d.within(shape, 0, 1))]
    if not quantized:
        return d.instance(
            *operands,
            d.maybe(d.within(shape, 0, 3)),
            results=d.between(2, 3),
            epsilon=d.maybe(1e-3),
            mask_index_type=d.maybe(1),
        )
    for items, slot in (((0.5, 0.25, 0.1, 0.5, 0.03), 8), ((1, 2, 3, 0, 4), 13)):
        operands += [
            d.fixed(item, slot) if segments or place != 2 else None for place, item in enumerate(items)
        ]
    return d.instance(*operands, results=2, epsilon=d.maybe(1e-3))


_EMBEDS: dict[str, Any] = {
    "infer": _embedded_shapes,
    "ranges": lambda op, of: [ANYTHING, positions(plus(op.input.shape[1], 1))],
    "lookups": _tables,
    "counting_slots": (7,),
    "terms": lambda op: operand(op, 2).shape[1],
    "draw": _embeddings,
}
contrib(
    "EmbedLayerNormalization",
    "int32 int32? T T T? T T int32? int32? -> T int32? T?",
    Trait.OPEN_ON_INFINITY,
    Trait.CAN_FAIL,
    attributes={"epsilon": 1e-12, "mask_index_type": 1},
    **_EMBEDS,
)
contrib(
    "QEmbedLayerNormalization",
    "int32 int32? W W W? W W int32? T T T? T T W W W? W W -> T int32",
    Trait.OPEN_ON_INFINITY,
    attributes={"epsilon": 1e-12},
    variables={"W": "uint8", "T": "float32"},
    **_EMBEDS,
)


def _with_bias(d: Draw) -> Instance:
    in_float32(d)
    shape = d.shape(1, 4, least=1)
    bias = d.data(shape[-1:]) if d.kind.type == "BiasGelu" or d.chance() else None
    return d.instance(d.data(shape), bias)


_ACTIVATION: dict[str, Any] = {"infer": same_shape, "coupled_axes": no_axes}
_CURVES = (Trait.CANCELS, Trait.OPEN_ON_INFINITY)
contrib("Gelu", "T -> T", Trait.UNARY, *_CURVES, draw=one_operand(), **_ACTIVATION)
contrib(
    "QuickGelu",
    "T -> T",
    Trait.UNARY,
    *_CURVES,
    attributes={"alpha": 1.702},
    draw=one_operand(alpha=(1.0,)),
    **_ACTIVATION,
)
contrib("BiasGelu", "T T -> T", *_CURVES, draw=_with_bias, **_ACTIVATION)
contrib("FastGelu", "T T? -> T", *_CURVES, draw=_with_bias, **_ACTIVATION)
# Experiments of the first opsets, which onnxruntime still runs.
contrib(
    "ImageScaler", "T -> T", domain="ai.onnx", attributes={"scale": 1.0, "bias": list[float]}, **_ACTIVATION
)
contrib("Affine", "T -> T", domain="ai.onnx", attributes={"alpha": 1.0, "beta": 0.0}, **_ACTIVATION)

_FUSED_ACTIVATIONS = {"Relu": (), "Tanh": (), "Sigmoid": (), "LeakyRelu": (0.1,), "HardSigmoid": (0.3, 0.4)}


def _fused_convolutions(d: Draw) -> Instance:
    in_float32(d)
    image, weights, settings = drawn_convolution(d, 2)
    name, numbers = d.one_of(*_FUSED_ACTIVATIONS.items(), ("Clip", (0.0, 6.0)))
    summand = None
    if d.chance(0.3):
        settings |= {"auto_pad": "SAME_UPPER", "strides": None, "dilations": None, "pads": None}
        summand = d.data((image[0], weights[0], *image[2:]))
    operands = d.data(image), d.data(weights), d.maybe(d.data(weights[:1])), summand
    return d.instance(*operands, activation=name, activation_params=numbers or None, **settings)


contrib(
    "FusedConv",
    "T T T? T? -> T",
    Trait.CONTRACTS,
    Trait.CANCELS,
    infer=convolved_shape,
    terms=convolution_terms,
    draw=_fused_convolutions,
    attributes={**WINDOW, "group": 1, "activation": str, "activation_params": list[float]},
    **CONVOLUTION,
)


def matrix_order(op: Op, side: str) -> list[int]:
    """The permutation that makes an operand of a fused product a stack of plain matrices."""
    order = list(range(operand(op, side == "B").rank))
    rolled, swapped = op.attr(f"transBatch{side}"), op.attr(f"trans{side}")
    order = [*order[1:-1], order[0], order[-1]] if rolled and len(order) > 2 else order
    return [*order[:-2], *order[-2:][::-1]] if swapped else order


def _fused_product_shape(op: Op) -> Shape:
    left, right = (
        tuple(operand(op, side == "B").shape[axis] for axis in matrix_order(op, side)) for side in "AB"
    )
    return matmul_shape(left, right)


def _product_terms(op: Op) -> Dim:
    return op.input.shape[matrix_order(op, "A")[-1]]


def _fused_products(d: Draw) -> Instance:
    in_float32(d)
    (rows, depth, columns), gemm = d.several(3, 1, 4), d.kind.type == "FusedGemm"
    batch = () if gemm else d.shape(0, 2, least=1)
    settings: dict[str, Any] = {"alpha": d.maybe(0.5), "beta": d.maybe(2.0)}
    shapes = []
    for side, matrix in (("A", (rows, depth)), ("B", (depth, columns))):
        swapped, rolled = d.flag(), d.flag() if batch else None
        first, last = matrix[:: -1 if swapped else 1]
        shapes.append((first, *batch, last) if rolled else (*batch, first, last))
        settings |= {f"trans{side}": swapped, f"transBatch{side}": rolled}
    if not gemm:
        return d.instance(*map(d.data, shapes), **settings)
    name, numbers = d.one_of(*_FUSED_ACTIVATIONS.items(), ("Selu", (1.5, None, 1.1)))
    settings |= zip(("activation_alpha", "activation_beta", "activation_gamma"), numbers, strict=False)
    return d.instance(*map(d.data, shapes), d.maybe(d.data([columns])), activation=name, **settings)


_PRODUCT: dict[str, Any] = {"infer": _fused_product_shape, "terms": _product_terms, "draw": _fused_products}
_TRANSPOSES = {"transA": 0, "transB": 0, "alpha": 1.0}
contrib(
    "FusedMatMul",
    "T T -> T",
    Trait.CONTRACTS,
    attributes={**_TRANSPOSES, "transBatchA": 0, "transBatchB": 0},
    **_PRODUCT,
)
contrib(
    "FusedGemm",
    "T T T? -> T",
    Trait.CONTRACTS,
    Trait.CANCELS,
    **_PRODUCT,
    attributes={
        **_TRANSPOSES,
        "beta": 1.0,
        "activation": str,
        **{f"activation_{n}": float for n in ("alpha", "beta", "gamma")},
    },
)
