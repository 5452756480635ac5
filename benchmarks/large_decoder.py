"""Time and peak memory to lower and to validate one decoding step of a 4 GB int4 decoder: large_decoder.py [TARGET...]

It needs 12 GB of disk. The memory is the whole command's, pages of mapped files included.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DECODER = Path(__file__).parent.parent / "examples/decoder.py"
SIZES = "layers=30, width=4096, heads=32, shared_heads=8, vocabulary=32000"
DIMS = {
    "batch_size": 1,
    "sequence_length": 1,
    "past_sequence_length": 256,
    "total_sequence_length": 256,
    "kv_cache_dim": 128,
}
LIMITS_MIB = {False: 500, True: 1536}  # without validation, and with it


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e9


def lower(model: Path, target: str, validate: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--dim={name}={size}" for name, size in DIMS.items()]
        flags += [
            "--range=input_ids=0:31999",
            "--range=attention_mask=0:1",
            "--assume=finite",
            *(["--executor=onnxruntime"] if validate else ["--no-validate"]),
        ]
        command = [
            sys.executable,
            "-m",
            "onnxlower",
            "compile",
            model,
            "--target",
            target,
            "-o",
            f"{folder}/out.onnx",
        ]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{target}: the model was not lowered")
        sizes = f"{gigabytes(model.parent):.1f} → {gigabytes(Path(folder)):.1f} GB"
        cells = (
            target,
            "yes" if validate else "no",
            sizes,
            f"{time.perf_counter() - start:.0f} s",
            f"{usage.ru_maxrss / 1024:.0f} MiB",
        )
        print("|", " | ".join(cells), "|", flush=True)
        return usage.ru_maxrss / 1024 < LIMITS_MIB[validate]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as source:
        # In a process of its own, since a child's peak starts at its parent's.
        script = f"import runpy, sys; runpy.run_path(sys.argv[1])['write'](sys.argv[2], {SIZES})"
        subprocess.run([sys.executable, "-c", script, DECODER, source], check=True)
        print("| target | validated | file | time | peak memory |\n|---|---|---|---|---|")
        targets = sys.argv[1:] or ("qnn", "dla")
        lean = [
            lower(Path(source, "model.onnx"), target, validate)
            for target in targets
            for validate in LIMITS_MIB
        ]
    sys.exit(not all(lean))
