"""Pairs of models that the validator has to tell apart, or must not."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower.ir import SINGLE, giving_up
from onnxlower.testing import diff
from onnxlower.validation import checker_fault

X = "float[8] x"
GUARDED = "n=ReduceSum<keepdims=0>(x) c=Greater(n,#{}) y=If(c)<then_branch=t()=>(a){{a={}(x)}}, else_branch=e()=>(b){{b=Identity(x)}}>"
WINDOW = "m=ReduceMean<keepdims=0>(x) p=Greater(m,#70) q=Less(m,#71) c=And(p,q) y=If(c)<then_branch=t()=>(a){{a={}(x)}}, else_branch=e()=>(b){{b=Identity(x)}}>"
STEPS = "q=QuantizeLinear(x,#0.1) d=DequantizeLinear(q,#0.1) "
HALF = "h=Cast<to=10>(x) g=Cast<to=10>(#{}) m=Mul(h,g) y=Cast<to=1>(m)"
DIFFERENT = {
    "a branch that only large values take": (X, GUARDED.format(5000, "Neg"), GUARDED.format(5000, "Abs")),
    "an inner threshold that has moved": (X, GUARDED.format(500, "Neg"), GUARDED.format(501, "Neg")),
    "a narrow window": (X, WINDOW.format("Neg"), WINDOW.format("Abs")),
    "an inner integer": ("int32[3] x", "a=Mul(x,x) c=Cast<to=7>(a) y=Equal(c,@1369)", "y=Less(x,x)"),
    "the bound of a Clip behind a product": (X, "a=Mul(x,#0.001) y=Min(a,#7)", "y=Mul(x,#0.001)"),
    "the first of equal minima": (X, "r=Relu(x) y=ArgMin(r)", "r=Relu(x) y=ArgMin<select_last_index=1>(r)"),
    "halves rounded away from zero": (X, "y=Round(x)", "a=Add(x,#0.5) y=Floor(a)"),
    "an epsilon that is dropped": (X, "a=Mul(x,x) e=Add(a,#1e-9) y=Sqrt(e)", "y=Abs(x)"),
    "digits lost near zero": (X, "y=Tanh(x)", "d=Add(x,x) s=Sigmoid(d) t=Add(s,s) y=Sub(t,#1)"),
    "an overflow that the original avoids": (X, "y=Softplus(x)", "e=Exp(x) a=Add(e,#1) y=Log(a)"),
    "a masked probability that is not 0": (f"{X}, bool[8] c", "w=Where(c,x,#-1e9) y=Softmax(w)", "w=Where(c,x,#-9) y=Softmax(w)"),
    "a product for a choice": (f"{X}, bool[8] c", "y=Where(c,x,#0)", "m=Cast<to=1>(c) y=Mul(x,m)"),
    "float16 that nobody asked for": (X, "y=Mul(x,#1.5)", HALF.format(1.5)),
    "a gain of 2% in float16": (X, HALF.format(1.5), HALF.format(1.53)),
    "one step in a quantized model": (X, STEPS + "y=Identity(d)", STEPS + "y=Add(d,#0.1)"),
    "beside an output that is random": (X, "r=RandomNormalLike(x) y=Neg(x)", "r=RandomNormalLike(x) y=Abs(x)"),
    "another seed": (X, "y=RandomUniformLike<seed=1.0>(x)", "y=RandomUniformLike<seed=2.0>(x)"),
    "a size that is baked in": ("float[N,M] x", "y=Flatten<axis=0>(x)", "y=Reshape(x,[1,6])"),
    "an empty cache": ("float[2,P] x, float[2,S] z", "y=Concat<axis=1>(x,z)", "s=Reshape(x,[-1,0]) y=Concat<axis=1>(s,z)"),
    "the last row of a table": ("int64[64] x", "y=Gather(W(90),x)", "m=Min(x,@88) y=Gather(W(90),m)"),
    "integers through float32": ("int64[4] x", "y=Abs(x)", "f=Cast<to=1>(x) a=Abs(f) y=Cast<to=7>(a)"),
    "truncation for floor": ("int64[8] x", "y=Mod(x,@3)", "y=Mod<fmod=1>(x,@3)"),
}  # fmt: skip
SAME = {
    "a quotient as a product": (X, "y=Div(x,#3)", "y=Mul(x,#0.333333333)"),
    "a quotient at a threshold": (X, "d=Div(x,#3) y=Greater(d,#7)", "d=Mul(x,#0.333333333) y=Greater(d,#7)"),
    "a floor of a quotient": (X, "d=Div(x,#0.3) y=Floor(d)", "d=Mul(x,#3.33333333) y=Floor(d)"),
    "a sine of a huge number": (X, "m=Mul(x,#1e9) y=Sin(m)", "a=Mul(x,#1e4) m=Mul(a,#1e5) y=Sin(m)"),
    "a product that is multiplied out": (f"{X}, float[8] z", "d=Sub(x,z) y=Mul(d,#0.7)", "a=Mul(x,#0.7) b=Mul(z,#0.7) y=Sub(a,b)"),
    "a maximum of a NaN": (f"{X}, float[8] z", "y=Max(x,z)", "c=Greater(x,z) y=Where(c,x,z)"),
    "a softmax with its shift": (X, "y=Softmax(x)", "m=ReduceMax(x) d=Sub(x,m) e=Exp(d) s=ReduceSum(e) y=Div(e,s)"),
    "a sigmoid spelled out": (X, "y=Sigmoid(x)", "n=Neg(x) e=Exp(n) a=Add(e,#1) y=Reciprocal(a)"),
    "a logarithm of a softmax that underflows": (X, "s=Softmax(x) y=Log(s)", "y=LogSoftmax(x)"),
    "a Cast of a NaN": (X, "c=Clip(x,#-9,#9) i=Cast<to=7>(c) n=Cast<to=6>(i) w=Cast<to=7>(n) y=Greater(w,@-99)", "c=Clip(x,#-9,#9) n=Cast<to=6>(c) w=Cast<to=7>(n) y=Greater(w,@-99)"),
    "a last digit": (X, "y=Identity(x)", "a=Mul(x,#3) y=Div(a,#3)"),
    "a mean at any size": ("float[N,M] x", "y=ReduceMean(x)", "r=ReduceMean(x,[0]) y=ReduceMean(r)"),
    "a quantizer behind a product": (X, "a=Mul(x,#0.3) y=QuantizeLinear(a,#0.15)", "y=QuantizeLinear(x,#0.5)"),
    "the same seed": (X, "r=RandomNormalLike<seed=1.0>(x) d=Div(r,#3) y=Add(d,x)", "r=RandomNormalLike<seed=1.0>(x) d=Mul(r,#0.333333333) y=Add(x,d)"),
}  # fmt: skip


def pair(inputs, first, second, opset):
    outputs = "y, r" if "r=RandomNormalLike(x)" in first else "y"
    return [model(inputs, body, opset, outputs) for body in (first, second)]


@pytest.mark.parametrize("name", DIFFERENT)
def test_notices(name):
    assert onnxlower.validate(*pair(*DIFFERENT[name], 21)).outcome == "mismatch"


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("name", SAME)
def test_does_not_cry_wolf(name, opset):
    if opset == 13 and "[0]" in SAME[name][2]:
        opset = 23  # its axes are an operand
    found = onnxlower.validate(*pair(*SAME[name], opset))
    assert found, found


def test_float16_is_allowed_only_by_the_user():
    first, second = pair(*DIFFERENT["float16 that nobody asked for"], 21)
    assert diff(first, second, fp16=True) and not diff(first, second)
    assert not diff(first, model(X, HALF.format(1.53)), fp16=True)


def test_float16_does_not_tolerate_rounded_positions():
    first = model("int64[4] x", "p=Cast<to=1>(x) y=Sin(p)")
    second = model("int64[4] x", "h=Cast<to=10>(x) p=Cast<to=1>(h) y=Sin(p)")
    assert diff(first, second, fp16=True).validation.outcome == "mismatch"


def test_feeds_keep_within_the_grants():
    first, second = model(X, "y=Relu(x)"), model(X, "y=Abs(x)")
    assert onnxlower.validate(first.granting({"x": (0, 9)}), second)
    assert not onnxlower.validate(first.granting({"x": (-1e-3, 9)}), second)


def test_a_result_may_have_the_newest_opset():
    first, newest = model("float[4] x", "y=Relu(x)"), onnx.defs.onnx_opset_version()
    assert onnxlower.validate(first, model("float[4] x", "y=Relu(x)", opset=newest))
    assert onnxlower.validate(first, model("float[4] x", "y=Abs(x)", opset=newest)).outcome == "mismatch"


def test_a_result_without_a_kernel_is_a_mismatch():
    first = model("int16[4] x", "w=Cast<to=6>(x) a=Relu(w) y=Cast<to=5>(a)")
    second = model("int16[4] x", "y=Relu(x)")
    assert "does not load" in onnxlower.validate(first, second).cause
    assert onnxlower.validate(first, second, executor="reference")


def test_a_product_may_overflow_in_another_order():
    first, second = (
        model("float[3] x", each) for each in ("y=ReduceProd(x)", "r=Gather(x,[2,1,0]) y=ReduceProd(r)")
    )
    found = onnxlower.validate(first, second, inputs={"x": np.float32([0, 1e30, 1e30])})
    assert found.outcome == "not proven"


def test_exact_allows_no_last_digit():
    first, second = pair(*SAME["a last digit"], 21)
    assert onnxlower.validate(first, second.granting(exact=True)).outcome == "mismatch"


def test_the_order_of_outputs_counts():
    first, second = (model(X, "y=Neg(x) z=Abs(x)", outputs=each) for each in ("y, z", "z, y"))
    assert onnxlower.validate(first, second).outcome == "mismatch"


def test_diff_fails_if_nothing_was_compared(cli, tmp_path):
    for name in "ab":
        onnxlower.save(model(X, f"y=com.unknown.{name}(x)"), tmp_path / f"{name}.onnx")
    status, printed = cli("diff", tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert status == 1 and "not proven" in printed


def test_what_fails_the_checker_is_not_written(cli, tmp_path):
    source, output, rules = tmp_path / "in.onnx", tmp_path / "out.onnx", tmp_path / "unchecked.py"
    onnxlower.save(model("float[1,2,2,2] x", "y=Neg(x)"), source)
    # onnx cannot check this op's body with `axes` left to its default.
    rules.write_text(
        "from onnxlower import rule\n@rule('Neg')\ndef swap(op, b):\n"
        "    return b.op('MeanVarianceNormalization', op.input)\n"
    )
    status, printed = cli("opt", source, "-o", output, "--passes", f"{rules}:swap", "--no-validate")
    assert status == 1 and "fails the ONNX checker" in printed and not output.exists()


def test_the_checker_is_asked_without_the_weights():
    module = model("float[1,600] x", "y=MatMul(x,W(600,600))")
    assert not checker_fault(model(X, "y=Neg(x)"), module)
    assert onnxlower.validate(module, module, inputs={"x": np.ones((1, 600))})


def test_the_reference_is_not_believed_on_a_pool_that_overhangs():
    pool = model(
        "double[1,1,13,12] x", "y=AveragePool<ceil_mode=1,kernel_shape=[7,5],strides=[7,5]>(x)", opset=10
    )
    found = onnxlower.validate(pool, onnxlower.run(pool, "average_pool_as_conv").module, styles=["plain"])
    assert found.outcome is onnxlower.Outcome.NOT_PROVEN and "reference is not right" in found.cause


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("y=ReduceMean(x)", "h=Cast<to=10>(x) s=ReduceSum(h) f=Cast<to=1>(s) y=Div(f,#64)", False),
        ("y=Abs(x)", "h=Cast<to=10>(x) s=Mul(h,h) r=Sqrt(s) y=Cast<to=1>(r)", False),
        ("s=Mul(x,x) y=Add(s,x)", "h=Cast<to=10>(x) q=Mul(h,h) a=Add(q,h) y=Cast<to=1>(a)", True),
    ],
)
def test_float16_may_overflow_only_where_a_value_of_the_original_does(first, second, same):
    assert bool(diff(model("float[64] x", first), model("float[64] x", second), fp16=True)) == same


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("uint8[1,4] x", "y=MatMulInteger(x,w)"),
        ("float[1,4] x", "y=com.microsoft.DynamicQuantizeMatMul(x,w,s)"),
        ("uint8[1,4] x", "y=com.microsoft.MatMulIntegerToFloat(x,w,s,s)"),
    ],
)
def test_a_right_lowering_matches_where_onnxruntimes_products_of_bytes_saturate(inputs, body):
    module = model(inputs, body, constants="int8[4,1] w={127,127,127,127}, float s={1}")
    result = onnxlower.lower(module, Path(__file__).parents[2] / "examples/targets/primitives.toml").module
    feed = {"x": np.full((1, 4), 255)}
    assert (
        onnxlower.execute(result, {"x": feed["x"].astype(module.graph.inputs[0].dtype.numpy)})[0]
        == 4 * 255 * 127
    )
    assert onnxlower.validate(module, result, inputs=feed)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y=ReduceMax<keepdims=0>(x)", [np.inf, np.nan]),
        ('s=ScatterElements<reduction="min">(x,[0,1],W(2)) y=Gather(s,@1)', [1, np.nan]),
    ],
)
def test_an_extreme_may_skip_a_nan_or_pass_it_on(body, x):
    original, passing = model("float[2] x", body), model("float[2] x", "y=Gather(x,@1)")
    assert onnxlower.validate(original, passing, inputs={"x": np.float32(x)}).outcome != "mismatch"
    assert onnxlower.validate(original, passing, inputs={"x": np.float32([9, 7])}).outcome == "mismatch"


def test_what_is_open_stays_so_beside_a_pool_whose_shape_onnxruntime_infers_wrongly():
    body = "p=AveragePool<ceil_mode=1,kernel_shape=[1],strides=[2]>(x) {} y=Cast<to=7>(f)"
    original, other = (
        model("float[1,1,6] x, float[8] z", body.format(each), outputs="p, y")
        for each in ("f=Identity(z)", "f=Cast<to=6>(z)")
    )
    feed = {"x": np.ones((1, 1, 6), np.float32), "z": np.float32([*range(7), np.nan])}
    assert onnxlower.validate(original, other, inputs=feed)


@pytest.mark.parametrize(("length", "outcome"), [(40, "mismatch"), (40_000, "match")])
def test_a_sum_along_an_open_axis_is_off_by_as_much_as_its_real_length_allows(length, outcome):
    original, other = (
        model("float[2,n] x", each) for each in ("y=ReduceSum(x,[1])", "m=Mul(x,#1.00005) y=ReduceSum(m,[1])")
    )
    assert (
        onnxlower.validate(original, other, inputs={"x": np.ones((2, length), np.float32)}).outcome == outcome
    )


def test_a_feed_that_onnxruntime_joins_though_it_does_not_fit_is_set_aside():
    inputs = "float[2,n] x, float[2,m] z"
    original, other = (
        model(inputs, body) for body in ("y=Concat<axis=0>(x,z)", "a=Concat<axis=0>(x,z) y=Add(a,#7)")
    )
    found = onnxlower.validate(original, other, inputs={"x": np.ones((2, 3), "f"), "z": np.ones((2, 0), "f")})
    assert found.outcome == "not proven" and "do not fit" in found.cause


def test_a_feed_beyond_float32_is_set_aside_only_where_float64_was_given_up():
    original, narrowed = (
        model("double[2,2] x", f"{first} y=Equal(s,s)")
        for first in ("s=Softmax(x)", "f=Cast<to=1>(x) s=Softmax(f)")
    )
    feed = {"x": np.full((2, 2), -1e300)}
    assert onnxlower.validate(original, narrowed, inputs=feed).outcome == "mismatch"
    found = onnxlower.validate(original, giving_up(narrowed, [SINGLE]), inputs=feed)
    assert found.outcome == "not proven" and "float32 cannot hold" in found.cause


def test_the_error_of_a_fused_curve_grows_with_the_factor_behind_it():
    inputs, feed = "float[1,1,2] x", {"x": np.float32([[[-9.578762, -12.3]]])}
    constants = "float[2] shift={0,0}, float[2] rate={-286.8,900}"
    fused = model(inputs, "y=com.microsoft.LinearAttentionGate(x,shift,rate)", constants=constants)
    right, wrong = (
        model(inputs, f"s={code}(x) y=Mul(s,rate)", constants=constants) for code in ("Softplus", "Relu")
    )
    assert onnxlower.validate(fused, right, inputs=feed) and not onnxlower.validate(fused, wrong, inputs=feed)


def test_a_weight_of_nan_may_or_may_not_meet_the_zeros_of_a_missing_state():
    inputs = "float[1,2,1] x, float[2,1,2] w"
    fused = model(inputs, "y,s=com.microsoft.CausalConvWithState(x,w)")
    right, wrong = (
        model(inputs, f"p=Pad(x,[0,0,{pads}]) y=Conv<group=2>(p,w)") for pads in ("1,0,0,0", "0,0,0,1")
    )
    feeds = [
        {"x": np.float32([[[1], [2]]]), "w": np.float32([[[first, 3]], [[4, 5]]])} for first in (np.nan, 2)
    ]
    assert onnxlower.validate(fused, right, inputs=feeds) and not onnxlower.validate(
        fused, wrong, inputs=feeds
    )
