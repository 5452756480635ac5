"""Runs a model on mlx, beside onnxruntime: python examples/mlx_backend/run.py MODEL FEED.npz"""

import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from kernels import KERNELS

import onnxlower

TARGET = Path(__file__).with_name("target.toml")


def compile_for_mlx(module: onnxlower.Module) -> onnxlower.Plan:
    result = onnxlower.lower(module, TARGET, assume=["finite"])
    if not result.report.legal:
        sys.exit(str(result.report))
    return onnxlower.plan(result.module, TARGET)


def execute(plan: onnxlower.Plan, feed: dict[str, Any]) -> list[Any]:
    stored = {name: tensor.array() for name, tensor in {**plan.initializers, **plan.defaults}.items()}
    values = {name: mx.array(array) for name, array in (stored | feed).items()}
    for node in plan.nodes:
        attributes = {name: each.value for name, each in node.attributes.items()}
        operands = [values.get(each.name) for each in node.inputs]  # an absent one has no name
        values[node.outputs[0].name] = KERNELS[node.op](attributes, *operands)
        for name in node.releases:
            del values[name]
    return [np.array(values[each.name]) for each in plan.outputs]


if __name__ == "__main__":
    feed = dict(np.load(sys.argv[2]))
    module = onnxlower.load(sys.argv[1], shapes={name: array.shape for name, array in feed.items()})
    plan = compile_for_mlx(module)
    pairs = zip(execute(plan, feed), onnxlower.execute(module, feed), strict=True)
    error = max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)
    print(f"{len(plan.nodes)} nodes on mlx; largest error {error:.1e} of the peak")
    sys.exit(not error <= 1e-3)
