"""Operators between floats and integers with a scale, and those that compute on such integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..definition import Param, Statement, Trait, VersionStep, define
from ..dims import Shape, product, resized, static
from ..drawing import Draw, Fixed, Instance
from ..dtypes import FLOAT, INT8, INT32, UINT8, DType
from ..errors import Declined, NeedsOpset, require
from ..graph import Op, Value
from ..intervals import ANYTHING, Lookup, Range, add, loosened, multiply, negate
from ..parameters import axis_of
from ..payloads import Array
from ..shapes import contents
from .casts import named_dtype
from .elementwise import same_shape
from .products import matmul_shape, matmul_shapes
from .windows import CONVOLUTION, convolution_terms, convolved_shape, drawn_convolution


def quantized_axis(op: Op) -> int | None:
    """The axis along which a quantizer's scale varies."""
    if not op.has(Trait.QUANTIZES):
        return None
    blocks, _ = op.attr("block_size"), op.attr("axis")  # with one scale, neither says anything
    if product(op.operands[1].shape) == 1:
        return None
    if blocks or op.operands[1].rank != 1:
        raise Declined("it is quantized in blocks")
    return axis_of(op)


def dequantizer_of(value: Value, producer: Callable[[Value], Op | None]) -> Op | None:
    """The op on whose steps all its elements lie, since they were only moved or rectified after it."""
    source = producer(value)
    while source and (source.has(Trait.REARRANGES) or source.code == "Relu"):
        source = producer(source.input)
    return source if source and source.kind.type == "DequantizeLinear" else None


def spread(op: Op, per_group: Array) -> Array:
    """A scale or zero point in a shape that broadcasts to the first operand."""
    blocks, _ = op.attr("block_size"), op.attr("axis")
    if per_group.size == 1:
        return per_group.reshape(())
    axis = axis_of(op)
    if blocks:
        return np.asarray(np.take(per_group, np.arange(static(op.input.shape)[axis]) // blocks, axis))
    return per_group.reshape(-1, *[1] * (op.input.rank - axis - 1))


def quantized_dtype(op: Op) -> DType | None:
    zero = op.optional(2)
    return named_dtype(op, "output_dtype") or (zero.dtype if zero else UINT8)


def _quantized(op: Op, x: Array, scale: Array, zero: Array | None = None) -> Any:
    plain = op.output.dtype.is_integer and x.dtype == scale.dtype == np.float32 and not op.attr("precision")
    require(plain, "runtimes divide in different precisions")
    steps = np.rint(x / spread(op, scale)) + (0 if zero is None else spread(op, zero).astype(np.float32))
    return np.clip(steps, *op.output.dtype.bounds)


def dequantized_range(op: Op, of: Lookup) -> Range:
    if not op.input.dtype.is_integer:
        return ANYTHING
    zero = op.optional(2)
    steps = add(of(op.input), negate(of(zero))) if zero else of(op.input)
    scaled = loosened(multiply(steps, of(op.operands[1])), 4 * op.output.dtype.epsilon)
    return scaled._replace(integral=False, may_be_negative_zero=True)


def _one_scale(s: Statement) -> None:
    if quantized_axis(s.op) is not None:
        raise NeedsOpset("before opset 13, a quantizer has one scale")
    s.settings["axis"] = None


def _scales(d: Draw, shape: tuple[int, ...], slot: int) -> Fixed:
    return d.fixed(d.numpy.choice([0.5, 0.25, 0.1, 0.03], shape), slot)


def _quantizers(d: Draw) -> Instance:
    shape, axis, blocks = d.shape(1, 4, least=1), None, None
    each: tuple[int, ...] = ()
    if d.has("axis") and d.chance():
        axis = d.axis(len(shape))
        blocks = 2 if d.has("block_size") and d.chance(0.3) else None
        each = static(resized(shape, axis, -(-shape[axis] // 2))) if blocks else (shape[axis],)
    quantizes = d.kind.type == "QuantizeLinear"
    if quantizes:  # runtimes want the operand and the scale in one type
        d.dtypes.setdefault(d.kind.operand(0).variable, FLOAT)
        d.dtypes.setdefault(d.kind.operand(1).variable, d.dtype())
    scale, zero = _scales(d, each, 1), d.within(each, 0, 5 * (d.dtype(2) is not INT32), 2)
    return d.instance(
        d.data(shape),
        scale,
        zero if d.chance(0.7) or blocks else None,
        axis=axis,
        block_size=blocks,
        saturate=d.maybe(1),
        precision=d.maybe(0),
        output_dtype=d.maybe(0),
    )


_QUANTIZER: dict[str, Any] = {
    "steps": [VersionStep(13, down=_one_scale)],
    "infer": same_shape,
    "coupled_axes": lambda op: (),
    "draw": _quantizers,
    "told_by_types": ("output_dtype",),
}
_QUANTIZES = (Trait.QUANTIZES, Trait.COUPLES_TYPES, Trait.CORRECTLY_ROUNDED)
define(
    "QuantizeLinear",
    *_QUANTIZES,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    dtype=quantized_dtype,
    fold=_quantized,
    **_QUANTIZER,
)
# It has no fold, so that quantized weights stay quantized.
define(
    "DequantizeLinear",
    *_QUANTIZES,
    dtype=lambda op: named_dtype(op, "output_dtype") or op.operands[1].dtype,
    ranges=dequantized_range,
    **_QUANTIZER,
)
define(
    "DynamicQuantizeLinear",
    Trait.SOUND_BODY,
    Trait.DECIDES,
    Trait.OPEN_ON_NAN,
    Trait.OPEN_ON_INFINITY,
    infer=lambda op: [op.input.shape, (), ()],
    draw=lambda d: d.instance(d.data(d.shape(1, least=1)), results=3),
)


def _zero(d: Draw, slot: int, shape: tuple[int, ...] = ()) -> Fixed:
    return d.within(shape, -3, 9, slot)


def _integer_products(d: Draw) -> Instance:
    left, right = matmul_shapes(d, least=1)
    columns = right[-1:] if len(right) == 2 and d.chance(0.3) else ()
    return d.instance(d.data(left), d.data(right, 1), d.maybe(_zero(d, 2)), d.maybe(_zero(d, 3, columns)))


def _integer_convolutions(d: Draw) -> Instance:
    image, weights, settings = drawn_convolution(d)
    return d.instance(
        d.data(image), d.data(weights, 1), d.maybe(_zero(d, 2)), d.maybe(_zero(d, 3)), **settings
    )


def _scaled_operands(
    d: Draw, left: tuple[int, ...], right: tuple[int, ...], each: tuple[int, ...]
) -> list[Any]:
    """Two operands and the result, each with a scale and a zero point."""
    d.dtypes.setdefault("T3", d.dtype())
    d.dtypes.setdefault("T2", INT8 if d.dtype() is INT8 else d.one_of(INT8, UINT8))
    second_zero = d.fixed(np.full(each, d.between(0, 3)), 5)
    return [
        *(d.data(left), _scales(d, (), 1), _zero(d, 2)),
        *(d.data(right, 3), _scales(d, each, 4), second_zero),
        *(_scales(d, (), 6), _zero(d, 7)),
    ]


def _scaled_convolutions(d: Draw) -> Instance:
    image, weights, settings = drawn_convolution(d)
    operands = _scaled_operands(d, image, weights, d.one_of((), weights[:1]))
    return d.instance(*operands, d.maybe(d.data(weights[:1], 8)), **settings)


_MATRICES: dict[str, Any] = {
    "terms": lambda op: op.input.shape[-1],
    "coupled_axes": lambda op: (op.input.rank - 1,),
}
_IMAGES: dict[str, Any] = {"infer": convolved_shape, "terms": convolution_terms, **CONVOLUTION}
define(
    "MatMulInteger",
    Trait.CONTRACTS,
    Trait.EXACT,
    infer=lambda op: matmul_shape(op.input.shape, op.operands[1].shape),
    draw=_integer_products,
    **_MATRICES,
)
define("ConvInteger", Trait.CONTRACTS, Trait.EXACT, draw=_integer_convolutions, **_IMAGES)
define(
    "QLinearMatMul",
    Trait.CONTRACTS,
    Trait.DECIDES,
    infer=lambda op: matmul_shape(op.input.shape, op.operands[3].shape),
    draw=lambda d: d.instance(*_scaled_operands(d, *matmul_shapes(d, least=1), ())),
    **_MATRICES,
)
define("QLinearConv", Trait.CONTRACTS, Trait.DECIDES, draw=_scaled_convolutions, **_IMAGES)


def _group_bits(op: Op) -> tuple[int, int]:
    """How many codes are packed together, and into how many bits."""
    if op.attr("bits"):
        return 1, op.attr("bits")
    size = op.attr("group_size", 0)
    require(0 < size < 64, "it has no width")
    return size, (op.attr("radix", 2) ** size - 1).bit_length()


def _packed_shape(op: Op) -> Shape:
    (size, width), axis = _group_bits(op), axis_of(op)
    count, word = op.input.shape[axis], named_dtype(op, "output_type") or UINT8
    words = -(-(-(-count // size) * width) // word.bits) if isinstance(count, int) else None
    return resized(op.input.shape, axis, contents.as_size(words))


def _widths(d: Draw) -> tuple[dict[str, int], int]:
    """Settings, and the bits that they give to four codes."""
    bits = d.between(2, 8)
    return d.one_of(({"bits": bits}, 4 * bits), ({"radix": 3, "group_size": 2}, 8))


def _packs(d: Draw) -> Instance:
    shape = d.shape(1, 3)
    word = d.maybe(int(DType.UINT32))
    return d.instance(d.within(shape, 0, 2), axis=d.axis(len(shape)), output_type=word, **_widths(d)[0])


def _unpacks(d: Draw) -> Instance:
    shape, (settings, bits) = d.shape(1, 3), _widths(d)
    axis = d.axis(len(shape))
    return d.instance(
        d.within(static(resized(shape, axis, -(-bits // d.dtype().bits))), 0, 2),
        count=4,
        axis=axis,
        **settings,
    )


def _packed_blocks(d: Draw) -> Instance:
    block = [0, 60, *d.several(32, 0, 255)]  # a float16 scale of 1, and 32 codes
    return d.instance(
        d.fixed(block, 0), format="gguf:q8_0", shape=[1, 32], output_dtype=d.maybe(int(d.result_dtype()))
    )


define(
    "Pack",
    Trait.SOUND_BODY,
    Trait.EXACT,
    dtype=lambda op: named_dtype(op, "output_type"),
    infer=_packed_shape,
    draw=_packs,
)
define(
    "Unpack",
    Trait.SOUND_BODY,
    Trait.EXACT,
    parameters=[Param("count", scalar=True)],
    infer=lambda op: resized(op.input.shape, axis_of(op), contents.sizes_in(op.operands[1])[0]),
    draw=_unpacks,
)
define(
    "DequantizePacked",
    dtype=lambda op: named_dtype(op, "output_dtype"),
    infer=lambda op: tuple(op.attr("shape")),
    draw=_packed_blocks,
)
