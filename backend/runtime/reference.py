"""`onnx.reference` as an executor."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxlower.ir import FLOAT16, Module, Trait, element_dtype

from .executor import Capabilities, Feed, Runner
from .legacy import legacy_ops
from .onnxruntime import reported
from .own_ops import reference_ops


@dataclass(frozen=True)
class Reference:
    name: str = "reference"
    capabilities = Capabilities(on_the_cpu=True, is_reference=True)

    def open(self, model: Path | bytes) -> Runner:
        from onnx.reference import ReferenceEvaluator

        with reported(unsupported=True):
            proto = onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)
            evaluator = ReferenceEvaluator(proto, new_ops=[*reference_ops(proto), *legacy_ops(proto)])
        optional = [each.type.optional_type.elem_type.HasField("tensor_type") for each in proto.graph.output]

        def evaluate(feed: Feed) -> list[Any]:
            with reported(unsupported=True), warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                results = evaluator.run(None, dict(feed))
            # It wraps an optional value in a list, as onnxruntime does not.
            pairs = zip(results, optional, strict=True)
            return [
                each[0] if wrapped and isinstance(each, list) and len(each) == 1 else each
                for each, wrapped in pairs
            ]

        return evaluate


# onnx.reference gives some forms of these another result than the standard does, or fails on them.
_EVALUATED_SINCE = {"BatchNormalization": 14, "Upsample": 9}
_MISEVALUATED = {
    "ConvTranspose",
    "Loop",
    "LpPool",
    "MaxPool",
    "OptionalGetElement",
    "QLinearConv",
    "QuantizeLinear",  # of an infinity, which it does not saturate
    "ReduceSumSquare",
}


def misevaluated(module: Module) -> str | None:
    """An op of the module on which `onnx.reference` is not to be believed."""
    for op in module.graph.walk():
        old = op.kind.version < (13 if op.has(Trait.SOFTMAX) else _EVALUATED_SINCE.get(op.code, 0))
        open_clip = op.code == "Clip" and len(op.operands) < 3
        overhang = op.code == "AveragePool" and op.attr("ceil_mode")
        # It moves the position onto the border, where onnxruntime and PyTorch move each tap.
        clamps = (
            op.code == "GridSample" and "cubic" in op.attr("mode") and op.attr("padding_mode") == "border"
        )
        # It sums the squares in float16.
        narrow = (
            op.code == "BatchNormalization"
            and len(op.results) > 1
            and element_dtype(op.input.type) is FLOAT16
        )
        if (
            op.code in _MISEVALUATED
            or old
            or narrow
            or open_clip
            or overhang
            or clamps
            or op.has(Trait.RECURRENT)
        ):
            return op.code
    return None
