"""Damaged files are refused with a cause, or read as they are. benchmarks/damaged_files.py tries many more."""

import onnx
import pytest
from damage import fault

import onnxlower


@pytest.mark.parametrize("batch", range(8))
def test_damage_gives_no_traceback_and_no_wrong_result(batch, tmp_path):
    seeds = [f"test {batch} {number}" for number in range(40)]
    assert {seed: found for seed in seeds if (found := fault(seed, tmp_path))} == {}


BODY = "<body = g (float[2] e) => () { n = Neg(e) }>"
EMPTY_FUNCTION = '<domain: "local", opset_import: ["": 18]> F (a) => () { b = Neg(a) }'


def loaded(text, functions=""):
    head = '<ir_version: 9, opset_import: ["": 18, "local": 1]>'
    return onnxlower.load(onnx.parser.parse_model(f"{head} g {text} {functions}"))


@pytest.mark.parametrize(
    ("nodes", "functions", "cause"),
    [
        ("y = local.F(x)", EMPTY_FUNCTION, "its function has 0"),
        (
            f"s = SequenceConstruct(x) m = SequenceMap {BODY} (s) y = ConcatFromSequence<axis=0>(m)",
            "",
            "do not fit it",
        ),
    ],
)
def test_an_op_with_more_results_than_its_body_is_refused(nodes, functions, cause):
    with pytest.raises(onnxlower.InputError, match=cause):
        loaded(f"(float[2] x) => (float[2] y) {{ {nodes} }}", functions)


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,3,1] x) => (float[] y) { y = Transpose<perm=[2,7,1]>(x) }",
        "(float[3,2,4,2] x, float[3,2,2,2] s) => (int64[] y) <int64[1] k={3}> { y = NonMaxSuppression(x,s,k) }",
        "(float[2,1,1] x, float[2,1,1,2] z) => (float[] y) { s = SequenceConstruct(x,z) y = ConcatFromSequence<axis=2>(s) }",
    ],
)
def test_an_op_that_cannot_run_is_reported_and_not_padded(text):
    assert not onnxlower.lower(loaded(text), "dla").report.legal
    with pytest.raises(onnxlower.Declined, match="cannot be padded"):
        onnxlower.pad(loaded(text))


def test_a_cast_of_an_input_without_a_type_is_reported():
    proto = onnxlower.to_proto(loaded("(float[2] x) => (float16[2] y) { y = Cast<to=10>(x) }"))
    proto.graph.input[0].ClearField("type")
    assert not onnxlower.lower(onnxlower.load(proto), "qnn").report.legal
