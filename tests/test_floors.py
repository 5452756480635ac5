"""A quick set for the oldest onnx, onnxruntime, numpy and protobuf that are allowed. CI also runs it there."""

from pathlib import Path

import numpy as np
import pytest
from helpers import lowered, model

import onnxlower
from onnxlower.testing import Subject, generate

EXAMPLES = Path(__file__).parent.parent / "examples"
TOY = f"{EXAMPLES / 'toy_runtime.py'}:run"


@pytest.mark.parametrize("target", ["dla", "qnn", "onnxruntime", "ncnn", EXAMPLES / "in_house.toml"])
def test_the_first_command(target, tmp_path, cli):
    flags = [
        "--dim",
        "batch=2",
        "--range",
        "ids=0:9",
        "--range",
        "mask=0:1",
        "--assume",
        "finite",
        "--allow-illegal",
    ]
    status, printed = cli(
        "compile", EXAMPLES / "attention.onnxtxt", "-o", tmp_path / "out.onnx", "--target", target, *flags
    )
    assert status == 0 and "match on" in printed, printed


def test_every_built_in_target_opens(cli):
    status, printed = cli("targets")
    assert status == 0 and "rknn" in printed


def test_generated_models():
    verdicts = [Subject(target="dla").judge(generate(seed)) for seed in range(12)]
    assert [fault for fault, _ in verdicts if fault] == []
    assert sum(fired["(compared)"] for _, fired in verdicts) >= 10


def test_half_precision_and_external_data(tmp_path):
    module = model("float[1,2,9] x", "c=Conv(x,W(40,2,9)) y=Softmax<axis=1>(c)", opset=19)
    onnxlower.save(lowered(module, "dla", fp16=True).module, tmp_path / "m.onnx", external_data=True)
    (y,) = onnxlower.execute(onnxlower.load(tmp_path / "m.onnx"), {"x": np.ones((1, 2, 9), np.float32)})
    assert y.sum() == pytest.approx(1, abs=1e-2)


def test_learning_and_running_a_backend(tmp_path):
    module = onnxlower.load(EXAMPLES / "leaky.onnxtxt")
    result = onnxlower.lower(module, onnxlower.learn(TOY, tmp_path / "toy.toml", model=module))
    assert result.report.legal and onnxlower.validate(module, result.module, executor=TOY)
