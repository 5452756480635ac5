"""As a stage in other tools. The tests of PyTorch and Olive run where those are installed."""

import io
import runpy
import unittest
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"
MODULE = model("float[2,3] x", "y=Softsign(x)")
PROTO = onnxlower.to_proto(MODULE)
X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO])
def test_load_takes_bytes(form):
    assert onnxlower.load(form(PROTO.SerializeToString())).same_as(MODULE)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "no graph"),
        (PROTO.SerializeToString()[:-9], "truncated"),
        (3, "not int"),
        (PROTO.graph, "GraphProto"),
    ],
)
def test_load_names_what_is_no_model(given, cause):
    with pytest.raises(InputError, match=cause):
        onnxlower.load(given)


def test_load_takes_an_onnx_ir_model():
    assert onnxlower.load(pytest.importorskip("onnx_ir").from_proto(PROTO)).same_as(MODULE)


def test_the_higher_of_two_imports_of_a_domain_counts():
    proto = onnxlower.to_proto(MODULE)
    proto.opset_import.add(domain="ai.onnx", version=13)
    assert onnxlower.load(proto).opset == 21


def test_a_result_stands_for_its_module(tmp_path):
    result = onnxlower.lower(MODULE, "dla")
    onnxlower.save(result, tmp_path / "out.onnx")
    assert onnxlower.validate(MODULE, result) and onnx.load(tmp_path / "out.onnx") == onnxlower.to_proto(
        result
    )
    np.testing.assert_allclose(onnxlower.execute(result, {"x": X})[0], X / (1 + abs(X)), 1e-6)
    with pytest.raises(InputError, match="not ModelProto"):
        onnxlower.save(PROTO, tmp_path / "out.onnx")


def test_the_backend_lowers_for_each_feeds_shapes_and_parameters():
    proto = onnxlower.to_proto(model("float[n,3] x, int64[1] axes", "s=Softsign(x) y=ReduceSum(s,axes)"))
    prepared = onnxlower.onnx_backend("dla").prepare(proto)
    for x, axis in ((X, 0), (X, 1), (X[:1], 1)):
        want = (x / (1 + abs(x))).sum(axis, keepdims=True)
        np.testing.assert_allclose(prepared.run([x, np.array([axis])])["y"], want, 1e-6, 1e-7)


def test_the_backend_takes_numpy_scalars_as_the_standards_suite_feeds_them():
    proto = onnxlower.to_proto(model("float[2,3] x, float k", "y=Mul(x,k)"))
    assert (onnxlower.onnx_backend("dla").run_model(proto, [X, np.float32(2)])["y"] == 2 * X).all()


def test_the_backend_skips_what_stays_illegal():
    proto = onnxlower.to_proto(model("float[2,3] x", "y=RandomUniformLike(x)"))
    with pytest.raises(unittest.SkipTest, match="dla refuses RandomUniformLike"):
        onnxlower.onnx_backend("dla").run_model(proto, [X])


def test_the_torch_backend():
    torch, seen = pytest.importorskip("torch"), []
    pytest.importorskip("onnxscript")

    class Watched:
        name = "watched"

        def open(self, model):
            proto = onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)
            seen.extend(node.op_type for node in proto.graph.node)
            return lambda feed: onnxlower.execute(onnxlower.load(proto), feed)

    backend = runpy.run_path(str(EXAMPLES / "torch_backend.py"))["lowering_for"]("dla", Watched())
    net, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Mish()).eval(), torch.tensor(X)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(net, backend=backend, dynamic=False)(x), net(x))
    assert seen and "Mish" not in seen


def test_the_olive_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # else Olive reports its start, whatever its own variable says
    monkeypatch.setenv("OLIVE_DISABLE_TELEMETRY", "1")
    passes = pytest.importorskip("olive.passes.olive_pass")
    example = runpy.run_path(str(EXAMPLES / "olive_pass.py"))
    onnxlower.save(MODULE, tmp_path / "in.onnx")
    step = passes.create_pass_from_dict(example["OnnxLower"], {"target": "dla"}, disable_search=True)
    made = onnxlower.load(
        step.run(example["ONNXModelHandler"](tmp_path / "in.onnx"), str(tmp_path / "out")).model_path
    )
    assert onnxlower.check(made, "dla").legal
    assert_same(MODULE, made)
