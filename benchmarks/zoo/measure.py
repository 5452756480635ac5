"""Runs models untouched and lowered on real runtimes: measure.py DIR/unseen EXECUTOR...

An executor is a built-in one, as in mnn or mnn@PYTHON. Only its target's table is asked, and nothing is repaired.
"""

import statistics
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import onnxlower
from onnxlower.backend import ExecutionError, get_executor, serialised

sys.path.append(str(Path(__file__).parent.parent))

from workloads import load_pinned

SECONDS = 120  # for one model
ROUNDS = 3  # of timing, in turns, since a busy machine slows both


def is_right(module, original, feed, executor):
    """To 1e-3 of the peak; in half precision 3e-2, and with 8 bits 7e-2."""
    share = max(1e-3, 3e-2 * executor.half_precision, 7e-2 * ("DequantizeLinear" in original.op_counts()))
    want = onnxlower.execute(original, feed)
    try:
        got = onnxlower.execute(module, feed, executor)
    except ExecutionError:
        return False
    pairs = zip(want, got, strict=True)
    return all(a.shape == b.shape and np.abs(a - b).max() <= share * np.abs(a).max() for a, b in pairs)


def speed(original, result, feed, executor):
    """The original's time over the result's. None on a simulator."""

    def seconds(module):
        with serialised(module) as model:
            return executor.seconds_to_run(model, feed, [port.name for port in module.graph.ports])

    rounds = [(seconds(original), seconds(result)) for _ in range(ROUNDS)]
    before, after = zip(*rounds, strict=True)
    return before[0] and min(before) / min(after)


def row(name, paths):
    executor, score, speeds = replace(get_executor(name), seconds=SECONDS), Counter(), []
    for path in paths:
        module, feed = load_pinned(path)
        result = onnxlower.lower(module, executor.function, assume=["finite", "no-signed-zeros"])
        untouched, legal = is_right(module, module, feed, executor), result.report.legal
        lowered = legal and is_right(result.module, module, feed, executor)
        found = {
            "untouched": untouched,
            "lowered": lowered,
            "lost": untouched > lowered,
            "broken": legal > lowered,
        }
        score.update(key for key, holds in found.items() if holds)
        ratio = untouched and lowered and speed(module, result.module, feed, executor)
        speeds += [ratio] if ratio else []
        print(
            path.stem, *(key for key, holds in found.items() if holds), f"{ratio or 0:.2f}", file=sys.stderr
        )
    pace = f"{statistics.geometric_mean(speeds):.2f} ({min(speeds):.2f})" if speeds else "not timed"
    counts = (score[key] for key in ("untouched", "lowered", "lost", "broken"))
    return f"| `{executor.function}` | {' | '.join(map(str, counts))} | {pace} |"


def main(folder, *executors):
    paths = sorted(Path(folder).glob("*.onnx"))
    print(
        f"| Target | Right of {len(paths)}, untouched | Lowered | Lost | Called legal, but not right | Speed (least) |"
    )
    print("|---|---|---|---|---|---|")
    for name in executors:
        print(row(name, paths), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
