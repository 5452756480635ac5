"""Runs a model on mlx, beside onnxruntime: python examples/mlx_backend/run.py MODEL FEED.npz"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from runtime import execute

import onnxlower

TARGET = Path(__file__).with_name("target.toml")


def compile_for_mlx(module: onnxlower.Module) -> onnxlower.Plan:
    result = onnxlower.lower(module, TARGET, assume=["finite"])
    if not result.report.legal:
        sys.exit(str(result.report))
    return onnxlower.plan(result.module, TARGET)


if __name__ == "__main__":
    feed = dict(np.load(sys.argv[2]))
    module = onnxlower.load(sys.argv[1], shapes={name: array.shape for name, array in feed.items()})
    plan = compile_for_mlx(module)
    with tempfile.TemporaryDirectory() as folder:
        plan.save(path := Path(folder, "plan.json"))
        pairs = zip(execute(path, feed), onnxlower.execute(module, feed), strict=True)
    error = max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)
    print(f"{len(plan.nodes)} nodes on mlx; largest error {error:.1e} of the peak")
    sys.exit(not error <= 1e-3)
