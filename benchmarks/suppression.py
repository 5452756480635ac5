"""NonMaxSuppression over a detector's 8,400 anchors, as a static model: suppression.py [TARGET]"""

import sys
import time

import numpy as np
import onnx

import onnxlower
from onnxlower.backend import get_executor

ANCHORS = 8400
MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
g (float[1,{anchors},4] boxes, float[1,{classes},{anchors}] scores) => (int64[n,3] kept)
    <int64[1] most = {{{most}}}, float[1] overlap = {{0.45}}, float[1] least = {{0.25}}> {{
  kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
}}
"""


def row(classes, most, target):
    module = onnxlower.load(
        onnx.parser.parse_model(MODEL.format(anchors=ANCHORS, classes=classes, most=most))
    )
    rng, start = np.random.default_rng(0), time.perf_counter()
    result = onnxlower.lower(module, target, pad=True, assume=["finite"])
    seconds = time.perf_counter() - start
    feed = {
        "boxes": rng.uniform([0, 0, 20, 20], [640, 640, 200, 200], (1, ANCHORS, 4)).astype(np.float32),
        "scores": (rng.random((1, classes, ANCHORS)) ** (40 * classes)).astype(np.float32),
    }
    proto = onnxlower.to_proto(result.module)
    run, start = get_executor("onnxruntime").open(proto.SerializeToString()), time.perf_counter()
    (got,) = onnxlower.execute_padded(result.module, feed, run)
    running = time.perf_counter() - start
    right = np.array_equal(got, onnxlower.execute(module, feed)[0]) and len(got) > 0 and result.report.legal
    cells = (
        classes,
        most,
        len(proto.graph.node),
        f"{proto.ByteSize() / 1e6:.2f} MB",
        f"{seconds:.1f} s",
        f"{running * 1e3:.0f} ms",
    )
    print("|", " | ".join(map(str, cells)), "|" if right else "| WRONG", flush=True)
    return right


if __name__ == "__main__":
    print("| classes | boxes per class | nodes | file | to lower | to run |\n|---|---|---|---|---|---|")
    rows = [row(*each, sys.argv[1] if sys.argv[1:] else "dla") for each in ((1, 100), (1, 300), (80, 20))]
    sys.exit(not all(rows))
