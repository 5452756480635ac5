"""Feeds, names, parts, saved plans and messages."""

import hashlib
import inspect
import itertools
import json
import math
import re
import sys

import numpy as np
import onnx
import pytest
from helpers import assert_same, lowered, model
from small_targets import target_of

import onnxlower
import onnxlower.testing
from onnxlower.testing import generate

CUT = "c=Conv(x,W(2,2,1,1)) early=Relu(c) n=NonZero(early) f=Cast<to=1>(n) m=ReduceMean(f) g=Mul(c,m) y=Conv(g,W(2,2,1,1))"


def test_every_kind_of_feed_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, values = model("float[1] a, float[1] b", "y=Sub(a,b)"), np.float32([[n] for n in range(8)])
    np.savez("a=b.npz", a=values[0], b=values[1])
    for number in (2, 3):
        np.save(f"{number}.npy", values[number])
    for folder, tensors in {"10": [(4, ""), (5, "")], "2": [(7, "b"), (6, "a")]}.items():
        (place := tmp_path / "data" / f"test_data_set_{folder}").mkdir(parents=True)
        for slot, (number, name) in enumerate(tensors):
            onnx.save_tensor(onnx.numpy_helper.from_array(values[number], name), place / f"input_{slot}.pb")
    feeds = onnxlower.read_inputs(
        module, "b=2.npy", "a=b.npz", "a=3.npy", tmp_path / "data", "a=2.npy", "b=2.npy"
    )
    assert [(feed["a"][0], feed["b"][0]) for feed in feeds] == [(0, 1), (6, 7), (4, 5), (3, 2), (2, 2)]
    assert onnxlower.validate(module, module, inputs=feeds).feeds == 5
    (tmp_path / "empty").mkdir()
    for sources, cause in (
        (["a=2.npy"], "lack 'b'"),
        (["c=2.npy"], "'c'"),
        (["2.npy"], "NAME="),
        (["."], "the model has 2 inputs"),
        ([tmp_path / "empty"], "input_0.pb"),
    ):
        with pytest.raises(onnxlower.InputError, match=cause):
            onnxlower.read_inputs(module, *sources)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("target", ["dla", "qnn"])
def test_names_survive(target, fp16):
    body = '["conv"] c=Conv(x,W(2,2,1)) ["norm"] n=BatchNormalization(c,W(2),W(2),W(2),W(2)) ["act"] r=Relu(n) ["product"] m=MatMul(r,W(4,3)) ["gate"] y=Sigmoid(m)'
    module = model("float[1,2,4] x", body)
    graph = onnxlower.to_proto(onnxlower.lower(module, target, fp16=fp16).module).graph
    kinds = {node.name: node.op_type for node in graph.node}
    assert [kinds[name] for name in ("conv", "act", "gate")] == ["Conv", "Relu", "Sigmoid"]
    assert kinds["product"] in ("MatMul", "Conv")
    assert {"n", "r", "m", "y"} <= {name for node in graph.node for name in node.output}
    assert {"k0", "k5"} <= {each.name for each in graph.initializer}


def test_no_new_node_has_the_name_of_a_constant():
    module = model("float[1,1,3,4] x", 'y = GridSample<mode="nearest">(x, W(1,2,3,2))', opset=20)
    graph = onnxlower.to_proto(lowered(module, "tract")).graph
    assert len(graph.node) > 2 and not {each.name for each in graph.node} & {
        each.name for each in graph.initializer
    }


def test_a_value_that_stays_keeps_its_name_beside_its_copy():
    module = model("float[2] x", "r=Relu(x) n=Mul(r,#1e9) y=Div(n,#1e9)")
    result = onnxlower.run(module, "to-fp16").module
    assert str(onnxlower.extract(result, outputs=["r"]).graph.outputs[0].dtype) == "float32"


@pytest.mark.parametrize("inside", ["b=Tanh(a)", "m=ReduceMean<axes=[1]>(a) b=Sub(a,m)"])
@pytest.mark.parametrize("opset", [None, 20])
def test_a_function_that_the_target_lists_stays_a_call(inside, opset):
    gelu = "a=Div(c,#1.41421356) e=Erf(a) g=Add(e,#1) m=Mul(c,g) y=Mul(m,#0.5)"
    module = model(
        "float[2,3] x",
        f'c=local.F(x) {gelu} FUNCTIONS <domain:"local", opset_import:["":17]> F(a)=>(b){{{inside}}}',
        opset=17,
    )
    result = lowered(
        module, target_of("local.F Gelu Div Erf Add Mul Tanh ReduceMean Sub"), opset=opset
    ).module
    assert result.op_counts() == {"local.F": 1, "Gelu": 1} and result.opset == 20


def test_extract(tmp_path, cli):
    onnxlower.save(
        model("float[2] x, float[2] z", "a=Mul(x,W(2)) b=Neg(a) y=Add(b,z)"), path := tmp_path / "m.onnx"
    )
    for flags, inputs, ops in (
        (["--to", "a,b"], ["x"], ["Mul", "Neg"]),
        (["--from", "a", "--from", "z"], ["a", "z"], ["Neg", "Add"]),
    ):
        assert cli("extract", path, "-o", tmp_path / "part.onnx", *flags)[0] == 0
        graph = onnxlower.load(tmp_path / "part.onnx").graph
        assert [value.name for value in graph.inputs] == inputs and [op.code for op in graph.ops] == ops
    status, printed = cli("extract", path, "-o", tmp_path / "none.onnx", "--from", "a")
    assert status == 2 and "'z'" in printed


def test_split_writes_a_chain_and_replaces_an_earlier_one(tmp_path, cli):
    module, folder = model("float[1,2,3,3] x", CUT, outputs="y, early"), tmp_path / "parts"
    onnxlower.save(module, path := tmp_path / "m.onnx")
    status, printed = cli("split", path, "--target", "dla", "-o", folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert status == 0 and "match on" in printed and manifest["format"] == 1
    assert [each["legal"] for each in manifest["parts"]] == [True, False, True]
    values = {"x": np.random.default_rng(0).normal(size=(1, 2, 3, 3)).astype(np.float32)}
    for each in manifest["parts"]:
        part = onnxlower.load(folder / each["file"])
        assert onnxlower.check(part, "dla").legal == each["legal"]
        values |= zip(
            each["outputs"],
            onnxlower.execute(part, {name: values[name] for name in each["inputs"]}),
            strict=True,
        )
    np.testing.assert_allclose(values["y"], onnxlower.execute(module, {"x": values["x"]})[0], rtol=1e-5)
    assert cli("split", folder / "part_0.onnx", "--target", "dla", "-o", folder)[0] == 2
    del part  # a file is not replaced while a module reads it
    onnxlower.split(model("float[1,2,3,3] x", "y=Relu(x)"), "dla").save(folder)
    assert sorted(each.name for each in folder.iterdir()) == ["manifest.json", "part_0.onnx"]


def test_a_part_keeps_the_facts_that_make_it_legal(tmp_path):
    module = model(
        "int64[4] i", "a=Add(i,i) n=NonZero(a) s=ReduceMax<keepdims=0>(a) y=Add(s,s)", outputs="y, n"
    )
    made = onnxlower.split(module, "qnn", ranges={"i": (0, 9)})
    made.save(tmp_path)
    assert [each.on_target for each in made.parts] == [True, False] and made.validate()
    assert onnxlower.check(onnxlower.load(tmp_path / "part_0.onnx"), "qnn").legal


@pytest.mark.parametrize(("between", "sides"), [("Neg(a)", [False]), ("MatMul(a,a)", [False, True, False])])
def test_a_part_between_two_of_the_hosts_has_to_be_worth_it(between, sides):
    made = onnxlower.split(model("float[2,2] x", f"a=Sin(x) b={between} y=Sin(b)"), target_of("Neg MatMul"))
    assert [each.on_target for each in made.parts] == sides and made.validate()


def test_a_chain_that_differs_is_a_mismatch():
    made = onnxlower.split(model("float[1,2,3,3] x", CUT), "dla")
    other = onnxlower.split(model("float[1,2,3,3] x", CUT.replace("Mul", "Add")), "dla")
    assert onnxlower.Split(other.parts, made.original, made.lowered).validate().outcome == "mismatch"


def test_a_saved_plan_has_its_constants(tmp_path, cli):
    module = model(
        "float[2,3] x", "a=Mul(x,W(3)) s=Shape(a) c=ConstantOfShape<value=float[1]{7}>(s) y=Add(a,c)"
    )
    onnxlower.save(module, tmp_path / "m.onnx")
    assert cli("plan", tmp_path / "m.onnx", "--target", "mlx", "-o", tmp_path / "p.json")[0] == 0
    plan = json.loads((tmp_path / "p.json").read_text())
    data = (tmp_path / plan["data"]["file"]).read_bytes()
    stored = [plan["initializers"]["k0"], plan["nodes"][2]["attributes"]["value"]["value"]]
    weight, fill = (np.ndarray(each["shape"], each["dtype"], data, each["offset"]) for each in stored)
    assert (weight == module.graph.captures[0].tensor.array()).all() and fill == 7
    assert hashlib.sha256(data).hexdigest() == plan["data"]["sha256"]
    assert cli("plan", tmp_path / "m.onnx", "--target", "mlx", "-o", tmp_path / "p.bin")[0] == 2


def spans(nodes, outer=()):
    """For each result: where it lies, and the times of its own graph and of those around it at which it lives."""
    for at, node in enumerate(nodes):
        for each in (each for each in node.outputs if each.name):
            size = math.ceil(math.prod(each.shape) * each.dtype.bits / 8)
            yield (
                each.offset,
                each.offset + size,
                (*outer, (at, len(nodes) if each.last_use is None else each.last_use)),
            )
        for number, graph in enumerate(node.subgraphs):
            yield from spans(graph.nodes, (*outer, (at, at), (number, number)))


def test_no_two_live_tensors_overlap_in_the_arena():
    plans = [onnxlower.plan(generate(seed).module, "mlx") for seed in range(40)]
    plans = [each for each in plans if each.arena_bytes is not None]
    assert len(plans) > 10 and any(each.has_control_flow for each in plans)
    for plan in plans:
        placed = list(spans(plan.nodes))
        assert plan.peak_bytes <= plan.arena_bytes >= max((end for _, end, _ in placed), default=0)
        for (start, end, times), (other, stop, others) in itertools.combinations(placed, 2):
            together = all(a <= d and c <= b for (a, b), (c, d) in zip(times, others, strict=False))
            assert not (together and max(start, other) < min(end, stop))


def test_the_arena_of_a_chain_is_its_peak():
    plan = onnxlower.plan(
        model("float[64] x", "a=Neg(x) b=Tile(a,[2]) c=Abs(b) d=Slice(c,[0],[64]) y=Add(a,d)"), "mlx"
    )
    assert plan.arena_bytes == plan.peak_bytes == 5 * 256


def test_a_refusal_shows_what_can_be_acted_on():
    report = onnxlower.lower(model("int64[1,2,2,2] x", "y=Mul(x,x)"), "dla").report
    short, full = report.to_text(), report.to_text(verbose=True)
    assert "--range x=" in short and short.count("declined:") <= 2 * len(report.illegal)
    report.illegal[0].declines.extend({"rule": f"r{n}", "reason": "no", "hint": ""} for n in range(3))
    assert (
        "r2 declined" in report.to_text(verbose=True)
        and "r2" not in str(report)
        and "--verbose" in str(report)
    )
    assert "--verbose" not in full


@pytest.mark.parametrize(
    ("target", "body", "said"),
    [
        ("qnn", "y=Add(x,#1e9)", "beyond 65504"),
        ("qnn", "y=Add(x,#1e-12)", "epsilon"),
        ("qnn", "y=Mul(x,x)", "square"),
        ("dla", "y=Conv(x,W(2,2,1,1))", "--fp16"),
        ("qnn", "s=Sigmoid(x) m=Mul(s,s) y=Add(m,#1e-5)", None),
        ("mlx", "y=Add(x,#1e9)", None),
    ],
)
def test_a_legal_model_with_a_pitfall_says_so(target, body, said):
    report = onnxlower.check(model("float[1,2,2,2] x", body), target)
    assert report.legal and ("pitfall" in str(report)) == bool(said) and (said or "") in str(report)


def test_the_page_names_the_model_the_command_and_the_versions(tmp_path, cli):
    onnxlower.save(module := model("float[2] x", "y=Neg(x)"), path := tmp_path / "a<b>.onnx")
    assert (
        cli("opt", path, "-o", tmp_path / "o.onnx", "--passes", "simplify", "--report", tmp_path / "r.html")[
            0
        ]
        == 0
    )
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert all(
        each in page for each in ("report: a&lt;b&gt;.onnx", "--passes simplify", f"onnx {onnx.__version__}")
    )
    assert_same(module, onnxlower.load(tmp_path / "o.onnx"))


def test_the_classes_that_public_functions_take_or_return_are_public():
    public = [getattr(each, name) for each in (onnxlower, onnxlower.testing) for name in each.__all__]
    methods = [
        f for each in public if inspect.isclass(each) for name, f in vars(each).items() if name[0] != "_"
    ]
    for function in filter(inspect.isfunction, public + methods):
        names = vars(sys.modules[function.__module__])
        used = [names.get(word) for word in re.findall(r"\w+", str(list(function.__annotations__.values())))]
        ours = [
            each
            for each in used
            if type(each) is not type(list[int]) and inspect.isclass(each) and "onnxlower" in each.__module__
        ]
        assert [each for each in ours if each not in public] == [], function
