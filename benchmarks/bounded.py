"""Whether a model of varying sizes runs right on runtimes, as it is and padded: bounded.py MODEL.onnx RUNTIME,... FLAG...

MODEL.npz is a feed within the bounds. The flags are those of `onnxlower compile`, such as --bound.
A runtime in another environment is NAME@PYTHON.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxlower

TOLERANCE = 1e-2  # of the peak
WORDS = {True: "yes", False: "no"}


def is_right(want, run):
    try:
        got = run()
    except (onnxlower.ExecutionError, onnxlower.BoundExceeded):
        return False
    return all(map(is_close, want, got))


def is_close(want, got):
    slack = TOLERANCE * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 0
    return want.size == np.size(got) and np.allclose(want, np.reshape(got, want.shape), 0, slack)


def cell(path, runtime, flags):
    module, feed = onnxlower.load(path), dict(np.load(path.with_suffix(".npz")))
    want = onnxlower.execute(module, feed)
    before = is_right(want, lambda: onnxlower.execute(module, feed, runtime))
    with tempfile.TemporaryDirectory() as folder:
        out, target = Path(folder, "out.onnx"), runtime.partition("@")[0]
        command = [sys.executable, "-m", "onnxlower", "compile", path, "-o", out, "--target", target]
        if subprocess.run([*command, "--pad", "--no-validate", *flags], capture_output=True).returncode:
            return f"{WORDS[before]}, refused"
        padded = onnxlower.load(out)
        given = {value.name: feed[value.name] for value in padded.graph.inputs if value.name in feed}
        after = is_right(want, lambda: onnxlower.execute_padded(padded, given, runtime))
    return f"{WORDS[before]}, {WORDS[after]}"


if __name__ == "__main__":
    model, runtimes, *given_flags = sys.argv[1:]
    cells = (cell(Path(model), each, given_flags) for each in runtimes.split(","))
    print("|", " | ".join([Path(model).stem, *cells]), "|")
