"""Whole lowerings, run as the target computes."""

from pathlib import Path

import numpy as np
import pytest
from helpers import inner_dtypes, lowered, model
from small_targets import lacking, target_of

import onnxlower
from onnxlower.backend import target_names
from onnxlower.testing import Subject, diff, generate
from onnxlower.validation import HalfBackend

EXAMPLES = sorted((Path(__file__).parents[3] / "examples/targets").glob("*.toml"))
PRIMITIVES = next(each for each in EXAMPLES if each.stem == "primitives")
FINITE = {"assume": ["finite"]}
RMS = "p=Pow(x,#2) m=ReduceMean(p,[-1]) e=Add(m,#1e-12) s=Sqrt(e) y=Div(x,s)"
OUTLIERS = [[3, -40, 12, 20000], [0, 0, 0, 0], [1e-3, 2e-3, -1e-3, 0]]


def agree(module, result, feed, executors=("onnxruntime", "float16"), tolerance=0.01):
    kinds = {value.name: value.dtype.numpy for value in module.graph.inputs}
    feed = {name: np.asarray(item, kinds[name]) for name, item in feed.items()}
    (wanted,) = onnxlower.execute(module, feed)
    for executor in executors:
        (found,) = onnxlower.execute(result, feed, executor)
        slack = tolerance if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, rtol=slack, atol=slack * np.abs(wanted).max() / 10)


def legal(module, target, **options):
    result = onnxlower.lower(module, target, **options)
    assert result.report.legal, str(result.report)
    return result.module


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("target", [*target_names(), *EXAMPLES], ids=lambda each: Path(each).stem)
def test_drawn_models_keep_their_results(target, fp16):
    subject = Subject(target=onnxlower.get_target(target), fp16=fp16)
    verdicts = [subject.judge(generate(f"{Path(target).stem}.{fp16}.{i}"), explain=False) for i in range(8)]
    assert [fault for fault, _ in verdicts if fault] == []
    assert sum(fired["(compared)"] for _, fired in verdicts) > 5


FUNCTIONS = "Tanh Gelu Mish Atan Erf Celu Elu Softplus Sigmoid Asinh Sign".split()


@pytest.mark.parametrize("code", FUNCTIONS)
@pytest.mark.parametrize("target", ["dla", PRIMITIVES], ids=str)
def test_a_narrowed_function_is_right_at_every_size(code, target):
    module = model("float[1,8] x", f"y={code}(x)")
    for x in ([0, 0.01, -0.5, 1, -3, 6, 12, -18], [300, -300, 30000, -30000, 256, 100, 60000, 1]):
        agree(module, legal(module, target, fp16=True), {"x": [x]}, ["float16"])


ON_A_HALF_BACKEND = [
    ("float[3,4] x", RMS, {"x": OUTLIERS}),
    ("float[3,4] x", RMS.replace("[-1]", "[0]"), {"x": OUTLIERS}),
    ("float[3,4] x", "y=com.microsoft.SkipSimplifiedLayerNormalization(x,x,W(4))", {"x": OUTLIERS}),
    ("float[3,4] x", "p=Mul(x,x) t=ReduceSum(p,[1]) y=Sqrt(t)", {"x": OUTLIERS}),
    ("float[3,4] x", "n=ReduceL2(x,[1]) c=Clip(n,#1e-12) y=Div(x,c)", {"x": OUTLIERS}),
    ("float[3,4] x", "y=LpNormalization<p=1>(x)", {"x": [[40000] * 4] * 3}),
    ("float[1,4] x, float[1,4] z", "c=Greater(x,z) y=Cast<to=1>(c)", {"x": [[0, 1e-7, -2, 5]], "z": [[0, 0, -2, 7]]}),
    ("float[1,4] x", "i=ArgMax<axis=1>(x) y=Cast<to=1>(i)", {"x": [[1, 7, 7, 2]]}),
    ("float[1,4] x, float[1,4] m", "n=Sub(#1,m) f=Mul(n,#-3e38) a=Add(x,f) y=Softmax(a)", {"x": [[1, 2, 3, 4]], "m": [[1, 1, 0, 1]]}),
    ("float[1,4] x", "y=Mul(x,#1e-7)", {"x": [[1e4, 2e4, 3e4, 6e4]]}),
    ("float[1,2] x, float[2,1] z", "y=Gemm<alpha=0.001>(x,z)", {"x": [[300, 300]], "z": [[300], [200]]}),
]  # fmt: skip


@pytest.mark.parametrize(("inputs", "body", "feed"), ON_A_HALF_BACKEND)
@pytest.mark.parametrize("target", ["qnn", "rknn"])
def test_a_form_for_a_half_backend_is_right_in_both_precisions(inputs, body, feed, target):
    module = model(inputs, body)
    result = legal(module, target, **FINITE)
    agree(module, result, feed, ["onnxruntime"], 1e-4)
    agree(module, result, feed, ["float16"])


@pytest.mark.parametrize("body", ["y=LpPool<kernel_shape=[3]>(x)", "y=GlobalLpPool(x)", "y=ReduceL2(x,[2])"])
@pytest.mark.parametrize("executor", ["onnxruntime", "float16"])
def test_a_norm_of_an_infinity_is_infinite_on_a_half_backend(body, executor):
    result = legal(model("float[1,2,3] x", body), "qnn")
    (found,) = onnxlower.execute(result, {"x": np.float32([[[1, np.inf, 2], [0, 3, 4]]])}, executor)
    np.testing.assert_allclose(found.ravel(), [np.inf, 5], rtol=0.01)


def test_a_norm_becomes_the_targets_own():
    module = model("float[3,4] x", RMS)
    assert legal(module, "qnn").op_counts()["RMSNormalization"] == 1
    narrowed = legal(module, "dla", fp16=True)
    assert narrowed.op_counts()["LayerNormalization"] == 1
    agree(module, narrowed, {"x": OUTLIERS}, ["float16"])


IDS = [[49406, 320, 49407, 2049]]


@pytest.mark.parametrize(
    ("inputs", "body", "feed"),
    [
        ("int32[1,4] x", "y=ArgMax<axis=1>(x)", IDS),
        ("int64[1,4] x", "y=ArgMin<axis=1>(x)", [[30001, 40000, 30000, 50000]]),
        ("int64[1,4] x", "y=ReduceMax(x)", IDS),
        ("int64[1,4] x", "f=Cast<to=1>(x) y=ArgMax<axis=1>(f)", IDS),
        ("int32[1,4] x", "n=Neg(x) y=Max(n,x)", IDS),
        ("bool[1,4096] x", "i=Cast<to=6>(x) y=CumSum(i,@1)", [[1] * 4096]),
        ("bool[1,4096] x", "f=Cast<to=1>(x) c=CumSum(f,@1) y=Cast<to=7>(c)", [[1] * 4096]),
    ],
)
def test_qnn_counts_in_integers(inputs, body, feed):
    module = model(inputs, body)
    ranges = {} if "bool" in inputs else {"x": (0, 60000)}
    agree(module, legal(module, "qnn", ranges=ranges), {"x": feed})


def test_a_half_backend_without_integers_declines_what_it_would_round():
    module = model("int32[1,4] x", "p=Mul(x,x) y=Cast<to=1>(p)")
    assert onnxlower.lower(module, "rknn", ranges={"x": (0, 40)}).report.legal
    assert not onnxlower.lower(module, "rknn", ranges={"x": (0, 400)}).report.legal


LOOP = "a,y=Loop(@3,,#2047)<body=l(int64 i, bool go, float s)=>(bool on, float t, float[1] w){on=Identity(go) t=Add(s,#1) u=Mul(t,x) w=Sin(u)}>"


@pytest.mark.parametrize(
    ("inputs", "body", "feed", "ranges"),
    [
        ("bool[2] c", "f=Cast<to=1>(c) m=Mul(f,#50257) y=Cast<to=7>(m)", {"c": [1, 0]}, {}),
        ("bool[2] c", "f=Cast<to=1>(c) m=Mul(f,#-4097) y=Cast<to=7>(m)", {"c": [1, 0]}, {}),
        ("float[1] x", LOOP, {"x": [1]}, {}),
        ("int64[2,1] p", "f=Cast<to=1>(p) y=Scan<num_scan_inputs=1, body=s(float[1] a)=>(float[1] w){w=Sin(a)}>(f)", {"p": [[3001], [4097]]}, {}),
        ("float[3] x", "y=ArgMax(x)", {"x": [7e4, 2e5, 1]}, {"x": (0, 1e6)}),
        ("float[1,1,2] x", "y=BatchNormalization(x,g,z,z,v)", {"x": [[[500, 900]]]}, {}),
    ],
)  # fmt: skip
def test_narrowing_spares_counts_and_what_float16_cannot_hold(inputs, body, feed, ranges):
    module = model(inputs, body, constants="float[1] g={1}, float[1] z={0}, float[1] v={1e6}").granting(
        ranges
    )
    agree(
        module,
        onnxlower.run(module, "to-fp16", target="dla").module,
        feed,
        ["reference" if "Loop" not in body else "onnxruntime"],
    )


def test_integers_that_a_rule_carries_in_floats_are_not_narrowed():
    module = model("bool[1,4] c, int64[1,4] x", "y=Where(c,@50255,x)")
    result = legal(module, "dla", ranges={"x": (0, 50256)}, fp16=True)
    agree(module, result, {"c": [[1, 0, 0, 1]], "x": IDS}, ["reference"])
    assert inner_dtypes(legal(model("bool[4] c, bool[4] d", "e=And(c,d) y=Not(e)"), "dla", fp16=True)) >= {
        "float16"
    }


ONLY_HALF = (
    "Add Sub Mul Div Max Sqrt Exp Log MatMul ReduceSum ReduceMax Reshape Transpose Expand Slice Concat Gather"
)


@pytest.mark.parametrize(
    ("inputs", "body", "feed"),
    [
        ("float16[1,1] x", "e=Expand(x,[1,70000]) y=Softmax(e)", {"x": [[1]]}),
        ("float16[1,1] x", "e=Expand(x,[1,70000]) y=ReduceLogSumExp(e)", {"x": [[1]]}),
        ("float16[1,1] x", "e=Expand(x,[1,70000]) y=LogSoftmax(e)", {"x": [[1]]}),
        ("float16[1,1] x", "e=Expand(x,[1,1500]) y=ReduceMean(e)", {"x": [[50]]}),
        ("float16[1,1] x", "e=Expand(x,[300,1000]) y=ReduceMean(e)", {"x": [[0.002]]}),
        ("float16[1,4] x", "y=ReduceLogSum(x)", {"x": [[4e4, 4e4, 1, 2]]}),
        ("float16[1,1,2,2] x", "y=LpPool<kernel_shape=[2,2]>(x)", {"x": [[[[300, 1], [2, 3]]]]}),
        ("float16[1,2] x, float16[2,1] z", "y=Gemm<alpha=0.001>(x,z)", {"x": [[300, 300]], "z": [[300], [200]]}),
        ("float16[1,2] x, float16[2,1] z", "y=Gemm<alpha=0.5>(x,z)", {"x": [[300, 300]], "z": [[200], [200]]}),
        ("float16[1,2] x, float16[2,1] z", "y=Gemm<alpha=50000.0>(x,z)", {"x": [[1e-4, 2e-4]], "z": [[1e-4], [1e-4]]}),
        ("float16[1,2] x", "w=Cast<to=10>(W(2,1)) y=Gemm<alpha=1e-5>(x,w)", {"x": [[6e4, 6e4]]}),
    ],
)  # fmt: skip
def test_decompositions_stay_in_range_with_nothing_but_float16(inputs, body, feed, tmp_path):
    (path := tmp_path / "half.toml").write_text(
        f'format = 1\n[[ops]]\nnames = "{ONLY_HALF}"\ndtypes = "float16"\n'
    )
    module = model(inputs, body)
    agree(module, legal(module, path), feed, ["float16"])


def without_division(dtypes, tmp_path):
    names = "Add Sub Mul Reciprocal Max Floor Less Equal Where Cast ReduceMean Reshape Transpose Slice Concat"
    (path := tmp_path / "t.toml").write_text(
        f'format = 1\n[[ops]]\nnames = "{names}"\ndtypes = "{dtypes} int32 bool"\n'
    )
    return path


@pytest.mark.parametrize("dtypes", ["float32", "float32 float64"])
def test_a_quotient_before_a_decision_is_exact(dtypes, tmp_path):
    target, rng = without_division(dtypes, tmp_path), np.random.default_rng(0)
    module = model("float[999] x", "q=Div(x,#41) y=Floor(q)")
    agree(module, legal(module, target), {"x": np.arange(999) * 41}, ["onnxruntime"], 0)
    module = model("int32[9999] x, int32[9999] z", "y=Div(x,z)")
    feed = {"x": rng.integers(0, 16_000_000, 9999), "z": rng.integers(1, 100, 9999)}
    agree(module, legal(module, target, ranges={"x": (0, 16_000_000), "z": (1, 100)}), feed, ["onnxruntime"])


def test_a_sum_before_a_decision_is_not_made_from_a_mean(tmp_path):
    module = model("float[200,41] x", "s=ReduceSum(x,[1]) y=Floor(s)")
    feed = {"x": np.random.default_rng(0).integers(0, 9, (200, 41))}
    agree(module, legal(module, without_division("float32", tmp_path)), feed, ["onnxruntime"], 0)


def test_a_quotient_of_rounded_values_needs_no_correction(tmp_path):
    module = model("float[4,4] x", "m=MatMul(x,W(4,4)) q=Div(m,#41) y=Floor(q)")
    assert legal(module, target_of("MatMul Mul Floor")).op_counts()["Mul"] == 1


def test_scattered_integers_keep_every_bit():
    module = model("int64[4] x, int64[2,1] i, int64[2] u", 'y=ScatterND<reduction="add">(x,i,u)')
    feed = {"x": np.zeros(4, np.int64), "i": np.array([[1], [1]]), "u": np.array([2**53 + 1, 2**62])}
    assert onnxlower.execute(legal(module, lacking("")), feed)["y"][1] == 2**53 + 1 + 2**62


def test_a_corner_just_below_a_half_rounds_down():
    module = model("float[1,1,3,3] x, float[1,5] r", "y=MaxRoiPool<pooled_shape=[1,1]>(x,r)")
    feed = {"x": np.arange(9).reshape(1, 1, 3, 3), "r": [[0, 0, 0, 0.49999997, 0.49999997]]}
    agree(module, legal(module, lacking(""), **FINITE), feed, ["onnxruntime"])


def test_results_are_read_by_name():
    results = onnxlower.execute(
        model("float[1] x", "z=Neg(x) y=Abs(x)", outputs="y, z"), {"x": np.float32([2])}
    )
    assert results["z"] == -2 and dict(results.items())["y"] == results[0] == 2
    with pytest.raises(KeyError, match="'w'"):
        results["w"]


def test_a_product_is_not_taken_apart_where_a_part_may_overflow():
    module = model("float[8] x", "y=ReduceProd(x)")
    left = onnxlower.lower(module, "rknn", ranges={"x": (-100, 100)}).report.illegal
    assert any("partial product" in each["reason"] for each in left[0].declines)
    lowered(module, "rknn", ranges={"x": (-2, 2)})


def test_a_dynamic_quantizer_makes_no_value_decisive():
    body = """q,s,z=DynamicQuantizeLinear(x) p=MatMulInteger(q,w,z) c=Cast<to=1>(p) k=Mul(s,#0.01) m=Mul(c,k)
        r,t,u=DynamicQuantizeLinear(m) y=DequantizeLinear(r,t,u)"""
    weights = "int8[1024,1] w={" + ",".join(["127", "-127"] * 512) + "}"
    result = onnxlower.lower(model("float[1,1024] x", body, constants=weights), "dla", assume=["finite"])
    assert "scaled_integer_product" in result.report.rounding


def test_a_norm_in_half_precision_is_centred_beyond_the_rounding_of_its_mean():
    constants = "float[1,2] x={-2.443545,-2.5271819}, float[2] s={1,1}"
    norm = model("float[1,2] z", "n=LayerNormalization(x,s) y=Add(n,z)", constants=constants)
    result = onnxlower.run(norm, "to-fp16,legalise-ops,legalise-layout", target="dla").module
    (got,) = onnxlower.execute(result, {"z": np.zeros((1, 2), np.float32)})
    assert "LayerNormalization" not in result.op_counts()
    np.testing.assert_allclose(got, [[0.997, -0.997]], atol=4e-3)


def test_a_sum_that_cancels_to_zero_in_half_precision_is_no_mismatch():
    module = model("float[2,2] x", "p=MatMul(x,w) y=Cast<to=9>(p)", constants="float[2,1] w={1,-1}")
    feed = {"x": np.array([[1.0001, 1], [3, 1]], np.float32)}
    assert onnxlower.execute(module, feed, HalfBackend())[0].tolist() == [[False], [True]]
    assert onnxlower.validate(module, module, inputs=feed, executor=HalfBackend())


def test_a_view_of_a_constant_is_no_table_of_positions():
    module = model(
        "float[1,2] x", "f=Flatten(w) a=Add(f,x) y=Cast<to=3>(a)", constants="float[1,1,2] w={0.5,0.25}"
    )
    narrowed = onnxlower.lower(module, "dla", fp16=True).module
    assert onnxlower.validate(module, narrowed, inputs={"x": np.array([[1.4995735, 0.1]], np.float32)})


def test_a_step_that_rounding_to_half_precision_reaches_is_no_mismatch():
    module = model("float[2000] x", "y=Ceil(x)")
    feed = {"x": np.full(2000, 8.0038, np.float32)}
    assert onnxlower.validate(module, module, inputs=feed, executor=HalfBackend())


def test_the_cosine_of_a_count_may_be_stored_in_half_precision():
    module = model("bool[4] x", "i=Cast<to=7>(x) f=Cast<to=1>(i) u=Cast<to=2>(f) p=Cast<to=1>(u) y=Cos(p)")
    rounded = model("bool[4] x", "p=Cast<to=1>(x) c=Cos(p) h=Cast<to=10>(c) y=Cast<to=1>(h)")
    assert diff(module, rounded, fp16=True).validation.outcome == "match"


def test_a_quantizer_that_is_decomposed_in_half_precision_may_flip_at_a_near_tie():
    module = model("float[4000] x", "y=QuantizeLinear(x,#0.06503026,z)", constants="int8 z={3}")
    result = onnxlower.lower(module, "rknn", ranges={"x": (1, 8)}).module
    feed = {"x": np.linspace(1, 8, 4000, dtype=np.float32)}
    assert onnxlower.validate(module, result, inputs=feed, executor=HalfBackend())


def test_a_count_that_was_folded_into_a_constant_still_keeps_its_angle_exact():
    module = model("float[2] x", "p=Cast<to=1>([3001,4097]) a=Add(p,x) y=Cos(a)")
    result = onnxlower.lower(module, "dla", fp16=True).module
    feed = {"x": np.float32([0.25, 0.5])}
    assert np.allclose(onnxlower.execute(result, feed)[0], np.cos([3001.25, 4097.5]), atol=2e-3)


def test_the_cosine_of_a_whole_number_is_off_by_a_share_of_its_angle():
    lowered(model("int64[1,1,1,40] i", "f=Cast<to=11>(i) y=Cos(f)"), "dla", ranges={"i": (11, 11)})


def test_a_remainder_by_itself_is_zero_however_each_read_of_it_is_rounded():
    module = model("float[1,1,3,9] x", "a=Add(x,#1.9775598) m=Mod<fmod=1>(a,a) y=Add(m,#1)")
    result = onnxlower.lower(module, "dla", ranges={"x": (-4, 4)}, fp16=True).module
    feed = {"x": np.random.default_rng(0).normal(size=(1, 1, 3, 9)).astype(np.float32)}
    assert (onnxlower.execute(result, feed)[0] == 1).all()


def test_a_quotient_of_whole_doubles_is_not_narrowed_in_silence():
    module = model("int8[2,3] i", "f=Cast<to=11>(i) y=Div(f,six)", constants="double six={6}")
    result = onnxlower.lower(module, "qnn")
    assert "narrow_double" in result.report.rounding and onnxlower.validate(module, result)


def test_a_float16_result_for_a_half_backend_is_judged_with_each_op_rounded():
    module = model("float16[3,1] x, float16[3,2] z", "a=Add(x,z) y=ArgMax<keepdims=0>(a)")
    result = onnxlower.lower(module, "rknn", ranges={"x": (-9, 9), "z": (-9, 9)})
    assert "ArgMax" not in result.module.op_counts() and onnxlower.validate(module, result, target="rknn")


def test_what_is_left_to_the_host_is_not_held_to_half_precision(tmp_path):
    module = model("float[4] x", "k=Greater(x,#0) c=Compress(x,k) y=Div(c,#1e-5)")
    options = {
        "target": "qnn",
        "allow_illegal": True,
        "executor": "onnxruntime",
        "inputs": {"x": np.float32([1, 2, -3, 4])},
    }
    report = onnxlower.compile(module, tmp_path / "out.onnx", **options).report
    assert "Div" in {each.op for each in report.illegal} and report.validation["outcome"] == "match"


@pytest.mark.parametrize("body", ["y=Clip<min=-0.9,max=0.9>(x)", "y=Pad<pads=[0,0,1,0,0,1],value=0.9>(x)"])
def test_a_value_that_is_an_attribute_may_be_rounded_to_half_too(body):
    module = model("float[1,1,5] x", body, opset=9)
    feed = {"x": np.full((1, 1, 5), 1.868, np.float32)}
    assert onnxlower.validate(module, legal(module, "dla", fp16=True), inputs=feed)


def test_a_remainder_of_operands_that_are_rounded_to_half_may_be_zero():
    module = model("float[1,4] x, float[1,4] z", "m=Mod<fmod=1>(x,z) y=Cast<to=9>(m)", opset=17)
    feed = {"x": np.float32([[1.2001, 5, 7, 8]]), "z": np.float32([[0.6, 3, 3, 3]])}
    result = onnxlower.run(module, "to-fp16").module
    assert not onnxlower.execute(result, feed)[0][0, 0] and onnxlower.validate(module, result, inputs=feed)


def test_a_count_is_still_one_when_its_shape_has_become_known():
    body = "s=SequenceConstruct(p,q) a=SequenceAt(s,@0) r=Reshape(a,[-1]) f=Cast<to=1>(r) y=Mul(f,#1.3544589)"
    module = model("int64[3] p, int64[2] q", body).granting({"p": (0, 1)})
    result, feed = (
        onnxlower.run(module, "simplify,to-fp16").module,
        {"p": np.array([1, 0, 1]), "q": np.array([7, 8])},
    )
    assert onnxlower.execute(result, feed)[0][0] == np.float32(1.3544589)


def test_the_integer_of_a_nan_may_be_infinite_in_half_precision():
    body = "w=Cast<to=7>(x) n=Cast<to=6>(w) f=Cast<to=1>(n) y=MatMul(f,k)"
    module = model("float[2,2] x", body, constants="float[2,2] k={0,1.5,2.5,3}")
    result, feed = onnxlower.lower(module, "dla", fp16=True).module, {"x": np.float32([[np.nan, 2], [3, 4]])}
    assert onnxlower.validate(module, result, inputs=feed)
    assert not onnxlower.validate(
        model("float[2,2] x", body, constants="float[2,2] k={0,1.5,2.5,4}"), result, inputs=feed
    )


def test_a_masks_fill_stays_one_factor():
    module = model(
        "bool[1,1,1,2] c, float[1,1,1,2] x", "f=Cast<to=1>(c) m=Mul(f,#-1e30) s=Add(x,m) y=Softmax(s)"
    )
    result = onnxlower.lower(module, "dla", fp16=True)
    assert result.module.op_counts()["Mul"] == 1 and onnxlower.validate(module, result)


def test_a_dynamic_quantizer_keeps_its_ties_where_the_target_cannot_divide():
    module = model("float[4] x", "y,s,z=DynamicQuantizeLinear(x)")
    result = onnxlower.lower(module, Path(__file__).parents[3] / "examples/targets/two_dozen.toml")
    (steps,) = onnxlower.execute(result.module, {"x": np.float32([2, -3, -2.5, 0.5])})
    assert result.report.legal and steps.tolist() == [255, 0, 26, 179]
