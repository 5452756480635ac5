"""Ranges, Cast promotion, booleans and float16."""

import numpy as np
import pytest
from helpers import assert_same, inner_dtypes, model

import onnxlower


def range_of(module):
    return onnxlower.Ranges(module)[module.graph.outputs[0]]


def notes(result, topic):
    return [note["text"] for note in result.report.notes if note["topic"] == topic]


def test_ranges_wrap_round_outward_and_reach_into_branches():
    assert range_of(model("int8[2] x", "y=Add(x,x)").granting({"x": (0, 100)}))[:2] == (-128, 127)
    assert range_of(model("int8[2] x", "y=Add(x,x)").granting({"x": (0, 50)}))[:2] == (0, 100)
    assert range_of(model("float x", "y=Neg(x)").granting({"x": (0.1, 0.1)})).low < -0.1
    body = "y=If<then_branch=t()=>(p){p=Neg(x)}, else_branch=e()=>(q){q=Add(x,x)}>(c)"
    assert range_of(model("float x, bool c", body).granting({"x": (1, 2)}))[:2] == (-2, 4)


def test_a_default_gives_no_facts():
    assert not range_of(model("float x", "y=Neg(x)", constants="float x={1}")).finite


def test_assuming_finite_spares_infinite_constants():
    assert range_of(model("float x", "y=Exp(x)").granting(assume=["finite"])).finite
    assert range_of(model("float x", "y=Add(x,#-inf)").granting(assume=["finite"])).may_be_infinite


def test_the_report_lists_only_what_was_used():
    module = model("float[2] x, int64[2] unused", "n=IsNaN(x) y=Where(n,#0,x)")
    result = onnxlower.run(
        module.granting({"unused": (0, 1)}, ["finite", "no-signed-zeros"]), "lower-booleans"
    )
    assert list(result.report.assumptions) == ["--assume finite"]
    assert "IsNaN 'n'" in notes(result, "nan-guard")[0]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("i=Cast<to=7>(x) j=Abs(i) y=Gather(W(200),j)", "takes it as indices"),
        ("i=Cast<to=7>(x) y=Mod(i,@3)", "Mod needs integers"),
        ("i=Cast<to=7>(x) y=Mul(i,@1000000)", "may not fit float32"),
        ("i=Cast<to=7>(x) s=Shape(x) y=Add(i,s)", "inferred independently"),
        ("i=Cast<to=3>(u) y=Add(i,i)", "may wrap around"),
    ],
)
def test_a_group_that_stays_says_why(body, reason):
    result = onnxlower.run(model("int8[2] x, uint8[2] u", body), "promote-casts")
    assert reason in notes(result, "stayed")[0]
    assert "float32" not in inner_dtypes(result.module)


def test_exact_refuses_rounding():
    module = model("float[2,3] x", "m=MatMul(x,W(3,4)) y=Add(m,W(4))")
    assert "Gemm" not in onnxlower.pipeline("simplify")(module.granting(exact=True)).op_counts()
    with pytest.raises(onnxlower.InputError, match="--exact"):
        onnxlower.pipeline("to-fp16")(module.granting(exact=True))


def test_folding_keeps_to_its_budget_and_spares_dequantize():
    fills = " ".join(f"e{i}=Expand(#{i},[5000]) a{i + 1}=Add(a{i},e{i})" for i in range(9))
    module = model(
        "float[1] a0", f"{fills} y=DequantizeLinear(q,#0.5)", outputs="y, a9", constants="int8 q={3}"
    )
    result = onnxlower.pipeline("simplify")(module)
    assert onnxlower.to_proto(result).ByteSize() < onnxlower.to_proto(module).ByteSize() + 65536
    assert "DequantizeLinear" in result.op_counts()


RMS = "p=Mul(x,x) m=ReduceMean(p,[-1]) e=Add(m,#1e-12) s=Sqrt(e) n=Div(x,s) y=MatMul(n,W(8,2))"


def test_the_squares_of_a_norm_stay_float32():
    module = model("float[2,8] x", RMS)
    result = onnxlower.run(module, "to-fp16")
    assert_same(module, result.module, inputs={"x": np.full((2, 8), 900, np.float32)})
    assert "stays float32" in notes(result, "overflow")[0]
    assert {str(op.output.dtype) for op in result.module.graph.ops if op.code == "MatMul"} == {"float16"}


SQUARES = "p=Mul(x,x) m=ReduceMean(p,[-1]) y=Log(m)"


def test_a_target_without_float32_is_told_what_may_overflow():
    assert (
        "no float32"
        in notes(onnxlower.lower(model("float[2,8] x", SQUARES), "dla", fp16=True), "overflow")[0]
    )


def test_validation_rounds_each_op():
    module = model("float[2,8] x", SQUARES)
    half = onnxlower.lower(module, "dla", fp16=True).module
    assert (
        onnxlower.validate(module, half, inputs={"x": np.full((2, 8), 900, np.float32)}).outcome == "mismatch"
    )


def test_large_indices_never_pass_through_float16():
    module = model("int64[50] x", "d=Div(x,@3) i=Add(d,@1) g=Gather(W(4000,2),i) y=Relu(g)")
    result = onnxlower.lower(module, "dla", ranges={"x": (0, 9000)}, fp16=True)
    assert result.report.legal and "float16" in inner_dtypes(result.module)
    feed = {"x": np.arange(8951, 9001)}
    np.testing.assert_allclose(
        onnxlower.execute(result.module, feed, "reference")[0], onnxlower.execute(module, feed)[0], atol=1e-3
    )


def test_a_saturated_mask_is_named():
    result = onnxlower.run(
        model("bool[2] c", "x=Cast<to=1>(c) m=Mul(x,low) y=Softmax(m)", constants="float low={-1e38}"),
        "to-fp16",
    )
    assert "'low'" in notes(result, "saturated")[0]


@pytest.mark.parametrize(
    ("inputs", "body", "feed"),
    [
        ("int64[2] p, float[2] x", "f=Cast<to=1>(p) a=Mul(f,#0.37) s=Sin(a) y=Mul(s,x)", {}),
        ("int64[2] p, float[2] x", "f=Cast<to=1>(p) a=Mul(f,x) y=Cos(a)", {}),
        ("int64[2] p, float[2] x", 'f=Cast<to=1>(p) a=Einsum<equation="i,j->ij">(f,W(2)) c=Cos(a) y=Mul(c,x)', {}),
        ("int64[2] p, float[2] x", "f=Cast<to=1>(p) v,i=TopK(f,[1]) g=Gather(x,i) y=Neg(g)", {}),
        ("int64[2] p, float[2] x", "f=Cast<to=1>(p) m=ReduceMin(f) d=Sub(f,m) y=Mul(d,x)", {}),
        ("bool[3000] m, float[2] x", "f=Cast<to=1>(m) c=CumSum(f,@0) t=Slice(c,[2997],[2999]) s=Sin(t) y=Mul(s,x)", {"m": np.ones(3000, bool)}),
    ],
)  # fmt: skip
def test_floats_that_come_from_integers_are_not_rounded(inputs, body, feed):
    module = model(inputs, body)
    feed = {"x": np.float32([0.7, 1.3]), **(feed or {"p": np.array([4096, 4097])})}
    half = onnxlower.pipeline("to-fp16")(module)
    np.testing.assert_allclose(
        onnxlower.execute(half, feed, "reference")[0], onnxlower.execute(module, feed)[0], atol=4e-3
    )


def test_a_mask_of_unknown_range_saturates_where_it_enters_float16():
    module = model("int64[2] m, float[2] x", "f=Cast<to=1>(m) n=Sub(#1,f) b=Mul(n,#-3e38) y=Add(x,b)")
    half = onnxlower.run(module, "to-fp16", target="dla").module
    (found,) = onnxlower.execute(half, {"m": np.array([0, 1]), "x": np.float32([1, 1])}, "reference")
    assert "float16" in inner_dtypes(half) and np.isfinite(found).all() and found[0] < -6e4
    assert inner_dtypes(onnxlower.pipeline("to-fp16")(module.granting({"m": (0, 1)}))) == {"float16"}
