"""The ways in which validation saves time on a large model, none of which may change its verdict."""

import dataclasses

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower.backend.runtime.mapping import mapped
from onnxlower.backend.runtime.onnxruntime import OnnxRuntime
from onnxlower.validation import Options, compare_models, prefetch
from onnxlower.validation.bounds import estimate as estimate
from onnxlower.validation.bounds.tails import tail_of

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
    result, inner = runtime.open_mapped(path, ["a8"])(FEED)
    np.testing.assert_allclose(result, runtime.open(path)(FEED)[0], atol=1e-3)
    np.testing.assert_allclose(result, inner / 3, rtol=1e-6)
    assert mapped(path, ["no such value"]) is None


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


def test_the_last_ops_explain_their_own_rounding(monkeypatch):
    perturbed, make = [], estimate.with_rounding_error
    monkeypatch.setattr(
        estimate, "with_rounding_error", lambda *given: perturbed.append(len(given)) or make(*given)
    )
    assert tail_of(layers()).taps
    other = layers(last="Mul(a8,#0.3333335)")
    assert compare_models(layers(), other, Options([FEED], ulps=8, timeout=float("inf")))
    assert perturbed == [5]  # no perturbed model of the whole


@pytest.mark.parametrize("change", [{"first": "Mul(x,#-0.01)"}, {"last": "Div(a8,#3.1)"}])
def test_a_fault_is_found_in_head_and_tail(change):
    assert onnxlower.validate(layers(), layers(**change)).outcome is onnxlower.Outcome.MISMATCH


@pytest.mark.parametrize("seed", [0, 1], ids=["foreseen feeds", "other feeds"])
@pytest.mark.parametrize("last", ["Div(a8,#3)", "Div(a8,#3.1)"])
def test_a_prefetch_leaves_the_verdict_as_it_is(seed, last):
    original, result = layers(), layers(last=last)
    with prefetch(original, None, [], 0) as early:
        found = compare_models(original, result, Options(seed=seed, prefetched=early))
    plain = onnxlower.validate(original, result, seed=seed)
    assert dataclasses.replace(found, feed=None, outputs=(), cause="") == dataclasses.replace(
        plain, feed=None, outputs=(), cause=""
    )
    assert found.outcome == ("match" if last == "Div(a8,#3)" else "mismatch")


@pytest.mark.parametrize(
    "make", [lambda k: layers(last=f"Div(a8,#{k})"), lambda k: model("float[8] x", f"y=Mul(x,#{k})")]
)
def test_rounding_does_not_excuse_a_file_that_was_misread(tmp_path, make):
    file, misread = saved(make(3), tmp_path / "m.onnx"), make(3.1)
    assert onnxlower.validate(misread, misread, original_file=file).outcome is onnxlower.Outcome.MISMATCH
