"""Operators that onnxruntime's tools emit, and that the standard lacks. What onnxruntime does is their meaning."""

from . import attention, declaring, experts, forerunners, fused, hybrid, packed, quantized

__all__ = ["attention", "declaring", "experts", "forerunners", "fused", "hybrid", "packed", "quantized"]
