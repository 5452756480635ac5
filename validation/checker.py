"""Asks onnx's own checker, without copying the weights."""

from __future__ import annotations

from pathlib import Path

import onnx

from onnxlower.backend import Exporter
from onnxlower.ir import Module


def checker_message(model: Module | Path) -> str:
    """Why the full check fails, or nothing if it passes."""
    try:
        onnx.checker.check_model(
            model if isinstance(model, Path) else _without_weights(model), full_check=True
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return " ".join(str(error).split())
    return ""


def _without_weights(module: Module) -> onnx.ModelProto:
    exporter = Exporter(module, None, defer=True)
    proto = exporter.model()
    inputs = {each.name for each in proto.graph.input}
    for header, _ in exporter.deferred:
        if header.name not in inputs:
            proto.graph.input.append(
                onnx.helper.make_tensor_value_info(header.name, header.data_type, header.dims)
            )
    return proto


def checker_fault(original: Module | Path, result: Module | Path) -> str:
    """The checker's complaint about the result, if it has none about the original."""
    message = checker_message(result)
    return message if message and not checker_message(original) else ""
