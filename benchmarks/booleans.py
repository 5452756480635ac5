"""Two workloads for `lower-booleans`: python benchmarks/booleans.py"""

import sys
import time
import tracemalloc

import numpy as np

import onnxlower
from onnxlower import DType

MIB = 1 << 20
LOWER = onnxlower.pipeline("lower-booleans")
FACTS = ["finite", "no-signed-zeros"]


def weights(module: onnxlower.Module) -> dict[object, int]:
    return {
        v.tensor.payload: v.tensor.nbytes
        for v in module.graph.captures
        if v.tensor and v.tensor.nbytes >= MIB
    }


def many_wheres() -> bool:
    b, rng = onnxlower.Builder(18), np.random.default_rng(0)
    x, row = b.input("x", DType.FLOAT, (1, 64)), b.input("row", DType.FLOAT, (1, 1024))
    for _ in range(512):
        x = b.op("Where", b.constant(rng.random((1, 64)) < 0.5), x, 0)
    for _ in range(16):
        row = b.op("MatMul", row, b.constant(rng.standard_normal((1024, 1024), np.float32)))
    module = b.module({"y": x, "z": row}).granting(assume=FACTS)
    start = time.perf_counter()
    LOWER(module)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    lowered = LOWER(module)
    extra = tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()
    copied, left = len(weights(lowered).keys() - weights(module).keys()), lowered.op_counts()["Where"]
    print(
        f"512 Where beside 64 MiB of weights: {seconds:.3f} s, {extra:.1f} MiB extra, {copied} weights copied, {left} left"
    )
    return not copied and not left and extra < 5


def shared_condition() -> bool:
    b = onnxlower.Builder(18)
    condition = b.constant(np.random.default_rng(0).random(4 * MIB) < 0.5)
    inputs = [b.input(f"x{i}", DType.FLOAT, (4 * MIB,)) for i in range(16)]
    outputs = {
        f"y{i}": b.op("Where", condition, *[x, 0][:: 1 if i % 2 else -1]) for i, x in enumerate(inputs)
    }
    lowered = LOWER(b.module(outputs).granting(assume=FACTS))
    masks, left = sum(weights(lowered).values()) / MIB, lowered.op_counts()["Where"]
    print(f"16 readers of a 4 MiB condition: {masks:.0f} MiB of masks, {left} left")
    return masks <= 32 and not left


if __name__ == "__main__":
    sys.exit(not all([many_wheres(), shared_condition()]))
