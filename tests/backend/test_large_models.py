"""Running a large model without holding its weights."""

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower.backend.runtime import streaming
from onnxlower.backend.runtime.mapping import mapped
from onnxlower.backend.runtime.onnxruntime import OnnxRuntime

FEED = {"x": np.random.default_rng(1).normal(size=(128, 256)).astype(np.float32)}


def layers(first="Mul(x,#0.01)", last="Div(a8,#3)"):
    products = " ".join(
        f"p{i}=MatMul(a{i},W(256,256)) a{i + 1}=LayerNormalization(p{i},W(256))" for i in range(8)
    )
    return model("float[128,256] x", f"a0={first} {products} y={last}")


def saved(module, path, **options):
    onnxlower.save(module, path, **options)
    return path


@pytest.mark.parametrize("external", [False, True])
def test_a_mapped_file_gives_what_the_file_does(tmp_path, external):
    path, runtime = saved(layers(), tmp_path / "m.onnx", external_data=external), OnnxRuntime()
    assert len(mapped(path).weights) == 8
    np.testing.assert_allclose(runtime.open_mapped(path)(FEED)[0], runtime.open(path)(FEED)[0], atol=1e-3)


@pytest.mark.parametrize("external", [False, True])
def test_a_file_gives_the_same_stretch_by_stretch(tmp_path, monkeypatch, external):
    monkeypatch.setattr(streaming, "_BYTES_AT_ONCE", 1)
    path = saved(layers(), tmp_path / "m.onnx", external_data=external)
    np.testing.assert_allclose(
        streaming.run_file(path, FEED)[0], OnnxRuntime().open(path)(FEED)[0], atol=1e-3
    )


def test_weights_that_the_runtime_packs_stay_constants():
    module = model("float[2,256] x", "p=MatMul(x,W(256,256)) y=com.microsoft.FusedMatMul(p,W(256,256))")
    assert len(mapped(module).weights) == 1


def test_a_weight_in_a_nested_graph_is_left_to_the_runtime(tmp_path):
    proto = onnxlower.to_proto(
        model(
            "float[2,256] x, bool c",
            "y=If(c)<then_branch=t()=>(a){a=MatMul(x,W(256,256))}, else_branch=e()=>(b){b=Neg(x)}>",
        )
    )
    branch = next(each.g for each in proto.graph.node[0].attribute if each.name == "then_branch")
    branch.initializer.append(proto.graph.initializer.pop())
    onnx.save(proto, tmp_path / "m.onnx")
    assert mapped(tmp_path / "m.onnx") is None


@pytest.mark.parametrize(
    "make", [lambda k: layers(last=f"Div(a8,#{k})"), lambda k: model("float[8] x", f"y=Mul(x,#{k})")]
)
def test_rounding_does_not_excuse_a_file_that_was_misread(tmp_path, make):
    file, misread = saved(make(3), tmp_path / "m.onnx"), make(3.1)
    assert onnxlower.validate(misread, misread, original_file=file).outcome is onnxlower.Outcome.MISMATCH
