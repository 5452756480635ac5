"""Decoders, fused operators and quantized networks, as onnxruntime's tools write them."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same, lowered, model
from small_targets import PRIMITIVES, target_of

import onnxlower
from onnxlower.backend import ExecutionError

ROOT = Path(__file__).parents[2]
RANGES = {"input_ids": (0, 255), "attention_mask": (0, 1)}
MERGED = """<ir_version: 10, opset_import: ["" : 18]>
g (float[n, 4] x, float[m, 4] past, float[t] mask, bool[1] later) => (float[k, 4] y) {
    y = If(later) <
        then_branch = a () => (float[?, 4] u) { all = Concat<axis = 0>(past, x) w = Transpose(all) v = Mul(w, mask) u = Transpose(v) },
        else_branch = b () => (float[?, 4] r) { p = Transpose(x) q = Mul(p, mask) r = Transpose(q) }>
}"""
LATER = {"n": 2, "m": 3, "t": 5}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return runpy.run_path(ROOT / "examples/decoder.py")["write"](tmp_path_factory.mktemp("decoder"))


def step(path, new, past, total):
    dims = {"sequence_length": new, "past_sequence_length": past, "total_sequence_length": total}
    return onnxlower.load(path, dims=dims | {"batch_size": 1, "kv_cache_dim": 16}).granting(
        RANGES, ["finite"]
    )


@pytest.mark.parametrize("target", ["dla", "qnn"])
@pytest.mark.parametrize("lengths", [(4, 0, 4), (4, 8, 8), (1, 8, 8), (1, 7, 8)])
def test_a_decoder_becomes_legal_and_stays_packed(decoder, target, lengths):
    module = step(decoder, *lengths)
    result = onnxlower.lower(module, target)
    assert result.report.legal and onnxlower.validate(module, result.module)
    kept = "com.microsoft.MatMulNBits" in {op.code for op in result.module.graph.ops}
    assert kept == (target == "qnn")
    assert ("2 times the bytes" in str(result.report)) != kept


def test_feeds_are_drawn_for_a_decoder_with_open_dimensions(decoder):
    module = onnxlower.load(decoder)
    found = onnxlower.validate(module, onnxlower.pipeline("simplify")(module))
    assert found and found.feeds > 1


@pytest.mark.parametrize(("factor", "outcome"), [(1, "match"), (0, "mismatch"), (1.01, "mismatch")])
def test_products_of_low_accuracy_excuse_nothing(decoder, factor, outcome):
    proto = onnx.load(decoder)
    for node in (each for each in proto.graph.node if each.op_type == "MatMulNBits"):
        node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    module = step(proto, 1, 1, 2)
    result = onnxlower.to_proto(onnxlower.lower(module, "dla", assume=["finite"]).module)
    last = next(node for node in result.graph.node if "logits" in node.output)
    last.output[0] = "unscaled"
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    result.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], ["logits"]))
    found = onnxlower.validate(module.granting(assume=["finite"]), onnxlower.load(result), styles=["plain"])
    assert found.outcome == outcome


def test_a_fixed_condition_leaves_one_branch(tmp_path, cli):
    (path := tmp_path / "m.onnxtxt").write_text(MERGED)
    dims = [f"--dim={name}={size}" for name, size in LATER.items()]
    status, printed = cli(
        "compile", path, "-o", tmp_path / "o.onnx", "--target", "qnn", "--executor=onnxruntime", *dims
    )
    assert status == 1 and "--fix later=1" in printed
    status, printed = cli(
        "compile", path, "-o", tmp_path / "o.onnx", "--target", "qnn", *dims, "--fix", "later=1"
    )
    assert status == 0 and "match on" in printed
    assert [value.name for value in onnxlower.load(tmp_path / "o.onnx").graph.inputs] == ["x", "past", "mask"]
    status, printed = cli("show", path, *dims, "--fix", "later=0")
    assert status == 2 and "cannot run" in printed


def test_a_branch_that_cannot_run_at_these_sizes_fails_only_when_it_is_taken():
    result = onnxlower.pipeline("simplify")(onnxlower.load(onnx.parser.parse_model(MERGED), dims=LATER))
    onnx.checker.check_model(onnxlower.to_proto(result), full_check=True)
    feed = {value.name: np.ones(value.shape, value.dtype.numpy) for value in result.graph.inputs}
    assert onnxlower.execute(result, feed)[0].shape == (5, 4)
    with pytest.raises(ExecutionError):
        onnxlower.execute(result, feed | {"later": np.array([False])})


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2", [2, 2]), ("[1, 3]", [1, 3]), ("v.npy", [5, 6]), ("1.5", None), ("[1]", None), ("one", None)],
)
def test_the_spellings_of_a_fixed_value(tmp_path, monkeypatch, cli, text, expected):
    monkeypatch.chdir(tmp_path)
    np.save("v.npy", np.array([5, 6]))
    onnxlower.save(model("int32[2] x, int32[2] k", "y = Add(x, k)"), "m.onnx")
    status, printed = cli("opt", "m.onnx", "-o", "o.onnx", "--passes", "", "--fix", f"k={text}")
    assert status == (0 if expected else 2), printed
    if expected:
        assert (
            onnxlower.execute(onnxlower.load("o.onnx"), {"x": np.zeros(2, np.int32)})[0].tolist() == expected
        )


def test_check_accepts_by_the_stored_facts_until_the_graph_changes():
    result = lowered(model("int64[3] x", "y = Add(x, @1)"), "qnn", ranges={"x": (0, 9)}).module
    proto = onnxlower.to_proto(result)
    assert onnxlower.check(onnxlower.load(proto), "qnn").legal
    assert json.loads(result.metadata["onnxlower.facts"])["format"] == 1
    proto.graph.node[0].op_type = "Sub"
    assert not onnxlower.check(onnxlower.load(proto), "qnn").legal


def test_facts_of_format_1_still_open():
    assert onnxlower.check(onnxlower.load(ROOT / "tests/formats/facts-1.onnxtxt"), "qnn").legal


def grouped(body, dtype="int8", constants=""):
    quantized = f"q = QuantizeLinear(x, #0.1, z) d = DequantizeLinear(q, #0.1, z) {body} r = QuantizeLinear(e, #0.07, z)"
    return model(
        "float[1,2,4,4] x",
        f"{quantized} y = DequantizeLinear(r, #0.07, z)",
        constants=f"{dtype} z = {{3}}{constants}",
    )


def test_a_group_becomes_the_integer_op_for_a_target_that_has_only_that():
    module = grouped("w = DequantizeLinear(k, #0.5) e = Conv(d, w)", "uint8", ", int8[1,2,1,1] k = {3, -5}")
    result = lowered(module, target_of("QuantizeLinear DequantizeLinear QLinearConv")).module
    assert "QLinearConv" in result.op_counts()
    assert "Conv" in lowered(result, "qnn").module.op_counts()
    assert set(lowered(result, target_of(" ".join(PRIMITIVES))).module.op_counts()) <= set(PRIMITIVES)


@pytest.mark.parametrize(("dtype", "kept"), [("int8", False), ("uint8", True)])
def test_an_op_is_taken_apart_only_in_the_groups_that_the_target_refuses(dtype, kept):
    assert ("LeakyRelu" in lowered(grouped("e = LeakyRelu(d)", dtype), "qnn").module.op_counts()) == kept


def test_weights_of_a_refused_group_become_floats():
    module = grouped(
        "w = DequantizeLinear(k, #0.5) e = LayerNormalization(d, w)", "uint16", ", int8[4] k = {3, -5, 1, 2}"
    )
    norm = next(op for op in lowered(module, "qnn").module.graph.ops if op.code == "LayerNormalization")
    assert norm.operands[1].tensor is not None


def test_weights_with_a_scale_for_each_column_stay_bytes_outside_a_group():
    b, rng = onnxlower.Builder(), np.random.default_rng(0)
    steps, zeros = (rng.integers(-9, 9, shape).astype(np.int8) for shape in ((64, 32), 32))
    weights = b.constant(steps), b.constant(rng.random(32, np.float32)), b.constant(zeros)
    module = b.module(
        {
            "y": b.op(
                "MatMul", b.input("x", onnxlower.DType.FLOAT, (2, 64)), b.op("DequantizeLinear", *weights)
            )
        }
    )
    assert not onnxlower.check(module, "qnn").legal
    result = lowered(module, "qnn").module
    assert_same(module, result)
    assert onnxlower.to_proto(result).ByteSize() < 2 * steps.nbytes
