"""From a float model to a QDQ one."""

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower import CompileError, InputError

RNG = np.random.default_rng(0)
LAYERS = model("float[1,4,8,8] x", "a=Conv(x,W(4,4,1,1)) r=Relu(a) y=Conv(r,W(4,4,1,1))")
IMAGES = [{"x": RNG.normal(size=(1, 4, 8, 8)).astype(np.float32)} for _ in range(8)]
ATTENTION = """q=MatMul(x,W(4,4)) t=Transpose<perm=[0,2,1]>(x) s=MatMul(q,t) f=Cast<to=1>(m) n=Sub(#1,f)
    b=Mul(n,#-3.4e38) a=Add(s,b) p=Softmax(a) y=MatMul(p,x)"""
MASKED = model("float[1,8,4] x, int64[1,8] m", ATTENTION).granting({"m": (0, 1)}, ["finite"])


def mask(length, count):
    return (np.arange(length) < count)[None].astype(np.int64)


SENTENCES = [
    {"x": RNG.uniform(-1, 1, (1, 8, 4)).astype(np.float32), "m": mask(8, n)} for n in (3, 5, 8, 6, 4, 7)
]


@pytest.fixture
def quantized(tmp_path):
    def compile_(module, feeds, target="dla", width="int8", **options):
        options = {"inputs": feeds, "quantize": width, "executor": "onnxruntime"} | options
        result = onnxlower.compile(module, tmp_path / "out.onnx", target=target, **options)
        written = onnxlower.load(tmp_path / "out.onnx")
        assert onnxlower.check(written, target).legal
        return written, result.report

    return compile_


def decibels(original, result, feeds, part=...):
    want, got = (
        np.stack([onnxlower.execute(each, feed)[0][part] for feed in feeds]) for each in (original, result)
    )
    return 10 * np.log10(np.sum(want**2) / np.sum((got - want) ** 2))


def reads_quantized(module, code):
    graph = module.graph
    ops = [op for op in graph.ops if op.code == code]
    return [
        all(getattr(graph.producer(v), "code", "") == "DequantizeLinear" for v in op.operands[:2])
        for op in ops
    ]


@pytest.mark.parametrize(
    ("target", "width", "least"), [("dla", "int8", 30), ("qnn", "int8", 30), ("qnn", "int16", 45)]
)
def test_the_report_has_the_true_noise(target, width, least, quantized):
    result, report = quantized(LAYERS, IMAGES, target, width)
    measured, layers = decibels(LAYERS, result, IMAGES), report.quantization["layers"]
    assert measured > least and report.quantization["outputs"][0]["decibels"] == pytest.approx(
        measured, abs=0.1
    )
    assert reads_quantized(result, "Conv") == [True, True] and report.validation["outcome"] == "match"
    assert [each["decibels"] for each in layers] == sorted(each["decibels"] for each in layers)
    assert layers[0]["decibels"] > least
    assert sum(each["share"] for each in layers) == pytest.approx(1, abs=0.01)


def test_keep_float_spares_a_node(quantized):
    result, report = quantized(LAYERS, IMAGES, keep_float=["y"])
    assert reads_quantized(result, "Conv") == [True, False] and "--keep-float" in report.spared[0]["why"]
    with pytest.raises(InputError, match="nothing"):
        quantized(LAYERS, IMAGES, keep_float=["nothing"])


@pytest.mark.parametrize("target", ["dla", "qnn"])
def test_positions_that_travel_as_floats_stay_exact(target, quantized):
    body = "c=CumSum(m,@1) p=Mul(c,m) e=Gather(W(700,4),p) y=MatMul(e,W(4,4))"
    module, feeds = (
        model("int64[1,600] m", body).granting({"m": (0, 1)}),
        [{"m": mask(600, n)} for n in (600, 310)],
    )
    assert decibels(module, quantized(module, feeds, target)[0], [{"m": mask(600, 555)}]) > 35


def test_a_lowered_model_says_that_it_carries_integers_in_floats():
    module = model("int64[1,6] m", "p=Mul(m,m) y=Gather(W(9,4),p)").granting({"m": (0, 2)})
    assert "carry integers in floats" in str(onnxlower.lower(module, "dla").report)
    assert "carry integers" not in str(onnxlower.lower(LAYERS, "dla").report)


def test_a_mask_leaves_steps_for_the_scores(quantized):
    result, report = quantized(MASKED, SENTENCES[:4])
    assert decibels(MASKED, result, SENTENCES[4:]) > 20 and "shrank" in str(report)


def test_a_mask_stays_where_a_smaller_one_changes_the_weights():
    wholly = [{"x": SENTENCES[0]["x"], "m": mask(8, 0)}]
    for feeds in (wholly, []):
        result = onnxlower.run(MASKED, "prepare-quantization", inputs=feeds)
        assert result.module.same_as(MASKED) and "the masks" in str(result.report)


def test_boxes_and_scores_do_not_share_a_scale(quantized):
    body = "a=Conv(x,W(2,4,1,1)) s=Sigmoid(a) b=Mul(s,#640) c=Conv(x,W(2,4,1,1)) p=Sigmoid(c) y=Concat<axis=1>(b,p)"
    module = model("float[1,4,8,8] x", body)
    assert decibels(module, quantized(module, IMAGES)[0], IMAGES, np.s_[:, 2:]) > 30


def test_the_preparation_is_a_pass_that_lists_what_to_leave_alone(tmp_path):
    passes = "simplify,prepare-quantization,lower"
    result = onnxlower.compile(MASKED, tmp_path / "out.onnx", target="dla", passes=passes, inputs=SENTENCES)
    largest = max(abs(v.tensor.array()).max() for v in result.module.graph.captures if v.dtype.is_float)
    assert result.report.spared and largest < 1000 and "QuantizeLinear" not in result.module.op_counts()


def test_an_output_that_is_mostly_noise_is_not_written(quantized, tmp_path):
    module = model(
        "float[1,4,8,8] x", "a=Add(x,#3000) r=Conv(a,W(4,1,1,1))<group=4> m=ReduceMean(r,[2,3]) y=Sub(r,m)"
    )
    with pytest.raises(CompileError, match="mostly noise"):
        quantized(module, IMAGES, "qnn")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": []}, "give --inputs"),
        ({"fp16": True}, "--fp16"),
        ({"quantize": "int4"}, "int4"),
        ({"opset": 11}, "opset 13"),
    ],
)
def test_what_cannot_be_quantized_is_bad_input(options, cause, quantized):
    with pytest.raises(InputError, match=cause):
        quantized(LAYERS, IMAGES, **options)


def test_a_quantized_model_is_not_quantized_again(quantized):
    with pytest.raises(InputError, match="quantized already"):
        quantized(quantized(LAYERS, IMAGES)[0], IMAGES)


def test_weights_that_are_quantized_already_stay_so(quantized):
    module = model(
        "float[3,2] x, int64[3] i",
        "w=DequantizeLinear(q,#0.1) r=Gather(w,i) a=Add(r,x) y=MatMul(a,w)",
        constants="int8[2,2] q={1,-7,30,12}",
    ).granting({"i": (0, 1)})
    feeds = [{"x": RNG.normal(size=(3, 2)).astype(np.float32), "i": np.array([0, 1, 1])} for _ in range(8)]
    written, _ = quantized(module, feeds, "onnxruntime")
    assert decibels(module, written, feeds) > 30


def test_a_target_without_the_width_refuses(quantized):
    with pytest.raises(CompileError, match="int16"):
        quantized(LAYERS, IMAGES, "dla", "int16")


def test_a_folder_of_samples_is_a_calibration_set(tmp_path, cli):
    (samples := tmp_path / "samples").mkdir()
    np.savez(samples / "0.npz", **IMAGES[0])
    np.save(samples / "1.npy", IMAGES[1]["x"])
    (samples / "._1.npy").write_bytes(b"what macOS leaves in an archive")
    onnxlower.save(LAYERS, tmp_path / "in.onnx")
    flags = "--target", "dla", "--quantize", "int8", "--inputs", samples, "--report", tmp_path / "r.html"
    status, printed = cli("compile", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", *flags)
    assert (
        status == 0
        and "on 2 feeds" in printed
        and "Signal to noise" in (tmp_path / "r.html").read_text("utf-8")
    )


def test_two_steps_share_one_file_of_weights(tmp_path):
    proto = onnxlower.to_proto(model("float[n,64] x", "p=MatMul(x,W(64,512)) y=Softsign(p)"))
    first, second = tmp_path / "prefill.onnx", tmp_path / "decode.onnx"
    onnxlower.compile(proto, first, target="dla", dims={"n": 8}, external_data=True)
    onnxlower.compile(proto, second, target="dla", dims={"n": 1}, share_weights=first)
    assert second.stat().st_size < 5000 and len(list(tmp_path.iterdir())) == 3
    onnxlower.save(model("float[1,64] x", "y=MatMul(x,W(64,99))"), first, external_data=True)
    onnx.checker.check_model(second)
    assert onnxlower.validate(onnxlower.load(proto, dims={"n": 1}), onnxlower.load(second))
    (tmp_path / "far").mkdir()
    for output, other, cause in (
        (tmp_path / "far/a.onnx", first, "its folder"),
        (first, first, "another model"),
    ):
        with pytest.raises(InputError, match=cause):
            onnxlower.save(LAYERS, output, share_weights=other)


@pytest.mark.parametrize(("target", "most"), [("openvino", 64), ("dla", 127)])
def test_weights_use_the_range_that_the_target_takes(quantized, target, most):
    written, _ = quantized(LAYERS, IMAGES, target)
    weights = [written.graph.producer(op.operands[1]).input for op in written.graph.ops if op.code == "Conv"]
    assert [np.abs(each.tensor.array()).max() for each in weights] == [most, most]
    assert decibels(LAYERS, written, IMAGES) > 25
