"""Operators that onnxruntime's tools emit, and that the standard lacks. What onnxruntime does is their meaning."""

from typing import TYPE_CHECKING

from ...definition import Trait, defer
from . import declaring, fused, quantized  # the rules for elementwise ops are indexed by some of these

if TYPE_CHECKING:
    from . import attention, experts, forerunners, hybrid, packed
else:
    __getattr__ = defer(
        __name__, "attention experts forerunners hybrid packed", "com.microsoft",
        Trait.CONTRACTS, Trait.RECURRENT, Trait.UNPACKS, Trait.TAKES_MASKS, Trait.CAN_FAIL,
        Trait.EXACT, Trait.CANCELS, Trait.PARTLY_SINGLE, Trait.OPEN_ON_INFINITY,
    )  # fmt: skip

__all__ = ["attention", "declaring", "experts", "forerunners", "fused", "hybrid", "packed", "quantized"]
