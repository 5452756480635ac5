import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model
from hypothesis import given

import onnxlower
from onnxlower import Source
from onnxlower.testing import models
from onnxlower.validation import Tolerance, compare

ROOT = Path(__file__).parents[2]
NESTED = """s=Shape(x) k=Mul(s,[2]) r=RandomUniformLike<dtype=1>(k) m=Clip(x,"",#1)
    y=If<then_branch=t()=>(p){f=Cast<to=1>(k) p=Add(m,f)}, else_branch=e()=>(q){q=Add(x,r)}>(c)"""


def run_node(plan, node, operands, functions):
    """One node in onnxruntime, built from the plan alone."""
    names = [f"i{slot}" if each is not None else "" for slot, each in enumerate(operands)]
    made = onnx.helper.make_node(node.op, names, [each.name for each in node.outputs], domain=node.domain)
    for name, each in node.attributes.items():
        value = onnx.numpy_helper.from_array(each.value.array()) if each.type == "tensor" else each.value
        if (node.op, name) != ("RNN", "activations"):
            made.attribute.append(onnx.helper.make_attribute(name, value))

    def declared(name, item):
        make = (
            onnx.helper.make_tensor_sequence_value_info
            if isinstance(item, list)
            else onnx.helper.make_tensor_value_info
        )
        first = item[0] if isinstance(item, list) else item
        return make(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(first.dtype),
            None if isinstance(item, list) else first.shape,
        )

    feed = {name: item for name, item in zip(names, operands, strict=True) if name}
    graph = onnx.helper.make_graph(
        [made],
        "g",
        [declared(*pair) for pair in feed.items()],
        [onnx.ValueInfoProto(name=n) for n in made.output],
    )
    opsets = [onnx.helper.make_opsetid(*pair) for pair in plan.opsets.items()]
    return onnxlower.execute(
        onnxlower.load(onnx.helper.make_model(graph, opset_imports=opsets, functions=functions)), feed
    )


def execute(plan, feed, functions):
    boundary = [
        feed[each.name] if each.name in feed else plan.defaults[each.name].array() for each in plan.inputs
    ]

    def fetch(operand, values):
        if operand.source is Source.INPUT:
            return boundary[operand.position]
        if operand.source is Source.INITIALIZER:
            return plan.initializers[operand.name].array()
        return None if operand.source is Source.ABSENT else values[operand.name]

    def graph(inner, arguments, outer):
        values = outer | {each.name: item for each, item in zip(inner.inputs, arguments, strict=False)}
        for node in inner.nodes:
            given = [fetch(each, values) for each in node.inputs]
            results = (
                control(node, given, values) if node.subgraphs else run_node(plan, node, given, functions)
            )
            values |= {each.name: item for each, item in zip(node.outputs, results, strict=True)}
            for name in node.releases:
                del values[name]
        return [fetch(each, values) for each in inner.outputs]

    def control(node, given, values):
        if node.op == "If":
            return graph(node.subgraphs[int(given[0])], [], values)  # else_branch sorts first
        rows, state = [], given[2] if node.op == "Loop" else given[0]
        steps = (
            range(given[0])
            if node.op == "Loop"
            else given[1][:: -1 if node.attributes["scan_input_directions"].value[0] else 1]
        )
        for step in steps:
            arguments = [np.array(step), given[1], state] if node.op == "Loop" else [state, np.array(step)]
            *_, state, row = graph(node.subgraphs[0], arguments, values)
            rows.append(row)
        return state, np.stack(rows)

    return graph(plan, [], {})


def agree(expected, actual):
    return not any(
        compare("", *pair, Tolerance(3e-2, coarse=True)).fault for pair in zip(expected, actual, strict=True)
    )


@given(models())
def test_a_plan_runs_node_by_node(case):
    functions = [each.proto() for each in case.module.dialect.functions.values()]
    plan = onnxlower.plan(case.module, "mlx")
    assert agree(onnxlower.execute(case.module, case.feeds[0]), execute(plan, case.feeds[0], functions))


def test_a_plan_runs_with_nested_captures_and_omitted_slots():
    module = model("float[3] x, bool c", NESTED.replace("Add(x,r)", "Neg(m)"))
    for truth in (True, False):
        feed = {"x": np.float32([0, 2, -3]), "c": np.array(truth)}
        assert agree(onnxlower.execute(module, feed), execute(onnxlower.plan(module, "mlx"), feed, []))


@pytest.mark.parametrize("target", ["dla-orin", "mlx"])
@given(case=models())
def test_a_partition_runs_piece_by_piece(case, target):
    values, pieces = dict(case.feeds[0]), onnxlower.partition(case.module, target)
    for piece in pieces:
        graph = piece.module.graph
        assert not piece.on_target or not piece.cut_by
        results = onnxlower.execute(
            piece.module, {v.name: values[v.name] for v in graph.inputs if v.name in values}
        )
        values |= {port.name: item for port, item in zip(graph.ports, results, strict=True)}
    assert agree(
        onnxlower.execute(case.module, case.feeds[0]), [values[port.name] for port in case.module.graph.ports]
    )


def test_pieces_are_few_and_convex():
    module = model(
        "float[1,2,2,2] x", "a=Relu(x) l=Log(a) b=Tanh(a) m=Log(b) s=Add(l,m) y=Add(s,a)", opset=17
    )
    pieces = onnxlower.partition(module, "dla-orin")
    assert [(each.on_target, each.module.op_counts().total()) for each in pieces] == [
        (True, 2),
        (False, 2),
        (True, 2),
    ]
    assert all(node.legal for node in onnxlower.plan(pieces[2].module, "dla-orin").nodes)


def test_extract():
    module = model("float[2] x", "a=Neg(x) b=Abs(a) c=Add(b,x) y=Sin(c)")
    assert list(onnxlower.extract(module, ["a", "x"], ["c"]).op_counts()) == ["Abs", "Add"]
    with pytest.raises(onnxlower.InputError, match="also needs 'x'"):
        onnxlower.extract(module, ["a"], ["c"])


def test_json_has_sources_shape_constants_and_no_payloads():
    found = json.loads(onnxlower.plan(model("float[N] x, bool c", NESTED), "mlx").to_json())
    *_, clip, branch = found["nodes"]
    assert (found["format"], found["has_control_flow"], found["requires_cpu_stream"]) == (1, True, False)
    assert [each["source"] for each in clip["inputs"]] == ["input", "absent", "initializer"]
    other, chosen = branch["subgraphs"]
    assert [each["shape_const"] for each in other["nodes"][0]["inputs"]] == [False, False]
    assert [each["shape_const"] for each in chosen["nodes"][1]["inputs"]] == [False, True]
    assert (branch["outputs"][0]["external"], branch["outputs"][0]["position"]) == (True, 0)
    assert all(set(each) == {"dtype", "shape", "bytes"} for each in found["initializers"].values())


@pytest.mark.parametrize(
    ("inputs", "body", "open_routes"),
    [
        ("float[2] x", "y=Neg(x)", ["decode", "prefill", "general"]),
        ("float[2] x", "y=Slice(x,[0],[1])", ["prefill", "general"]),
        ("float[3] x, bool c", NESTED, ["general"]),
        ("float[4] x, int64[2] n", "a=Abs(n) y=Reshape(x,a)", ["decode", "prefill"]),
        ("double[2] x", "y=Sqrt(x)", []),
        ("float[2] x", "y=com.microsoft.PackedMultiHeadAttention(x)", []),
    ],
)
def test_mlx_routes(inputs, body, open_routes):
    plan = onnxlower.plan(model(inputs, body), "mlx")
    assert [name for name, is_open in plan.routes.items() if is_open] == open_routes
    assert plan.requires_cpu_stream == inputs.startswith("double") and plan.shape_inputs == (1,) * (
        "Reshape" in body
    )


def test_peak_memory_follows_last_uses():
    assert (
        onnxlower.plan(model("float[10] x", "a=Neg(x) b=Abs(a) c=Sin(b) y=Add(c,a)"), "mlx").peak_bytes == 120
    )
    assert onnxlower.plan(model("float[N] x", "y=Neg(x)"), "mlx").peak_bytes is None


def test_initializers_outlive_the_file(tmp_path):
    onnxlower.save(
        model("float[1100000] x", "y=Add(x,W(1100000))", outputs="y, q", constants="int4[3] q={1,2}"),
        path := tmp_path / "m.onnx",
    )
    plan = onnxlower.plan(onnxlower.load(path), "mlx")
    path.write_bytes(b"gone")
    assert plan.initializers["k0"].array().min() >= 0.2 and plan.initializers["q"].nbytes == 2


def test_an_unresolved_operand_is_named():
    module = model("float[2] x", "lost=Neg(x) y=Abs(lost)")
    with pytest.raises(onnxlower.InputError, match="'lost'"):
        onnxlower.plan(module.with_graph(replace(module.graph, ops=module.graph.ops[1:])), "mlx")


def test_the_worked_backend(tmp_path):
    pytest.importorskip("mlx.core")
    body = "c=Conv<pads=[1,0,1,1]>(x,W(4,2,3,3),W(4)) r=Relu(c) p=MaxPool<kernel_shape=[2,2]>(r) f=Flatten(p) g=Gemm(f,W(80,5)) n=LayerNormalization(g,W(5)) y=Softmax(n)"
    onnxlower.save(model("float[N,2,6,6] x", body), tmp_path / "m.onnx")
    np.savez(tmp_path / "feed.npz", x=np.random.default_rng(0).normal(size=(2, 2, 6, 6)).astype(np.float32))
    done = subprocess.run(
        [sys.executable, ROOT / "examples/mlx_backend/run.py", "m.onnx", "feed.npz"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "on mlx" in done.stdout, done.stderr
