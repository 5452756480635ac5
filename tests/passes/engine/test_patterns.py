import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower import InputError, rule

X = "float[2,3] x, float[2,3] z"


def bindings(pattern, body, names, **options):
    """What the names are bound to wherever the pattern matches."""
    found = []
    function = eval(f"lambda {', '.join(names)}, b: found.append(({', '.join(names)},))", {"found": found})
    onnxlower.pipeline(rule(pattern)(function))(model(X, body, **options))
    return [tuple(getattr(item, "code", getattr(item, "name", item)) for item in row) for row in found]


@pytest.mark.parametrize(
    ("pattern", "body", "names", "expected"),
    [
        ("Mul(a, Sigmoid(a))", "s=Sigmoid(x) y=Mul(s,x)", ["a"], [("x",)]),
        ("Mul(a, Sigmoid(a))", "s=Sigmoid(z) y=Mul(s,x)", ["a"], []),
        ("Sub(a, Neg(c))", "n=Neg(z) y=Sub(n,x)", ["a"], []),
        ("Add(a, c)", "y=Add(x,z)", ["a", "c"], [("x", "z"), ("z", "x")]),
        ("Add(a, const(c))", "y=Add(W(3),x)", ["a", "c"], [("x", "k0")]),
        ("Add(a, scalar(c))", "y=Add(W(3),x)", ["a"], []),
        ("Mul(a, 0.1)", "y=Mul(#0.1,x)", ["a"], [("x",)]),
        ("Mul(a, -2)", "y=Mul(x,#2)", ["a"], []),
        ("Add(a, 0)", "y=Add(x,#-0.0)", ["a"], []),
        ("Mul(a, 2)", "k=Reshape(#2,[1,1,1]) y=Mul(x,k)", ["a"], []),
        ("Relu(inner := (Sin | Cos)(a))", "c=Cos(x) y=Relu(c)", ["op", "inner"], [("Relu", "Cos")]),
        ("Relu(Neg(a) | Abs(a))", "c=Abs(x) y=Relu(c)", ["a"], [("x",)]),
        ("Max(a, c)", "y=Max(x,z,x)", ["a"], []),
        ("Concat(a, ...)", "y=Concat<axis=0>(x,z,x)", ["a"], [("x",)]),
        ("Gemm(a, w, optional(c))", "y=Gemm(x,W(3,2))", ["c"], [(None,)]),
        ("Softmax(a, axis=0)", "y=Softmax(x)", ["a"], []),
        ("Transpose(a, perm=[1, 0])", "y=Transpose<perm=[1,0]>(x)", ["a"], [("x",)]),
        ("Elu(a, alpha=0.3)", "y=Elu<alpha=0.3>(x)", ["a"], [("x",)]),
        ("ReduceMax(a, axes=axes)", "y=ReduceMax(x,[1])", ["axes"], [((1,),)]),
        ("Relu(Split(a))", "p,q=Split<num_outputs=2>(x) y=Relu(q)", ["a"], []),
    ],
)
def test_what_a_tree_binds(pattern, body, names, expected):
    assert bindings(pattern, body, names) == expected


def test_a_parameter_is_no_operand_in_any_opset():
    assert bindings("ReduceMax(a, axes=axes)", "y=ReduceMax<axes=[1]>(x)", ["axes"], opset=13) == [((1,),)]


def test_a_tree_rewrites():
    @rule("Mul(x, Sigmoid(x))", rounds=True)
    def swish(x, b):
        return b.op("Swish", x)

    module = model(X, "s=Sigmoid(x) y=Mul(s,x)", opset=24)
    result = onnxlower.pipeline(swish)(module)
    assert result.op_counts() == {"Swish": 1}
    assert_same(module, result)


@pytest.mark.parametrize(
    ("body", "unread"),
    [
        ("y=Gemm<alpha=2.0>(x,W(3,2))", "alpha"),
        ("y=Gemm(x,W(3,2),W(2))", "C"),
        ("y=Gemm<alpha=1.0>(x,W(3,2))", None),
    ],
)
def test_a_setting_that_is_left_unread_keeps_a_rule_from_firing(body, unread):
    @rule("Gemm(x, w, ...)")
    def forgetful(x, w, b):
        return b.op("MatMul", x, w)

    result = onnxlower.run(model(X, body), forgetful)
    assert ("Gemm" in result.module.op_counts()) == bool(unread)
    assert not unread or f"does not account for the {unread} of Gemm" in str(result.report)


def test_a_setting_of_an_inner_op_counts_too_unless_it_is_ignored():
    def dropped(x, b):
        return b.op("Relu", x)

    module = model(X, "a=LeakyRelu<alpha=0.5>(x) y=Relu(a)")
    assert onnxlower.pipeline(rule("Relu(LeakyRelu(x))")(dropped))(module) is module
    assert onnxlower.pipeline(rule("Relu(LeakyRelu(x))", ignores="alpha")(dropped))(module).op_counts() == {
        "Relu": 1
    }


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("Mul(x, Sigmod(x))", "did you mean 'Sigmoid'"),
        ("Mul(x, ", "cannot be read"),
        ("Mul(x, y + 1)", "cannot have 'y \\+ 1'"),
        ("Elu(x, alhpa=1)", "did you mean 'alpha'"),
        ("Relu(y)", "unknown parameter of rule"),
        ("Add(x, b)", "last parameter for the builder"),
        ("const(x)", "needs an op at its root"),
    ],
)
def test_mistakes_are_named(pattern, message):
    with pytest.raises(InputError, match=message):
        rule(pattern)(lambda x, b: None)
