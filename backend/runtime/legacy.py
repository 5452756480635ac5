"""Broadcasting as it was before opset 7. onnxruntime has no kernels for it, and `onnx.reference` takes it for numpy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from onnxlower.ir import Array

_FIRST_WITH_NUMPY_RULES = 7


def _divide(left: Array, right: Array) -> Array:
    return np.asarray(left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right)


_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": np.power,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
}


def legacy_ops(model: onnx.ModelProto) -> list[Any]:
    """As `onnx.reference` takes them. The second operand lines up with the first from `axis`, and a slope with the channels."""
    from onnx.reference.op_run import OpRun

    def run(self: Any, left: Array, right: Array, **_: Any) -> tuple[Array]:
        node = self.onnx_node
        axis = next((each.i for each in node.attribute if each.name == "axis"), None)
        if node.op_type == "PRelu" and right.ndim == 1 and left.ndim > 1:
            axis = 1
        if axis is not None and right.size > 1:
            right = right.reshape(*right.shape, *[1] * (left.ndim - axis % left.ndim - right.ndim))
        return (np.asarray(_BINARY[node.op_type](left, right)),)

    if not any(
        each.domain in ("", "ai.onnx") and each.version < _FIRST_WITH_NUMPY_RULES
        for each in model.opset_import
    ):
        # Its own PRelu multiplies a zero by the slope too, which may be infinite.
        return [
            type(
                "PRelu",
                (OpRun,),
                {"op_domain": "", "_run": lambda _, x, slope: (_BINARY["PRelu"](x, slope),)},
            )
        ]
    return [type(name, (OpRun,), {"op_domain": "", "_run": run}) for name in _BINARY]
