"""Validation segment by segment: faults that the noise of a whole model would hide, and right results that differ."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower.backend import OnnxRuntime
from onnxlower.frontend import layouts, resizing
from onnxlower.testing import diff
from onnxlower.validation import is_heavy
from onnxlower.validation.fidelity import is_its_file
from onnxlower.validation.lockstep.layouts import best_layout, in_original_order, in_result_order
from onnxlower.validation.lockstep.plan import Plan

X = "float[256,256] x"


def large(middle="n=Identity(m)", last="y=Identity(z)", inputs=X, outputs="y"):
    """Three layers, `middle` from m to n, three more, and `last` from z."""

    def layers(first, stem, result):
        names = [first, f"{stem}1", f"{stem}2", result]
        return " ".join(
            f"{stem}w{i}=Sub(W(256,256),#0.6) {stem}p{i}=MatMul({a},{stem}w{i}) {b}=LayerNormalization({stem}p{i},W(256))"
            for i, (a, b) in enumerate(pairwise(names))
        )

    made = model(inputs, f"{layers('x', 'a', 'm')} {middle} {layers('n', 'b', 'z')} {last}", outputs=outputs)
    assert is_heavy(made)
    return made


CHAOS = "h=Mul(z,#1e7) y=Sin(h)"
TIED = "r=Add(z,#90) s=Sigmoid(r) v,i=TopK(s,[4]) y=GatherElements<axis=1>(z,i)"


@pytest.mark.parametrize("last", [CHAOS, TIED, "y=Mul(z,#0)"])
def test_a_fault_is_found_whatever_follows_it(last):
    found = onnxlower.validate(large("n=Sigmoid(m)", last), large("n=HardSigmoid(m)", last))
    assert found.outcome == "mismatch" and (found.place.difference.name, found.place.code) == ("n", "Sigmoid")


def test_a_match_reports_both_errors_and_how_much_it_compared():
    original = large("n=Div(m,#3)", CHAOS)
    found = onnxlower.validate(original, large("n=Mul(m,#0.33333334)", CHAOS))
    assert found and found.compared == found.nodes == len(original.graph.ops)
    assert 0 < max(each.relative for each in found.segments) < 1e-6 and found.outputs[0].relative > 0.1
    assert f"{found.nodes} of {found.nodes} nodes" in str(found)


def test_a_bound_as_large_as_the_value_is_no_match(cli, tmp_path):
    original, result = large(last=CHAOS), large(last="f=Mul(z,#3e3) g=Mul(f,#3333.3333) y=Sin(g)")
    found = onnxlower.validate(original, result)
    assert found.outcome == "not proven" and "'y'" in found.cause and found.compared < found.nodes
    onnxlower.save(original, source := tmp_path / "m.onnx")
    (rules := tmp_path / "r.py").write_text(
        "from onnxlower import rule\n@rule('Sin(Mul(x, _))', rounds=True)\ndef apart(x, b):\n"
        "    return b.op('Sin', b.mul(b.mul(x, 3e3), 3333.3333)) if x.name == 'z' else None\n"
    )
    command = ["opt", source, "-o", tmp_path / "o.onnx", "--passes", f"{rules}:apart"]
    status, printed = cli(*command)
    assert status == 1 and "not proven" in printed and not (tmp_path / "o.onnx").exists()
    assert cli(*command, "--no-validate")[0] == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("n=Min(m,#50)", "n=Identity(m)"),
        ("c=Greater(m,#7) n=Where(c,m,#0.5)", "g=GreaterOrEqual(m,#7) n=Where(g,m,#0.5)"),
        ("n=Softmax(m)", "e=Exp(m) s=ReduceSum(e,[1]) n=Div(e,s)"),
        ("n=Round(m)", "h=Add(m,#0.5) n=Floor(h)"),
    ],
)
def test_a_segment_gets_values_that_never_reach_it_on_a_feed(first, second):
    def after_a_product(middle):
        return large(
            f"t=MatMul(m,W(256,256)) u=Mul(t,#1e-3) {middle.replace('(m', '(u').replace(',m', ',u')}"
        )

    found = onnxlower.validate(after_a_product(first), after_a_product(second))
    assert (
        found.outcome == "mismatch" and "on edge values" in found.cause and found.place.difference.name == "n"
    )


def test_edge_values_do_not_fall_between_the_steps_of_a_quantizer():
    def pair(x, y, step=0.25):
        return f"{y}q=QuantizeLinear({x},#{step}) {y}=DequantizeLinear({y}q,#{step})"

    first = f"{pair('m', 'd')} t=Transpose(d)"
    once = large(f"{first} n=Sigmoid(t)")
    assert onnxlower.validate(large(f"{first} {pair('t', 'e')} n=Sigmoid(e)"), once)
    assert not onnxlower.validate(large(f"{first} {pair('t', 'e', 0.3)} n=Sigmoid(e)"), once)


def test_edge_values_keep_within_what_is_proved():
    assert onnxlower.validate(large("s=Sigmoid(m) n=Clip(s,#0,#1)"), large("s=Sigmoid(m) n=Identity(s)"))
    assert not onnxlower.validate(
        large("s=Sigmoid(m) n=Clip(s,#1e-6,#1)"), large("s=Sigmoid(m) n=Identity(s)")
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("t=Mul(m,#2) r=Relu(t) n=Neg(r)", "t=Neg(m) r=Min(t,#0) n=Mul(r,#2)"),
        ("t=Mul(m,#4) p=MatMul(t,m) n=Relu(p)", "t=Mul(m,#2) p=MatMul(t,m) r=Relu(p) n=Mul(r,#2)"),
        ("t=Add(m,#0) n=Softmax(t)", "t=Add(m,#1) n=Softmax(t)"),
        ("t=Abs(m) n=Sqrt(t)", "s=Transpose(m) t=Abs(s) r=Sqrt(t) n=Transpose(r)"),
    ],
)
def test_a_name_that_means_something_else_is_no_cut(first, second):
    found = onnxlower.validate(large(first), large(second), styles=["plain"])
    assert found, found


def test_a_layout_excuses_no_missing_transpose():
    found = onnxlower.validate(large("n=Transpose(m)"), large("n=Identity(m)"))
    assert found.outcome == "mismatch" and found.place.difference.name == "n"


@pytest.mark.parametrize(
    ("digits", "perm", "shape"),
    [
        ((2, 6, 20), (0, 2, 1), (1, 40, 6, 1)),
        ((2, 6, 4, 5), (0, 2, 1, 3), (8, 6, 5)),
        ((240,), (0,), (15, 16)),
    ],
)
def test_a_layout_is_found(digits, perm, shape):
    want = np.maximum(0, np.random.default_rng(0).normal(size=(2, 6, 20))).astype(np.float32)
    got = want.reshape(digits).transpose(perm).reshape(shape).astype(np.float16)
    found = best_layout(want, got, ())
    np.testing.assert_array_equal(in_original_order(got, found, want.shape), want.astype(np.float16))
    np.testing.assert_array_equal(in_result_order(want, found, shape).astype(np.float16), got)


def test_lowering_records_the_layouts():
    module = model("float[1,6,8] x", "p=MatMul(x,W(8,5)) r=Relu(p) q=MatMul(r,W(5,3)) y=Tanh(q)")
    result = onnxlower.lower(module, "dla").module
    cuts = [cut for pair in Plan(module, result).pairs for cut in pair.cuts if cut.transposes]
    assert cuts
    feed = {"x": np.random.default_rng(0).normal(size=(1, 6, 8)).astype(np.float32)}
    for cut in cuts:
        want, got = (
            onnxlower.execute(onnxlower.extract(m, None, [cut.name]), feed)[0] for m in (module, result)
        )
        np.testing.assert_allclose(cut.aligned(want, got), want, atol=1e-5)


@pytest.mark.parametrize("make", [large, lambda body: model("float[64] m", body, outputs="n")])
def test_draws_are_shared(make):
    first = make("r=RandomNormalLike(m) s=RandomNormalLike(m) d=Sub(r,s) n=Add(m,d)")
    assert onnxlower.validate(
        first, make("r=RandomNormalLike(m) s=RandomNormalLike(m) e=Add(m,r) n=Sub(e,s)")
    )
    merged = make("r=RandomNormalLike(m) d=Sub(r,r) n=Add(m,d)")
    assert onnxlower.validate(first, merged).outcome == "mismatch"


BRANCHES = "y=If(c)<then_branch=t()=>(u){{s={}(z) h=Mul(s,#1e7) u=Sin(h)}}, else_branch=e()=>(v){{v=Neg(z)}}>"
LOOP = "y=Loop(@5,,z)<body=b(int64 i, bool go, float[256,256] s)=>(bool on, float[256,256] t){{on=Identity(go) g={} h=Mul(g,#1e7) t=Sin(h)}}>"


def test_it_cuts_inside_a_branch():
    first, second = (
        large(last=BRANCHES.format(code), inputs=f"{X}, bool c") for code in ("Sigmoid", "HardSigmoid")
    )
    feeds = [{"x": np.random.default_rng(0).normal(size=(256, 256)), "c": each} for each in (False, True)]
    assert "no feed took it" in onnxlower.validate(first, second, inputs=feeds[0]).set_aside[0]
    assert onnxlower.validate(first, second, inputs=feeds).place.difference.name == "s"
    assert onnxlower.validate(first, second).outcome == "mismatch"


def test_it_cuts_inside_a_loop():
    first, right, wrong = (
        large(last=LOOP.format(each)) for each in ("Div(s,#3)", "Mul(s,#0.33333334)", "Mul(s,#0.3)")
    )
    assert onnxlower.validate(first, right)
    assert onnxlower.validate(first, wrong).place.difference.name == "g"


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [("Relu", "Neg", "match"), ("Abs", "Neg", "mismatch"), ("Relu", "Abs", "mismatch")],
)
def test_it_checks_around_an_op_that_nothing_can_run(before, after, outcome):
    first = model("float[2,8] x", "a=Relu(x) b=com.unknown.Op(a) y=Neg(b)")
    found = onnxlower.validate(
        first, model("float[2,8] x", f"p={before}(x) q=com.unknown.Op(p) y={after}(q)")
    )
    assert found.outcome == outcome
    assert not found or ((found.compared, found.nodes) == (2, 3) and "com.unknown.Op" in found.set_aside[-1])


def test_a_kernel_that_only_the_target_has_runs_in_the_reference():
    first = model("int32[2,3] x, int32[3,2] w", "p=MatMul(x,w) y=Abs(p)")
    right, wrong = (
        model("int32[2,3] x, int32[3,2] w", f"p=Gemm<alpha={each}>(x,w) y=Abs(p)") for each in (1.0, 2.0)
    )
    assert "does not load" in onnxlower.validate(first, right).cause
    assert "reference" in onnxlower.validate(first, right, target="dla", styles=["wide"]).executor
    assert onnxlower.validate(first, right, target="dla", styles=["wide"])
    assert onnxlower.validate(first, wrong, target="dla", styles=["wide"]).outcome == "mismatch"


def test_a_segment_runs_as_a_half_precision_backend_computes():
    first = model("float[4,64] x", "t=Mul(x,#200) y=ReduceL2(t,[1])")
    squared = model("float[4,64] x", "t=Mul(x,#200) s=Mul(t,t) r=ReduceSum(s,[1]) y=Sqrt(r)")
    assert onnxlower.validate(first, squared, styles=["plain"])
    found = onnxlower.validate(first, squared, styles=["plain"], target="qnn")
    assert found.outcome == "mismatch" and "in float16" in found.cause and found.place.code == "ReduceL2"


def test_an_overflow_that_the_next_op_absorbs_is_no_mismatch():
    module = model("float[64,64] x", "t=Mul(x,#3e4) y=Atan(t)")
    assert onnxlower.validate(module, module, styles=["plain"], target="qnn")


def test_fp16_does_not_round_positions_inside_a_large_model():
    first, second = (
        large(f"{cast} c=Cos(f) n=Mul(m,c)", inputs=f"{X}, int64[256] p").granting({"p": (0, 5000)})
        for cast in ("f=Cast<to=1>(p)", "h=Cast<to=10>(p) f=Cast<to=1>(h)")
    )
    assert diff(first, first, fp16=True) and diff(first, second, fp16=True).first.name == "f"


class Backend:
    """It computes as `change` makes the model, and is rather inexact."""

    name, approximates = "backend", True

    def __init__(self, old, new):
        self.old, self.new = old, new

    def open(self, source):
        proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        for node in (each for each in proto.graph.node if each.op_type == self.old):
            node.op_type = self.new
        return OnnxRuntime(optimise=True).open(proto.SerializeToString())


def test_on_an_executor_the_cuts_locate_a_fault():
    module = large("n=Sigmoid(m)")
    assert onnxlower.validate(module, module, executor=Backend("", ""), styles=["plain"])
    found = onnxlower.validate(module, module, executor=Backend("Sigmoid", "HardSigmoid"), styles=["plain"])
    assert found.outcome == "mismatch" and found.place.code == "Sigmoid"


def test_on_an_executor_the_cuts_tell_a_near_tie():
    last = "k=Mul(z,#3) q=Div(k,#3) y=Greater(q,z)"
    module, fused = large(last=last), large(last=last.replace("Div(k,#3)", "Mul(k,#0.33333334)"))
    found = onnxlower.validate(module, fused, executor=Backend("", ""), styles=["plain"])
    assert found and found.outputs[0].relative == 1


def test_under_exact_an_executor_gets_no_tolerance():
    class Inexact(Backend):
        def open(self, source):
            run = super().open(source)
            return lambda feed: [each * np.float32(1.0002) for each in run(feed)]

    module = model("float[8] x", "y=Mul(x,#3)")
    assert onnxlower.validate(module, module, executor=Inexact("", ""))
    assert (
        onnxlower.validate(module.granting(exact=True), module, executor=Inexact("", "")).outcome
        == "mismatch"
    )


def test_a_mismatch_names_the_node_and_the_rule(cli, tmp_path):
    onnxlower.save(large("n=Sigmoid(m)", CHAOS), source := tmp_path / "m.onnx")
    (rules := tmp_path / "r.py").write_text(
        "from onnxlower import rule\n@rule('Sigmoid')\ndef look_alike(op, b):\n    return b.op('HardSigmoid', op.input)\n"
    )
    status, printed = cli("opt", source, "-o", tmp_path / "o.onnx", "--passes", f"{rules}:look_alike")
    assert status == 1 and "made by Sigmoid 'n', through look_alike" in printed
    assert len(onnxlower.load(next((tmp_path / "o.onnx.reproducer").glob("model.onnx*"))).graph.ops) == 1


def test_a_module_is_proved_to_be_its_file(tmp_path):
    onnxlower.save(large("n=LeakyRelu<alpha=0.5>(m)"), file := tmp_path / "m.onnx")
    assert is_its_file(onnxlower.load(file), file)
    onnxlower.save(large("n=LeakyRelu<alpha=0.4>(m)"), other := tmp_path / "other.onnx")
    assert not is_its_file(onnxlower.load(other), file)


IMAGE = model("float[1,3,3,3] x, float[1] k", "c=Conv(x,W(3,3,1,1)) m=Mul(c,k) y=Reshape(m,[1,3,3,3])")


def compiled(tmp_path, **options):
    onnxlower.save(IMAGE, source := tmp_path / "m.onnx")
    return onnxlower.compile(source, tmp_path / "o.onnx", passes="simplify", **options)


@pytest.mark.parametrize(
    "options", [{"layouts": {"x": "NHWC", "y": "NHWC"}}, {"fix": {"k": 2}}, {"shapes": {"x": [4, 3, 3, 3]}}]
)
def test_a_changed_interface_is_checked_against_the_file(tmp_path, options):
    validation = compiled(tmp_path, **options).report.validation
    assert validation["outcome"] == "match" and not [
        each for each in validation["set_aside"] if "file" in each
    ]


def test_a_wrong_layout_is_a_mismatch(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "_to_last", lambda value: (0, 3, 2, 1))
    with pytest.raises(onnxlower.CompileError, match="differs from its file"):
        compiled(tmp_path, layouts={"y": "NHWC"})


def test_a_batch_that_mixes_is_a_mismatch(tmp_path, monkeypatch):
    mixing = model("float[4,3,3,3] x, float[1] k", "c=Conv(x,W(3,3,1,1)) m=Mul(c,k) y=Softmax<axis=0>(m)")
    monkeypatch.setattr(resizing.Resizer, "with_inputs", lambda *_: mixing.graph)
    with pytest.raises(onnxlower.CompileError, match="differs from its file"):
        compiled(tmp_path, shapes={"x": [4, 3, 3, 3]})


@pytest.mark.parametrize(
    "node",
    [
        "Add<broadcast=1,axis=1>(x,W(3))",
        "Mul<broadcast=1,axis=0>(x,W(2,3))",
        "BatchNormalization<is_test=1>(x,W(3),W(3),W(3),W(3))",
        "PRelu(x,W(3))",
        "Softmax(x)",
    ],
)
def test_an_upgrade_from_opset_6_is_a_match(node):
    old = model("float[2,3,3,3] x", f"y={node}", opset=6)
    assert onnxlower.validate(old, onnxlower.run(old, "move-opset{to=13}").module)
    assert onnxlower.validate(old, model("float[2,3,3,3] x", "y=Abs(x)")).outcome == "mismatch"


def test_an_integer_that_was_made_of_a_nan_breaks_the_grant_and_is_no_mismatch():
    body = "m=Mod<fmod=1>(x,#0) r=Reshape(m,[6,2]) i=Cast<to=6>(r) y=MatMul(i,ones)"
    module = model("float[1,3,4] x", body, opset=13, constants="int32[2,2] ones = {1,1,1,1}")
    feed = {"x": np.arange(1, 13, dtype=np.float32).reshape(1, 3, 4)}
    found = onnxlower.validate(module, onnxlower.lower(module, "dla", assume=["finite"]), inputs=feed)
    assert found.outcome == "not proven"


@pytest.mark.parametrize(("folded", "outcome"), [("1.5600001", "match"), ("1.55", "mismatch")])
def test_the_rounding_of_a_folded_output_counts_for_what_reads_it(folded, outcome):
    """The Mul may be off by its last bit, which the Tan magnifies. `y` has a copy of that among its constants."""
    original = model("float[4] x", "a=Mul(#1.2,#1.3) t=Tan(a) y=Add(x,t)", outputs="t, y")
    copy = np.tan(np.nextafter(np.float32(folded), np.float32(2)))
    right = np.tan(np.float32(1.2) * np.float32(1.3))
    result = model("float[4] x", f"t=Identity(#{right:.9g}) y=Add(x,#{copy:.9g})", outputs="t, y")
    assert onnxlower.validate(original, result).outcome == outcome


@pytest.mark.parametrize(
    ("runtime", "outcome"),
    [("rounds_ties_outward_and_shows_one_output", "match"), ("is_also_off_by_a_half", "mismatch")],
)
def test_without_inner_values_a_quantized_model_is_held_to_its_own_flips(runtime, outcome):
    body = "q=QuantizeLinear(x,#1,zero) d=DequantizeLinear(q,#1,zero) e=Identity(d) "
    body += " ".join(f"{b}=MatMul({a},eye)" for a, b in pairwise(["e", *"fghijkl", "y"]))
    eye = ",".join(map(str, np.eye(256, dtype=int).ravel()))
    module = model(X, body, constants=f"int8 zero={{0}}, float[256,256] eye={{{eye}}}")
    ties = np.float32(np.arange(256 * 256).reshape(256, 256) % 14 + 0.5)
    executor = f"{Path(__file__).parents[1] / 'support/runtimes.py'}:{runtime}"
    assert is_heavy(module)
    assert onnxlower.validate(module, module, executor=executor, inputs=[{"x": ties}]).outcome == outcome
    exact = module.granting(exact=True)
    assert not onnxlower.validate(exact, exact, executor=executor, inputs=[{"x": ties}])
