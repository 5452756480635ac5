"""From a lowered float model to a QDQ one. onnxruntime calibrates and inserts; this decides what it may touch."""

from .quantizer import Quantized, for_another_quantizer, quantized

__all__ = ["Quantized", "for_another_quantizer", "quantized"]
