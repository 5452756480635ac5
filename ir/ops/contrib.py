"""Operators that onnxruntime's tools emit, and that the standard lacks."""

from __future__ import annotations

from ..definition import Trait, define
from ..graph import Op
from ..types import TensorType
from .normalisation import coupled_count, trailing_axes


def _simplified_norm_type(op: Op) -> list[TensorType]:
    return [TensorType(op.operands[1].dtype, op.input.shape)]


# onnxruntime registers this one in the standard's own domain.
define(
    "ai.onnx.SimplifiedLayerNormalization",
    Trait.OPEN_ON_INFINITY,
    infer=_simplified_norm_type,
    coupled_axes=trailing_axes,
    terms=coupled_count,
)
