"""Fused norms, activations and products, taken apart again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import INT32, Op, Value, ops, require, static

from ...engine import Builder, rule
from ..activations import gelu_of
from ..facts import BUT_LAYOUT, counter, flag
from ..integer_products import in_floats
from ..normalisation import rms_norm
from ..scaling import scaled_product
from ..tables import along


def _summed(b: Builder, *terms: Value | None) -> Value:
    return reduce(b.add, filter(None, terms))


@rule(
    "com.microsoft.SkipLayerNormalization(x, skip, scale, optional(shift), optional(bias), epsilon=epsilon)",
    mends=Cause,
    rounds=True,
    within=4,
)
def skip_norm_as_sum(
    x: Value, skip: Value, scale: Value, shift: Value | None, bias: Value | None, epsilon: float, b: Builder
) -> list[Value | None]:
    """Add, and normalise the last axis."""
    total = _summed(b, x, skip, bias)
    return [_normalised(b, total, scale, shift, epsilon), None, None, total]


@rule(
    "com.microsoft.SkipSimplifiedLayerNormalization(x, skip, scale, optional(bias), epsilon=epsilon)",
    mends=Cause,
    rounds=True,
    within=4,
)
def simplified_skip_norm_as_sum(
    x: Value, skip: Value, scale: Value, bias: Value | None, epsilon: float, b: Builder
) -> list[Value | None]:
    """Add, and divide by the root of the mean square."""
    total = _summed(b, x, skip, bias)
    return [rms_norm(b, total, scale, -1, epsilon), None, None, total]


def _normalised(b: Builder, x: Value, scale: Value, shift: Value | None, epsilon: float) -> Value:
    return b.op("LayerNormalization", x, scale, shift, epsilon=epsilon)


@rule(
    "ai.onnx.SimplifiedLayerNormalization(x, scale, axis=axis, epsilon=epsilon)",
    rounds=True,
    within=4,
    ignores="stash_type",
)
def simplified_norm_as_standard(
    x: Value, scale: Value, axis: int, epsilon: float, b: Builder
) -> Value | None:
    """It is the standard's RMSNormalization, where the opset has that."""
    return b.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon) if b.opset >= 23 else None


@rule(
    "com.microsoft.EmbedLayerNormalization",
    "com.microsoft.QEmbedLayerNormalization",
    mends=Cause,
    rounds=True,
    within=4,
    ignores="mask_index_type",
)
def embeddings_as_gathers(op: Op, b: Builder) -> list[Value | None]:
    """Look up words, positions and segments, add them and normalise. The second result counts the ones of the mask."""
    ids, segments, mask = op.input, op.optional(1), op.optional(7)
    floats, places = [op.optional(slot) for slot in range(2, 7)], None
    if op.kind.type == "EmbedLayerNormalization":
        places = op.optional(8)
    else:
        scalings = [(op.optional(8 + n), op.optional(13 + n)) for n in range(5)]
        floats = [
            v and s and in_floats(b, v, s, zero, 0) for v, (s, zero) in zip(floats, scalings, strict=True)
        ]
    words, positions, kinds, scale, shift = floats
    assert words and positions and scale
    by_place = (
        b.op("Gather", positions, places) if places else b.slice(positions, 0, 0, static(ids.shape[1:])[0])
    )
    total = _summed(
        b, b.op("Gather", words, ids), by_place, segments and kinds and b.op("Gather", kinds, segments)
    )
    count = b.expand(b.constant(0, INT32), ids.shape[:1])
    if mask is not None:
        ones = flag(b, "Equal", mask, 1, counter(b, static(mask.shape[1:])[0]))
        count = b.cast(b.reduce("ReduceSum", ones, [1], keep=False), INT32)
    return [_normalised(b, total, scale, shift, op.attr("epsilon")), count, total]


@rule(
    "com.microsoft.Gelu",
    "com.microsoft.BiasGelu",
    "com.microsoft.FastGelu",
    mends=Cause,
    rounds=True,
    within=4,
    floor=1,
)
def fused_gelu_as_standard(op: Op, b: Builder) -> Value:
    """Add the bias, and apply the standard's Gelu. The fast one is its tanh form."""
    x, form = _summed(b, *op.operands), "tanh" if op.kind.type == "FastGelu" else "none"
    return b.op("Gelu", x, approximate=form) if b.opset >= 20 else gelu_of(b, x, form)


@rule("com.microsoft.QuickGelu(x, alpha=alpha)", mends=BUT_LAYOUT, rounds=True, within=4)
def quick_gelu_as_gate(x: Value, alpha: float, b: Builder) -> Value:
    """x sigmoid(alpha x)."""
    return b.mul(x, b.op("Sigmoid", x if alpha == 1 else b.mul(x, alpha)))


@rule("ai.onnx.ImageScaler(x, scale=scale, bias=bias)", mends=Cause, rounds=True, within=2)
def image_scaler_spelled_out(x: Value, scale: float, bias: Any, b: Builder) -> Value:
    """scale x, plus a bias for each channel."""
    return b.add(b.mul(x, scale), along(bias or [0], 1, x.rank))


@rule("ai.onnx.Affine(x, alpha=alpha, beta=beta)", mends=Cause, rounds=True, within=2)
def affine_spelled_out(x: Value, alpha: float, beta: float, b: Builder) -> Value:
    """alpha x + beta."""
    return b.add(b.mul(x, alpha), beta)


# The settings that each activation takes, in the order in which a FusedConv lists them.
_SETTINGS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(b: Builder, op: Op, x: Value, numbers: Callable[[Sequence[str]], Sequence[Any]]) -> Value:
    name = op.attr("activation")
    if not name:
        return x
    require(name in _SETTINGS, f"its activation {name!r} is unknown")
    given = numbers(_SETTINGS[name])
    require(len(given) == len(_SETTINGS[name]) and None not in given, f"it has not the settings of {name}")
    return b.op(name, x, **dict(zip(_SETTINGS[name], given, strict=True)))


def window_settings(op: Op) -> dict[str, Any]:
    """The geometry of a convolution or pool, for the standard's op."""
    found = {
        name: op.attr(name)
        for name in ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")
    }
    return {name: item for name, item in found.items() if item and item != "NOTSET"}


@rule(
    "com.microsoft.FusedConv(x, weights, optional(bias), optional(summand))",
    mends=Cause,
    rounds=True,
    within=4,
)
def fused_conv_taken_apart(
    op: Op, x: Value, weights: Value, bias: Value | None, summand: Value | None, b: Builder
) -> Value:
    """Convolve, add, and activate."""
    made = b.op("Conv", x, weights, bias, **window_settings(op), group=op.attr("group"))
    return _activated(b, op, _summed(b, made, summand), lambda _: op.attr("activation_params", ()))


@rule("com.microsoft.FusedGemm(left, right, optional(bias))", mends=Cause, rounds=True, within=4)
def fused_gemm_taken_apart(op: Op, left: Value, right: Value, bias: Value | None, b: Builder) -> Value:
    """Multiply, and activate."""
    made = b.op(
        "Gemm", left, right, bias, **{name: op.attr(name) for name in ("alpha", "beta", "transA", "transB")}
    )
    return _activated(b, op, made, lambda names: [op.attr(f"activation_{name}") for name in names])


@rule("com.microsoft.FusedMatMul(left, right, alpha=alpha)", mends=Cause, rounds=True, within=4)
def fused_matmul_taken_apart(op: Op, left: Value, right: Value, alpha: float, b: Builder) -> Value:
    """Transpose, multiply, and scale."""
    sides = [
        b.transpose(x, ops.contrib.fused.matrix_order(op, side)) for x, side in ((left, "A"), (right, "B"))
    ]
    return scaled_product(b, partial(b.op, "MatMul"), sides[0], sides[1], alpha)
