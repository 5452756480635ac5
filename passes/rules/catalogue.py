"""The built-in rules, by what they are for. A new rule in any of these modules is found by itself."""

from __future__ import annotations

from ..engine import Family, RuleSet
from . import (
    activations,
    arithmetic,
    casts,
    comparisons,
    convolutions,
    emptiness,
    extremes,
    functions,
    half_range,
    indexing,
    integer_products,
    logic,
    movement,
    normalisation,
    powers,
    products,
    quantization,
    quantized_operators,
    reductions,
    spellings,
    versions,
    views,
    windows,
)
from .layout import along_axes, elementwise, matmul, spatial, transposes
from .simplify import FUSE, SIMPLIFY, identities


def _without(rules: RuleSet, others: RuleSet) -> RuleSet:
    left_out = frozenset(others)
    return rules.where(lambda each: each not in left_out)


def _rare(module: str, codes: str) -> Family:
    """Most models have none of these ops, or none that their target refuses."""
    return Family(f"{__package__}.{module}", tuple(codes.split()))


_ML, _CONTRIB = "ai.onnx.ml.*", "com.microsoft.*"
_CONTRIB_FAMILIES = ("attention", "caches", "hybrid", "experts", "forerunners", "packed", "quantized")


# These wait until the bridges that can cancel have done so.
LEFTOVER_CASTS = RuleSet(
    casts.route_cast,
    casts.cast_as_lookup,
    logic.cast_of_mask,
    quantization.cast_as_dequantize,
    quantization.cast_as_quantize,
)
# These change what a model is rather than whether it is legal, so only their own passes run them.
_ON_REQUEST = RuleSet(logic.carry_in_float, quantization.strip_16_bit_pair, quantization.dequantize_weights)
# These see a refused op together with what reads it, so they go first. The longer patterns go before the shorter.
QUANTIZED_PATTERNS = (
    RuleSet(
        quantized_operators, integer_products.scaled_integer_product, integer_products.gather_from_dequantized
    ),
    RuleSet(integer_products.integer_product_read_as_float, quantization.requantized),
)
RESTATING = RuleSet(versions.change_opset)
# A whole norm goes before its root, and that before its epsilon.
IN_RANGE = (
    RuleSet(half_range.rms_norm_in_range),
    RuleSet(half_range.root_of_squares_in_range, half_range.count_in_integers),
    RuleSet(half_range.factor_in_steps, half_range.epsilon_stays_positive),
)

_TRIVIAL = RuleSet(identities.identity, identities.dropout_at_inference, identities.cast_like_as_cast)
_FAMILIES = RuleSet(
    emptiness,
    comparisons,
    logic,
    arithmetic,
    extremes,
    powers,
    _rare("roundings", "Ceil Floor Mod Round"),
    _rare("circular", "Acos Asin Atan Cos Sin Tan"),
    activations,
    _rare("bits", "Bit*"),
    normalisation,
    reductions,
    _rare("ranking", "ArgMax ArgMin TopK"),
    products,
    windows,
    convolutions,
    _rare("pools", "AveragePool Global* LpPool MaxPool MaxUnpool"),
    _rare("resizing", "Resize Upsample"),
    _rare("sampling", "AffineGrid DeformConv GridSample MaxRoiPool RoiAlign"),
    _rare("signal", "DFT STFT"),
    views,
    movement,
    _rare("creation", "ConstantOfShape Dropout EyeLike Range"),
    indexing,
    _rare("scatters", "Scatter* TensorScatter"),
    quantization,
    integer_products,
    _rare("recurrent", "GRU LSTM RNN com.microsoft.DynamicQuantizeLSTM"),
    _rare("features", f"TfIdfVectorizer {_ML}"),
    _rare("predictors", _ML),
    _rare("trees", _ML),
    versions,
    functions,
    _rare("contrib.fused", f"ai.onnx.* {_CONTRIB}"),
    *(_rare(f"contrib.{each}", _CONTRIB) for each in _CONTRIB_FAMILIES),
)
_LAYOUT = RuleSet(elementwise, transposes, along_axes, matmul, spatial)

# What needs no target to say an op by others.
DECOMPOSITIONS = _without(
    _TRIVIAL + _FAMILIES, LEFTOVER_CASTS + _ON_REQUEST + RESTATING + RuleSet(*QUANTIZED_PATTERNS)
)
LEGALISING = (
    _without(RuleSet(casts), LEFTOVER_CASTS)
    + DECOMPOSITIONS
    + _LAYOUT
    + RuleSet(_rare("control", "If Loop Scan"), spellings)
)
ALL_RULES = (
    RuleSet(*QUANTIZED_PATTERNS, *IN_RANGE)
    + SIMPLIFY
    + FUSE
    + LEGALISING
    + LEFTOVER_CASTS
    + _ON_REQUEST
    + RESTATING
)
