import dataclasses
import pickle

import numpy as np
import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower import DType, InputError

BRANCH = "a=Neg(x) y=If<then_branch=t()=>(p){p=Abs(a)}, else_branch=e()=>(q){q=Identity(x)}>(c)"


def shape_of(inputs, body, **options):
    return str(model(inputs, body, **options).graph.outputs[0].type)


def test_nothing_can_be_changed():
    module = model("float[2] x", "a=Add(x,W(2)) y=LeakyRelu<alpha=0.5>(a)")
    add, relu = module.graph.ops
    for thing, field in ((module, "graph"), (module.graph, "ops"), (add, "inputs"), (add.output, "name")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(thing, field, None)
    with pytest.raises(TypeError):
        relu.attrs["alpha"] = 1.0
    with pytest.raises(ValueError, match="read-only"):
        add.operands[1].tensor.array()[0] = 1


def test_captures_and_outputs_are_uses():
    graph = model("float[2] x, bool c", BRANCH, outputs="y, a").graph
    neg, branch = graph.ops
    assert graph.producer(neg.output) is neg
    assert set(graph.uses(neg.output)) == {(branch, None), (None, 1)}


def test_a_pass_shares_what_it_does_not_touch():
    module = model("float[2] x", "a=Mul(x,W(2)) b=Identity(a) c=Sin(b) y=Cos(c)")
    result = onnxlower.pipeline("simplify")(module)
    assert result.graph.ops[0] is module.graph.ops[0] and result.graph.ops[-1] is module.graph.ops[-1]
    assert len(module.graph.ops) == 4


def test_modules_pickle():
    module = model("float[N] x, bool c", BRANCH)
    copy = pickle.loads(pickle.dumps(module))
    onnxlower.verify(copy)
    assert copy.same_as(module)


def test_structural_equality_ignores_only_inner_names_and_order():
    first = model("float[2] x", "a=Neg(x) b=Abs(x) y=Sub(a,b)")
    assert first.same_as(model("float[2] x", "q=Abs(x) p=Neg(x) y=Sub(p,q)"))
    assert not first.same_as(model("float[2] x", "a=Neg(x) b=Abs(x) y=Sub(b,a)"))
    assert not model("float[2] x", "y=Add(x,#0)").same_as(model("float[2] x", "y=Add(x,#-0.0)"))


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[N,14,14] x", "y=Reshape(x,[-1,7,7])", "float32[4*N,7,7]"),
        (
            "float[N,S,4] x",
            "s=Shape(x) n=Slice(s,[0],[2]) p=ReduceProd(n) t=Concat<axis=0>(p,[4]) y=Reshape(x,t)",
            "float32[N*S,4]",
        ),
        ("float[N,2] x", "y=Concat<axis=0>(x,x)", "float32[2*N,2]"),
        ("float[N,1] x, float[M,3] z", "y=Add(x,z)", "float32[?,3]"),
        ("float[N,3,8,8] x", "y=Conv<strides=[2,2]>(x,W(4,3,2,2))", "float32[N,4,4,4]"),
        (
            "float[2] x, int64 n",
            'y=Loop<body=l(int64 i, bool g, float[2] s)=>(bool o, t){o=Identity(g) t=Concat<axis=0>(s,s)}>(n,"",x)',
            "float32[?]",
        ),
    ],
)
def test_inference(inputs, body, expected):
    assert shape_of(inputs, body) == expected


def test_two_unknowns_are_not_equal():
    x, z = model("float[?] x, float[?] z", "y=Add(x,z)").graph.inputs
    assert x.shape != z.shape


def test_the_verifier_names_the_op():
    module = model("float[2] x", "a=Neg(x) y=Abs(a)")
    backwards = module.with_graph(dataclasses.replace(module.graph, ops=module.graph.ops[::-1]))
    with pytest.raises(InputError, match="Abs 'y' reads 'a' where it is not defined"):
        onnxlower.verify(backwards)


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21])
def test_the_builder_writes_each_opset_its_own_way(opset):
    b = onnxlower.Builder(opset)
    x = b.input("x", DType.FLOAT, ("N", 4))
    y = b.op("ReduceMax", b.op("Clip", b.slice(x, 1, 1, 3), min=0), axes=[1], keepdims=0)
    data = np.array([[9, -1, -2, 9], [0, 3, 4, 9]], np.float32)
    assert onnxlower.execute(b.module({"y": y}), {"x": data})[0].tolist() == [0, 4]


def test_views_of_a_module():
    module = model("float[2] x, bool c", BRANCH)
    assert "%a: float32[2] = Neg(%x)" in str(module)
    assert sorted(data["value"].name for _, _, data in module.to_networkx().edges(data=True)) == [
        "a",
        "c",
        "x",
        "x",
    ]
    assert "If 1" in module._repr_html_()
    assert_same(module, module)
