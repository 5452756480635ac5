"""A quick set on real runtimes. It runs for those that ONNXLOWER_TEST_RUNTIMES names, which then have to be installed."""

import os

import pytest
from helpers import model

import onnxlower

RUNTIMES = os.environ.get("ONNXLOWER_TEST_RUNTIMES", "").split()
MODELS = {
    "convolution": model(
        "float[1,4,6,6] x", "c=Conv<pads=[1,1,1,1]>(x,W(8,4,3,3)) m=Mish(c) y=DepthToSpace<blocksize=2>(m)"
    ),
    "attention": model(
        "float[1,2,5,4] x", "n=RMSNormalization(x,W(4)) y=Attention<is_causal=1>(n,n,x)", opset=23
    ),
    "fused": model(
        "float[1,3,4] x", "g=com.microsoft.FastGelu(x) y=com.microsoft.SkipLayerNormalization(g,x,W(4),W(4))"
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_installed_runtime_runs_the_result_right(runtime, name, tmp_path):
    report = onnxlower.compile(MODELS[name], tmp_path / "out.onnx", target=runtime).report
    assert (
        report.asked["to"] == "run" and report.validation["outcome"] == "match" and report.validation["feeds"]
    )
