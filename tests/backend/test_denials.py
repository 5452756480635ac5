"""Clauses in target files, and the rules that mend what they deny."""

import pytest
from helpers import lowered, model
from small_targets import limiting

import onnxlower

X, IMAGE = "float[2,3] x", "float[1,2,4,4] x"
# A denial, a model of which it holds, and one of which it does not.
ROWS = [
    ("Softmax", "axis != -1", X, "y=Softmax<axis=0>(x)", "y=Softmax<axis=1>(x)"),
    ("Softmax", "axis is omitted", X, "y=Softmax(x)", "y=Softmax<axis=1>(x)"),
    ("Concat", "axis is negative", X, "y=Concat<axis=-1>(x,x)", "y=Concat<axis=1>(x,x)"),
    ("Softmax", "input.shape[-1] > 2 and axis == 1", X, "y=Softmax(x)", "y=Softmax<axis=0>(x)"),
    ("LeakyRelu", "alpha != 0.01", X, "y=LeakyRelu<alpha=0.3>(x)", "y=LeakyRelu(x)"),
    (
        "MaxPool",
        "strides is omitted",
        IMAGE,
        "y=MaxPool<kernel_shape=[2,2]>(x)",
        "y=MaxPool<kernel_shape=[2,2],strides=[1,1]>(x)",
    ),
    ("Conv", "B is absent", IMAGE, "y=Conv(x,W(2,2,1,1))", "y=Conv(x,W(2,2,1,1),W(2))"),
    ("Conv", "dilations > 1", IMAGE, "y=Conv<dilations=[1,2]>(x,W(2,2,2,2))", "y=Conv(x,W(2,2,2,2))"),
    (
        "Conv",
        "X.shape[0] > 1",
        "float[2,2,4,4] x, float[1,2,4,4] z",
        "y=Conv(x,W(2,2,1,1))",
        "y=Conv(z,W(2,2,1,1))",
    ),
    ("ReduceSum", "axes.length == 1", X, "y=ReduceSum(x,[1])", "y=ReduceSum(x,[0,1])"),
    ("Transpose", "perm is omitted", X, "y=Transpose(x)", "y=Transpose<perm=[1,0]>(x)"),
    ("Pad", "mode == reflect", X, 'y=Pad<mode="reflect">(x,[0,1,0,1])', "y=Pad(x,[0,1,0,1])"),
    ("Max", "operands > 2", X, "y=Max(x,W(3),W(2,1))", "y=Max(x,W(3))"),
    ("Add", "not equal_ranks", X, "y=Add(x,W(3))", "y=Add(x,W(1,3))"),
    ("Sub", "A is constant", X, "y=Sub(W(3),x)", "y=Sub(x,W(3))"),
    ("Tanh", "input.rank < 4", f"{X}, float[1,1,2,3] z", "y=Tanh(x)", "y=Tanh(z)"),
    ("Relu", "X.source == Exp", X, "a=Exp(x) y=Relu(a)", "a=Sin(x) y=Relu(a)"),
    ("Gather", "indices.min < 0", X, "y=Gather(x,[-1,0,1])", "y=Gather(x,[1,0,1])"),
    ("Softplus", "X.max > 8", X, "y=Softplus(x)", "a=Sin(x) y=Softplus(a)"),
    ("ReduceMean", "opset > 17", X, "y=ReduceMean(x,[1])", "y=Relu(x)"),
]


@pytest.mark.parametrize(("code", "when", "inputs", "denied", "allowed"), ROWS, ids=[row[1] for row in ROWS])
def test_a_denied_form_is_mended_and_another_is_left(code, when, inputs, denied, allowed):
    target = limiting(code, f'unless = "{when}"')
    assert onnxlower.check(model(inputs, allowed), target).legal
    assert when in onnxlower.check(model(inputs, denied), target).illegal[0].reasons[0]
    lowered(model(inputs, denied), target)


def target(tmp_path, text):
    (path := tmp_path / "t.toml").write_text(f'format = 1\nextends = "qnn"\n{text}')
    return onnxlower.get_target(path)


def test_a_denial_adds_to_the_parents_entries(tmp_path):
    less = target(tmp_path, '[[deny]]\nnames = "Relu Tanh"\nwhy = "crashed"')
    assert onnxlower.check(model(X, "y=Tanh(x)"), less).illegal[0].reasons == ["it is not taken (crashed)"]
    assert "Relu" not in lowered(model(X, "y=Relu(x)"), less).module.op_counts()


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("X.rnak > 1", "did you mean 'rank'"),
        ("Z is constant", "unknown role 'Z'"),
        ("stride > 1", "did you mean 'strides'"),
        ("X.rank > four", "a number"),
        ("X.shape > 1", "an axis goes with shape"),
        ("X is big", "unknown state"),
        ("not round", "unknown condition"),
        ("X.rank >= 1", "is not a clause"),
    ],
)
def test_a_mistake_in_a_clause_is_named(tmp_path, when, words):
    with pytest.raises(onnxlower.InputError, match=words):
        target(tmp_path, f'[[deny]]\nnames = "Conv"\nwhen = "{when}"')


def test_a_constant_output_is_made_by_a_node_and_the_ir_version_is_kept_down(tmp_path):
    result = lowered(
        model(X, "s=Shape(x) y=Cast<to=1>(s)", opset=13),
        target(tmp_path, "constant_outputs = false\nmax_ir_version = 8"),
    )
    proto = onnxlower.to_proto(result.module)
    assert [node.output[0] for node in proto.graph.node] == ["y"] and proto.ir_version <= 8


def test_an_adapter_may_be_barred_from_scalars():
    assert onnxlower.lower(model("float[1] x", "y=Tanh(x)"), "rknn").report.legal
    assert not onnxlower.lower(model("float x", "y=Tanh(x)"), "rknn").report.legal
