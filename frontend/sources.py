"""The forms in which exporters hand over a model that is in memory."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, Protocol, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnxlower.ir import InputError


class Exported(Protocol):
    """PyTorch's ONNXProgram."""

    @property
    def model_proto(self) -> onnx.ModelProto: ...


class InOnnxIr(Protocol):
    graph: Any
    ir_version: int


ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | bytes | io.BytesIO | Exported | InOnnxIr


def as_proto(source: object) -> onnx.ModelProto:
    onnx_ir = sys.modules.get("onnx_ir")  # whoever has such a model has imported it
    if onnx_ir and isinstance(source, onnx_ir.Model):
        source = onnx_ir.to_proto(source)
    elif isinstance(source, bytes | bytearray | memoryview | io.BytesIO):
        source = _parsed(source.getvalue() if isinstance(source, io.BytesIO) else bytes(source))
    proto = getattr(source, "model_proto", source)
    if not isinstance(proto, onnx.ModelProto):
        raise InputError(
            f"a path, a ModelProto, its bytes or an exporter's model is needed, not {type(source).__name__}"
        )
    return proto


def _parsed(data: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InputError(f"these bytes are truncated or not an ONNX model: {error}") from None
    if not proto.HasField("graph"):
        raise InputError("these bytes are truncated or not an ONNX model: it has no graph")
    return proto
