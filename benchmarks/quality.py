"""What lowering costs, against the simplified original.

    python benchmarks/quality.py TARGET MODEL.onnx ...     (each with its feed in MODEL.npz)

Moved bytes are the results of Transpose, Expand, Tile and Cast. Run time is the best of several
alternating runs in onnxruntime on the CPU, with its optimiser off.
"""

import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import load_pinned

import onnxlower

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

MOVERS = ("Transpose", "Expand", "Tile", "Cast")


def moved_megabytes(module: onnxlower.Module) -> float:
    results = [op.output for op in module.graph.walk() if op.code in MOVERS and op.output.known_shape]
    known = [value for value in results if all(isinstance(size, int) for size in value.shape)]
    return sum(math.prod(value.shape) * value.dtype.bits / 8 for value in known) / 1e6


def milliseconds(modules: list[onnxlower.Module], feed: dict[str, Any]) -> list[float]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    sessions = []
    with tempfile.TemporaryDirectory() as folder:
        for module in modules:
            onnxlower.save(module, path := Path(folder, "model.onnx"))
            sessions.append(onnxruntime.InferenceSession(path, options))
    best = [math.inf] * len(sessions)
    for _ in range(9):
        for i, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, feed)
            best[i] = min(best[i], 1000 * (time.perf_counter() - start))
    return best


if __name__ == "__main__":
    print("| model | legal | nodes | moved MB | ms | ratio | largest error |\n|---|---|---|---|---|---|---|")
    ratios = []
    for path in map(Path, sys.argv[2:]):
        module, feed = load_pinned(path)
        plain = onnxlower.pipeline("simplify")(module)
        result = onnxlower.lower(module, sys.argv[1], assume=["finite", "no-signed-zeros"])
        lowered, left = result.module, len(result.report.illegal)
        before, after = milliseconds([plain, lowered], feed)
        check = onnxlower.validate(module, lowered, inputs=feed)
        error = f"{max(each.relative for each in check.outputs):.0e}" if check else check.outcome
        if not left and not {"LSTM", "GRU", "RNN"} & set(plain.op_counts()):
            ratios.append(after / before)
        print(
            f"| {path.stem} | {f'{left} left' if left else 'yes'} "
            f"| {plain.op_counts().total()} → {lowered.op_counts().total()} "
            f"| {moved_megabytes(plain):.1f} → {moved_megabytes(lowered):.1f} "
            f"| {before:.0f} → {after:.0f} | {after / before:.2f} | {error} |",
            flush=True,
        )
    if ratios:
        print(
            f"\nGeometric mean of the {len(ratios)} legal models without recurrence: {statistics.geometric_mean(ratios):.2f}"
        )
