"""The whole job from Python."""

import numpy as np
import onnx
import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower import CompileError, InputError

MODULE = model("float[n,3] x", "y=Softsign(x)")


@pytest.fixture
def source(tmp_path):
    onnxlower.save(MODULE, tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_it_writes_what_the_command_writes(source, tmp_path, cli):
    result = onnxlower.compile(
        source, tmp_path / "a.onnx", target="dla", dims={"n": 2}, report=tmp_path / "a.json"
    )
    assert cli("compile", source, "-o", tmp_path / "b.onnx", "--target", "dla", "--dim", "n=2")[0] == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert onnxlower.Report.load(tmp_path / "a.json").validation["outcome"] == "match"
    assert_same(onnxlower.load(source, dims={"n": 2}), result.module)


@pytest.mark.parametrize("given", [MODULE, onnxlower.to_proto(MODULE)], ids=["module", "proto"])
def test_it_takes_a_model_in_memory_and_feeds_as_arrays(given, tmp_path):
    feed = {"x": np.ones((5, 3), np.float32)}
    result = onnxlower.compile(given, tmp_path / "out.onnx", passes="simplify", inputs=feed)
    assert result.report.validation["feeds"] == 1 and onnx.load(tmp_path / "out.onnx").graph.node


def test_an_illegal_result_raises_and_is_written_only_if_allowed(source, tmp_path):
    with pytest.raises(CompileError, match="dla refuses") as raised:
        onnxlower.compile(source, tmp_path / "out.onnx", target="dla", report=tmp_path / "out.json")
    assert not raised.value.result.report.legal
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.onnx", "out.json"]
    onnxlower.compile(source, tmp_path / "out.onnx", target="dla", allow_illegal=True)
    assert (tmp_path / "out.onnx").exists()


def test_a_wrong_result_raises_and_leaves_the_old_file(source, tmp_path):
    wrong = onnxlower.rule("Softsign")(lambda op, b: b.op("Tanh", op.input))
    (output := tmp_path / "out.onnx").write_bytes(b"old")
    with pytest.raises(CompileError, match="mismatch") as raised:
        onnxlower.compile(source, output, passes=wrong)
    assert raised.value.validation.feed is not None and output.read_bytes() == b"old"


def test_inputs_that_break_a_grant_raise(source, tmp_path):
    feed = {"x": np.full((1, 3), 9, np.float32)}
    with pytest.raises(CompileError, match="grant is false"):
        onnxlower.compile(source, tmp_path / "out.onnx", passes="simplify", ranges={"x": (0, 1)}, inputs=feed)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give a target"),
        ({"target": "dla", "dims": {"n": 1}}, "give them to load"),
        ({"passes": "simplify", "fp16": True}, "to-fp16"),
        ({"target": "dla", "repair": True}, "needs --executor"),
    ],
)
def test_arguments_that_do_not_go_together(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        onnxlower.compile(MODULE, tmp_path / "out.onnx", **options)


def test_a_rule_is_the_definition_of_an_operator_that_nothing_can_run(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 18, "acme" : 1]> g (float[2,3] x) => (float[2,3] y) <float[2,3] c>
        { c = acme.Soft(x) y = Softsign(c) }"""
    soft = onnxlower.rule("acme.Soft")(lambda op, b: b.op("Softsign", op.input))
    wrong = onnxlower.rule("Softsign")(lambda op, b: b.op("Tanh", op.input))
    proto, output = onnx.parser.parse_model(text), tmp_path / "out.onnx"
    assert "taken for its definition" in str(
        onnxlower.compile(proto, output, target="dla", rules=soft).report
    )
    with pytest.raises(CompileError, match="mismatch"):
        onnxlower.compile(proto, output, target="dla", rules=[soft, wrong])
