"""`--pad` and `--bound`: one static model for every size up to the bounds."""

import itertools
import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model
from padding import assert_same_at, assert_static

import onnxlower
from onnxlower import BoundExceeded, Declined, InputError, Padding

ROOT = Path(__file__).parent.parent.parent
HALVING = "body=l(int64 i, bool go, float[2] v)=>(bool on, w, seen){w=Mul(v,#0.5) seen=ReduceMax<keepdims=0>(w) on=Greater(seen,#1)}"
UNTIL_SMALL = f"p=ReduceMax<keepdims=0>(x) s=Greater(p,#1) y,z=Loop<{HALVING}>( ,s,x)"
PICKED = "c=Greater(x,#0) n=NonZero(c) t=Transpose(n) y=GatherND(x,t)"
SUPPRESSED = "y=NonMaxSuppression(b,s,[{}],k,l)"
LIMITS = "float[1] k={0.3}, float[1] l={0.1}"

# Each is tried at every size up to its bounds.
MODELS = {
    "a size of one broadcasts": ("float[n,2] x, float[m,2] z", "y=Mul(x,z)", {"n": 3, "m": 3}),
    "parts join at their true ends": ("float[n] x, float[m] z", "y=Concat<axis=0>(x,z,x)", {"n": 3, "m": 2}),
    "a bias refills the padding": ("float[1,1,n] x", "a=Conv<pads=[1,1]>(x,W(2,1,3),W(2)) y=Conv<pads=[2,2],strides=[2]>(a,W(1,2,3))", {"n": 7}),
    "SAME moves the windows": ("float[1,1,n] x", 'y=Conv<auto_pad="SAME_UPPER",strides=[2]>(x,W(1,1,3))', {"n": 7}),
    "a pool's window nearly fits": ("float[1,1,n] x", "y=MaxPool<kernel_shape=[3],strides=[2]>(x)", {"n": 7}),
    "averages count true elements": ("float[1,1,n] x", "y=AveragePool<kernel_shape=[3],pads=[1,1],strides=[2],ceil_mode=1>(x)", {"n": 7}),
    "a norm is taken apart": ("float[1,2,n] x", "y=InstanceNormalization(x,W(2),W(2))", {"n": 5}),
    "attention": ("float[n,2] x", "t=Transpose(x) s=MatMul(x,t) p=Softmax(s) y=MatMul(p,x)", {"n": 4}),
    "axes merge and split": ("float[n,m] x", "f=Reshape(x,[-1]) c=CumSum(f,@0) s=Shape(x) y=Reshape<allowzero=1>(c,s)", {"n": 3, "m": 3}),
    "a zero copies a size": ("float[n,m] x", "s=Shape(x) t=Gather(s,[1,0]) y=Reshape(x,t)", {"n": 2, "m": 2}),
    "the end is the true one": ("float[n] x", "y=Slice(x,[-1],[-99],[0],[-2])", {"n": 5}),
    "a size computed in floats": ("float[n] x", "s=Shape(x) f=Cast<to=1>(s) h=Mul(f,#0.7) c=Cast<to=7>(h) y=Slice(x,[0],c)", {"n": 6}),
    "an empty total divides nothing": ("float[n] x", "e=Exp(x) t=ReduceSum(e) y=Div(e,t)", {"n": 3}),
    "chosen elements": ("float[2,n] x", PICKED, {"n": 3}),
    "negative scatter indices": ("float[n] x", "a=Sign(x) i=Cast<to=7>(a) y=ScatterElements<reduction=\"add\">(W(3),i,x)", {"n": 4}),
    "branches differ in shape": ("float[n] x", "t=ReduceSum<keepdims=0>(x) c=Less(t,#0) y=If<then_branch=a()=>(u){u=Concat<axis=0>(x,x)},else_branch=b()=>(v){v=Slice(x,[1],[9])}>(c)", {"n": 3}),
    "a branch indexes only what is there": ("float[n] x", "s=Size(x) c=Less(@2,s) y=If<then_branch=a()=>(u){u=Gather(x,[2])},else_branch=b()=>(v){v=Neg(x)}>(c)", {"n": 4}),
    "a scan runs backward from the true end": ("float[n,2] x", "y,z=Scan<num_scan_inputs=1,scan_input_directions=[1],scan_output_directions=[1],body=b(float[2] s,float[2] r)=>(t,u){d=Mul(s,#0.5) t=Add(d,r) u=Neg(t)}>(W(2),x)", {"n": 3}),
    "a sequence grows": ("float[n] x", "k=Size(x) e=SequenceEmpty<dtype=1>() q=Loop<body=l(int64 i,bool go,seq(float[]) a)=>(bool on,seq(float[]) b){j=Reshape(i,[1]) p=Slice(x,j,[9]) b=SequenceInsert(a,p) on=Identity(go)}>(k, ,e) y=ConcatFromSequence<axis=0>(q)", {"n": 3}),
    "a sequence is split and edited": ("float[n] x", "q=SplitToSequence(x,@2) r=SequenceInsert(q,x,@1) s=SequenceErase(r,@0) l=SequenceAt(s,@-1) c=ConcatFromSequence<axis=0>(s) y=Concat<axis=0>(l,c)", {"n": 5}),
}  # fmt: skip


def feeds(module, bounds):
    for sizes in itertools.product(*(range(most + 1) for most in bounds.values())):
        rng, named = np.random.default_rng(sizes), dict(zip(bounds, sizes, strict=True))
        shapes = {
            value.name: [named.get(str(dim), dim) for dim in value.shape] for value in module.graph.inputs
        }
        feed = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
        try:
            onnxlower.execute(module, feed)
        except onnxlower.ExecutionError:
            continue
        yield feed


@pytest.mark.parametrize("target", [None, "dla"])
@pytest.mark.parametrize("name", MODELS)
def test_the_corner_is_the_originals_at_every_size(name, target):
    inputs, body, bounds = MODELS[name]
    module = model(inputs, body, opset=18, outputs="y, z" if "y,z=" in body else "y")
    padded = onnxlower.pad(module, bounds)
    if target:
        result = onnxlower.lower(module, target, bounds=bounds, assume=["finite", "no-signed-zeros"])
        assert result.report.legal, str(result.report)
        padded = result.module
    assert_static(padded)
    tried = list(feeds(module, bounds))
    assert len(tried) > 1
    for feed in tried:
        assert_same_at(module, padded, feed)


def test_a_mask_is_not_repeated():
    module = model(
        "float[1,1,n] x",
        "a=Conv<pads=[1,1]>(x,W(1,1,3)) r=Relu(a) b=Conv<pads=[1,1]>(r,W(1,1,3)) c=Conv<pads=[1,1]>(r,W(1,1,3)) y=Add(b,c)",
    )
    counts = onnxlower.pad(module, {"n": 8}).op_counts()
    assert (counts["Less"], counts["Where"]) == (1, 2)


@pytest.mark.parametrize("granted", ["n:1", "t:0", "y:0"])
def test_a_grant_holds_in_every_tensor_that_shares_the_size(granted):
    module = model("float[8] x", PICKED)
    padded = onnxlower.pad(module, {granted: 3})
    assert [(each["name"], each["basis"]) for each in Padding.of(padded.metadata).sizes] == [
        ("n:1", "granted")
    ]
    assert_same_at(module, padded, {"x": np.float32(np.arange(8) - 4)})
    with pytest.raises(BoundExceeded, match=f"{granted}=3"):
        onnxlower.execute_padded(padded, {"x": np.float32(np.arange(8) - 3)})


def test_a_branch_that_is_not_taken_raises_no_flag():
    body = f"y=If<then_branch=a()=>(u){{{PICKED.replace('y=', 'u=')}}},else_branch=b()=>(v){{v=Neg(x)}}>(k)"
    padded, x = onnxlower.pad(model("float[4] x, bool k", body), {"n:1": 2}), np.ones(4, np.float32)
    assert onnxlower.execute_padded(padded, {"x": x, "k": np.array(False)})[0].tolist() == [-1] * 4
    with pytest.raises(BoundExceeded):
        onnxlower.execute_padded(padded, {"x": x, "k": np.array(True)})


def test_a_loop_raises_the_flag_only_if_one_more_trip_would_run():
    module = model("float[2] x", UNTIL_SMALL, outputs="y, z")
    padded = onnxlower.pad(module, {"y:trips": 3})
    for peak in (0.5, 2, 8):
        assert_same_at(module, padded, {"x": np.float32([peak, 0])})
    with pytest.raises(BoundExceeded):
        onnxlower.execute_padded(padded, {"x": np.float32([8.5, 0])})


def test_trips_after_the_last_do_not_overflow():
    squaring = "body=l(int64 i, bool go, float[1] v)=>(bool on, w){w=Mul(v,v) m=ReduceMax<keepdims=0>(w) on=Less(m,#1e19)}"
    module = model("float[1] x", f"y=Loop<{squaring}>(@12, ,x)")
    result = onnxlower.lower(module, "dla", pad=True, assume=["finite", "no-signed-zeros"])
    assert result.report.legal
    assert_same_at(module, result.module, {"x": np.float32([10])})


def test_durations_get_a_range_from_their_grant():
    body = "a=Abs(x) d=Cast<to=7>(a) c=CumSum(d,@0) t=Gather(c,@-1) r=Range(@0,t,@1) u=Unsqueeze(c,[1]) l=Less(r,u) y=Cast<to=1>(l)"
    module = model("float[n] x", body)
    result = onnxlower.lower(module, "dla", bounds={"n": 3, "r:0": 6}, assume=["finite", "no-signed-zeros"])
    assert result.report.legal, str(result.report)
    assert_same_at(module, result.module, {"x": np.float32([2.5, 4])})
    with pytest.raises(BoundExceeded):
        onnxlower.execute_padded(result.module, {"x": np.float32([1e30, 0])})


@pytest.mark.parametrize(("boxes", "most", "bounds"), [(12, 99, {}), (600, 4, {}), (2000, 9999, {"y:0": 40})])
def test_suppression_keeps_the_same_boxes_in_the_same_order(boxes, most, bounds):
    module = model(f"float[2,{boxes},4] b, float[2,2,{boxes}] s", SUPPRESSED.format(most), constants=LIMITS)
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 5, (2, 2, boxes)) * (rng.random((2, 2, boxes)) < 10 / boxes)
    feed = {"b": np.float32(rng.uniform(0, 9, (2, boxes, 4))), "s": np.float32(scores)}
    (want,), (got,) = (
        onnxlower.execute(module, feed),
        onnxlower.execute_padded(onnxlower.pad(module, bounds), feed),
    )
    assert len(want) > 8 and got.tolist() == want.tolist()


@pytest.mark.parametrize(
    ("inputs", "body", "options", "advice"),
    [
        ("float[n,?] x", "y=Neg(x)", {}, "--bound n=N --bound x:1=N"),
        ("float x", "r=Range(#0,x,#1) y=Sin(r)", {}, "--bound r:0=N"),
        ("float[2] x", UNTIL_SMALL, {}, "--bound y:trips=N"),
        (
            "float[1,8400,4] b, float[1,1,8400] s",
            SUPPRESSED.format(2**62),
            {"constants": LIMITS},
            "--bound y:0=N",
        ),
    ],
)
def test_a_missing_bound_is_named(tmp_path, cli, inputs, body, options, advice):
    onnxlower.save(model(inputs, body, **options), path := tmp_path / "m.onnx")
    for flags in (["--pad"], []):
        status, printed = cli("compile", path, "-o", tmp_path / "o.onnx", "--target", "dla", *flags)
        assert status == 1 and advice in printed and not (tmp_path / "o.onnx").exists()


def test_padding_is_suggested_where_it_needs_no_bound():
    assert "give --pad" in str(onnxlower.lower(model("float[4] x", PICKED), "dla").report)


def test_an_op_without_a_rule_is_refused_by_name():
    with pytest.raises(Declined, match="Det 'y' cannot be padded"):
        onnxlower.pad(model("float[n,n] x", "y=Det(x)"), {"n": 4})


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ({"m": 3}, "unknown open dimension"),
        ({"n": 0}, "from 1"),
        ({"n": 2, "q:0": 1}, "unknown tensor"),
        ({"n": 2, "y:trips": 1}, "neither an axis"),
        ({"n": 2, "y:3": 1}, "no axis 3"),
        ({"n": 2, "x:0": 3}, "twice"),
    ],
)
def test_a_bad_bound_is_an_error(bounds, cause):
    with pytest.raises(InputError, match=cause):
        onnxlower.pad(model("float[n] x", "y=Neg(x)"), bounds)


def test_the_command_reports_sizes_and_the_file_tells_how_to_call_it(tmp_path, cli):
    onnxlower.save(module := model("float[n] x", PICKED), path := tmp_path / "m.onnx")
    flags = ["--target", "dla", "--bound", "n=6", "--assume", "finite,no-signed-zeros"]
    status, printed = cli(
        "compile", path, "-o", tmp_path / "o.onnx", *flags, "--adapt-io", "--report", tmp_path / "r.json"
    )
    assert status == 0 and "n: at most 6 (given)" in printed and "n:1: at most 6 (proved)" in printed
    assert len(json.loads((tmp_path / "r.json").read_text())["sizes"]) == 2
    padded = onnxlower.load(tmp_path / "o.onnx")
    assert onnxlower.execute_padded(padded, {"x": np.float32([1, -2, 3])})["y"].tolist() == [1, 3]
    assert onnxlower.validate(module.granting(assume=["finite", "no-signed-zeros"]), padded)
    with pytest.raises(BoundExceeded, match="n is 7"):
        onnxlower.execute_padded(padded, {"x": np.ones(7, np.float32)})
    status, printed = cli("split", path, "-o", tmp_path / "parts", *flags)
    assert status == 0 and "match on" in printed


def test_given_inputs_refute_a_grant(tmp_path):
    with pytest.raises(onnxlower.CompileError, match="a bound is false"):
        onnxlower.compile(
            model("float[4] x", PICKED),
            tmp_path / "o.onnx",
            passes="",
            bounds={"y:0": 2},
            inputs={"x": np.ones(4, np.float32)},
        )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("Where", "Max", "padding of 'y' is not zero"), ("Less", "LessOrEqual", "")],
)
def test_validation_sees_padding_that_leaks(old, new, cause):
    module = model("float[n] x", "e=Exp(x) t=ReduceSum(e) y=Add(e,t)")
    proto = onnxlower.to_proto(onnxlower.pad(module, {"n": 5}))
    node = [each for each in proto.graph.node if each.op_type == old][-1]
    node.op_type, node.input[:] = new, node.input[-2:]
    found = onnxlower.validate(module, onnxlower.load(proto))
    assert found.outcome is onnxlower.Outcome.MISMATCH and cause in found.cause


def test_validation_sees_a_flag_that_is_never_raised():
    module = model("float[8] x", PICKED)
    padded = onnxlower.pad(module, {"y:0": 3})
    zero = onnxlower.Value.constant(onnxlower.Tensor.of(np.zeros(1, np.int64)))
    silent = padded.with_graph(replace(padded.graph, outputs=(*padded.graph.outputs[:-1], zero)))
    assert "bounds.exceeded is 0" in onnxlower.validate(module, silent).cause


def test_a_step_that_concatenates_its_cache_generates_the_same_tokens(tmp_path):
    runpy.run_path(ROOT / "examples/growing_decoder.py")["write"](path := tmp_path / "step.onnx")
    options = {"bounds": {"past": 15}, "ranges": {"input_ids": (0, 63)}, "assume": ["finite"]}
    static = onnxlower.compile(path, tmp_path / "static.onnx", target="dla", **options).module

    def generated(module, run):
        tokens, cache = [7], dict.fromkeys(("past_key", "past_value"), np.zeros((1, 2, 0, 8), np.float32))
        for _ in range(16):
            results = run(module, {"input_ids": np.array([tokens[-1:]]), **cache})
            cache = {name: results[name.replace("past", "present")] for name in cache}
            tokens.append(int(results["logits"].argmax()))
        return tokens

    tokens = generated(onnxlower.load(path), onnxlower.execute)
    assert len(set(tokens)) > 4 and generated(static, onnxlower.execute_padded) == tokens
    onnx.checker.check_model(tmp_path / "static.onnx", full_check=True)


def test_nested_loops_that_emit_nothing_are_refused_too():
    body = "v3=Identity(x)"
    for n in (2, 1, 0):
        inputs, outputs = f"int64 i{n}, bool c{n}, float[2] s{n}", f"bool k{n}, float[2] v{n + 1}"
        body = f'v{n}=Loop(n,"",x)<body=b{n}({inputs})=>({outputs}){{k{n}=Identity(c{n}) {body}}}>'
    with pytest.raises(onnxlower.Declined, match="trips"):
        onnxlower.pad(model("float[2] x", body, outputs="v0", constants="int64 n={4000}"))
