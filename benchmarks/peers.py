"""Time and peak memory beside onnxsim, onnxslim and onnx-ir, file to file.

    python benchmarks/peers.py [MODEL.onnx ...]

Inputs are pinned to the arrays in MODEL.npz, if there is one. Without a model, a chain of 100,000
nodes is used. Each run has a process of its own, and the clock starts after the imports.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from workloads import load_pinned

import onnxlower

OURS = "import networkx, onnxlower as ol; ol.load"
GRANTS = "ranges=ranges, assume=['finite', 'no-signed-zeros']"
JOBS = {
    "copy": ("import shutil", "shutil.copyfile(a, b)"),
    "round trip": (OURS, "ol.save(ol.load(a), b)"),
    "simplify": (OURS, "ol.save(ol.pipeline('simplify')(ol.load(a)), b)"),
    "lower (dla)": (OURS, f"ol.save(ol.lower(ol.load(a), 'dla', {GRANTS}).module, b)"),
    "onnx-ir": ("import onnx_ir", "onnx_ir.save(onnx_ir.load(a), b)"),
    "onnxsim": ("import onnx, onnxsim", "onnx.save(onnxsim.simplify(onnx.load(a))[0], b)"),
    "onnxslim": ("import onnx, onnxslim", "onnx.save(onnxslim.slim(onnx.load(a)), b)"),
}
CHILD = """import re, time
{setup}
a, b, ranges = {arguments!r}
start = time.perf_counter()
{job}
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def measure(name: str, path: Path, ranges: dict[str, tuple[float, float]]) -> str:
    setup, job = JOBS[name]
    output = path.with_suffix(".out.onnx")
    code = CHILD.format(setup=setup, job=job, arguments=(str(path), str(output), ranges))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=path.parent, stdout=subprocess.PIPE, text=True, check=True
    )
    output.unlink()
    seconds, kib = map(float, done.stdout.split()[-2:])
    return f"{seconds:.2f} s, {kib / 1024:.0f} MiB"


def chain(blocks: int) -> onnxlower.Module:
    b = onnxlower.Builder(18)
    x = b.input("x", onnxlower.DType.FLOAT, (2, 8, 8))
    for block in range(blocks):
        x = b.mul(b.op("Tanh", b.transpose(b.add(x, np.full(8, block + 1)), (0, 2, 1))), x)
    return b.module({"y": x})


if __name__ == "__main__":
    paths = list(map(Path, sys.argv[1:]))
    names = list(JOBS) if paths else ["copy", "round trip", "simplify", "lower (dla)", "onnx-ir"]
    print("| model |", " | ".join(names), "|\n|" + "---|" * (len(names) + 1))
    with tempfile.TemporaryDirectory() as folder:
        for path in paths or [Path("100,000 nodes")]:
            module = load_pinned(path)[0] if paths else chain(25_000)
            onnxlower.save(module, pinned := Path(folder, "model.onnx"))
            cells = (measure(name, pinned, dict(module.grants.ranges)) for name in names)
            print(f"| {path.stem} |", " | ".join(cells), "|", flush=True)
