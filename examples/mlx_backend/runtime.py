"""Runs a saved plan on mlx. It needs the plan's two files, and neither onnxlower nor onnx."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from kernels import KERNELS


def view(memory: Any, tensor: dict[str, Any]) -> Any:
    return np.ndarray(tensor["shape"], tensor["dtype"], memory, tensor["offset"])


def execute(path: Path, feed: dict[str, Any]) -> list[Any]:
    plan = json.loads(path.read_text())
    data, arena = path.with_name(plan["data"]["file"]).read_bytes(), bytearray(plan["arena_bytes"])
    given = {
        name: view(data, each) for name, each in (plan["initializers"] | plan["defaults"]).items()
    } | feed

    def read(operand: dict[str, Any]) -> Any:
        return view(arena, operand) if operand["source"] == "intermediate" else given[operand["name"]]

    for node in plan["nodes"]:
        attributes = {name: each["value"] for name, each in node["attributes"].items()}
        operands = [None if each["source"] == "absent" else mx.array(read(each)) for each in node["inputs"]]
        view(arena, node["outputs"][0])[...] = KERNELS[node["op"]](attributes, *operands)
    return [read(each) for each in plan["outputs"]]
