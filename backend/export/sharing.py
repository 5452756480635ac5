"""Lets a model read its weights from the data file of another, as a decode step may from its prefill's."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import onnx

from onnxlower.frontend import open_model
from onnxlower.ir import InputError, Tensor

Weight = tuple[onnx.TensorProto, Tensor]


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for piece in tensor.pieces():
        digest.update(piece)
    return digest.digest()


def shared_weights(
    weights: list[Weight], path: Path, other: Path
) -> tuple[list[onnx.TensorProto], list[Weight]]:
    """Pointers to those whose bytes `other` has too, and the rest."""
    if os.path.realpath(other.parent) != os.path.realpath(path.parent) or other.name == path.name:
        raise InputError(
            f"{path} can share its weights only with another model in its folder, not with {other}"
        )
    model, read = open_model(other, mapped=True)
    external = [each for each in model.graph.initializer if each.data_location == onnx.TensorProto.EXTERNAL]
    if not external:
        raise InputError(f"{other} has no data file to share; write it with --external-data")
    theirs = {_digest(read(each)): each for each in external}
    pointers, rest = [], []
    for header, tensor in weights:
        if (twin := theirs.get(_digest(tensor))) is None:
            rest.append((header, tensor))
        else:
            header.data_location = onnx.TensorProto.EXTERNAL
            header.external_data.extend(twin.external_data)
            pointers.append(header)
    return pointers, rest
