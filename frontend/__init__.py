"""ONNX files and messages to IR."""

from .model import ModelSource, load

__all__ = ["ModelSource", "load"]
