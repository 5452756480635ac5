"""Dimensions that a model fixes, and channels-last edges."""

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower.cli import parser

HEADS = "h=Reshape(x,[1,-1,2,3]) t=Transpose<perm=[0,2,1,3]>(h) q=Reshape(t,[2,-1,3]) k=Transpose<perm=[0,2,1]>(q) s=MatMul(q,k) p=Softmax(s) o=MatMul(p,q) y=Reshape(o,[1,2,-1,3])"
CALL = 'y=local.F(x) FUNCTIONS <domain:"local", opset_import:["":21]> F(a)=>(b){s=Constant<value_ints=[1,-1]>() r=Reshape(a,s) b=Softmax(r)}'
BRANCHES = "c=Constant<value=bool{1}>() y=If(c)<then_branch=t()=>(a){r=Reshape(x,[1,6]) a=Softmax(r)}, else_branch=e()=>(b){b=Flatten(x)}>"


def reloaded(module, **options):
    return onnxlower.load(onnxlower.to_proto(module), **options)


def drawn(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ([1, 2, 3], "r=Reshape(x,[1,-1]) y=Softmax(r)"),
        ([2, 2, 3], "r=Reshape(x,[2,-1]) y=Softmax(r)"),
        ([1, 5, 6], HEADS),
        ([1, 5, 6], "r=Reshape(x,[5,6]) g=Gemm(r,W(6,2)) y=Reshape(g,[1,5,2])"),
        (
            [1, 5, 6],
            "t=Transpose<perm=[1,0,2]>(x) r=Reshape(t,[5,6]) g=Gemm(r,W(6,2)) u=Reshape(g,[5,1,2]) y=Transpose<perm=[1,0,2]>(u)",
        ),
        ([1, 2, 3], "c=Concat<axis=1>(W(1,1,3),x) y=Softmax<axis=1>(c)"),
        ([1, 2, 3], "r=Reshape(x,[2,3]) a=Add(r,W(2,3)) y=Reshape(a,[1,6])"),
        ([1, 2, 3], "y=Slice(x,[0,1],[1,3],[0,2])"),
        ([2, 1, 3], "y=Expand(x,[2,4,3])"),
        ([1, 1, 2, 2], "y=Resize(x,,,[1,1,4,4])"),
        ([1, 2, 3], "s=Squeeze(x,[0]) m=Softmax(s) y=Unsqueeze(m,[0])"),
        (
            [1, 4, 3],
            "t=Transpose<perm=[1,0,2]>(x) a,h=GRU<hidden_size=2>(t,W(1,6,3),W(1,6,2),,,W(1,1,2)) y=Squeeze(h,[0])",
        ),
        ([1, 2, 3], 'y=Einsum<equation="iab,iac->ibc">(x,x)'),
        ([1, 2, 3], "s=Shape(x) n=Gather(s,@2) f=Cast<to=1>(n) d=Div(x,f) y=Reshape(d,s)"),
        (
            [1, 2, 4],
            "p,i=MaxPool<kernel_shape=[2],strides=[2]>(x) y=MaxUnpool<kernel_shape=[2],strides=[2]>(p,i)",
        ),
        ([1, 2, 3], CALL),
        ([1, 2, 3], BRANCHES),
    ],
)
def test_each_sample_gets_what_it_got_alone(shape, body):
    module = model(f"float{shape} x", body)
    x = drawn(3 * shape[0], *shape[1:])
    changed = reloaded(module, shapes={"x": x.shape})
    onnxlower.verify(changed)
    onnx.checker.check_model(onnxlower.to_proto(changed), full_check=True)
    wanted = np.concatenate([onnxlower.execute(module, {"x": each})[0] for each in np.split(x, 3)])
    assert changed.graph.outputs[0].shape == wanted.shape
    np.testing.assert_allclose(onnxlower.execute(changed, {"x": x})[0], wanted, atol=1e-5)


def test_a_batch_changes_beside_an_open_length():
    module = model("float[1,S,6] x", "r=Reshape(x,[1,-1,2,3]) y=Softmax<axis=1>(r)")
    x = drawn(2, 5, 6)
    wanted = np.concatenate([onnxlower.execute(module, {"x": each[None]})[0] for each in x])
    np.testing.assert_allclose(
        onnxlower.execute(reloaded(module, shapes={"x": x.shape}), {"x": x})[0], wanted, atol=1e-6
    )


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('["flat"] r=Reshape(x,[-1]) y=Softmax(r)', "Reshape 'flat'"),
        ('["one"] r=Reshape(x,[1,6]) y=Softmax<axis=0>(r)', "Reshape 'one'"),
        ('t=Transpose<perm=[1,0,2]>(x) ["late"] r=Reshape(t,[6]) y=Neg(r)', "Reshape 'late'"),
        ("y=ReduceMean(x)", "ReduceMean"),
        ("y=Gather(x,@0)", "Gather"),
        ("y=CumSum(x,@0)", "CumSum"),
        ('y=Einsum<equation="iab,jab,jcd->icd">(x,x,x)', "Einsum"),
        ("n=Size(x) f=Cast<to=1>(n) y=Div(x,f)", "Div.*number of samples"),
        ("s=Shape(x) f=Cast<to=1>(s) y=Expand(f,s)", "Expand.*number of samples"),
        ("y=Size(x)", "Size.*output"),
        (
            "n=Size(x) c=Less(n,@7) y=If(c)<then_branch=t()=>(a){a=Neg(x)}, else_branch=e()=>(b){b=Abs(x)}>",
            "If.*number of samples",
        ),
        ("p,y=MaxPool<kernel_shape=[3]>(x)", "MaxPool.*output"),
        ("p,i=MaxPool<kernel_shape=[3]>(x) y=Mod(i,@4)", "Mod.*positions"),
        ("i=Cast<to=7>(x) y=MaxUnpool<kernel_shape=[2],strides=[2]>(x,i)", "MaxUnpool.*positions"),
        ("t=Transpose<perm=[2,1,0]>(x) r=ReduceSum(x,[2]) y=Mul(t,r)", "Mul"),
        ("i=Reshape([0,1],[1,1,2]) y=ScatterElements<axis=2>(x,i,W(1,1,2))", "ScatterElements"),
        ("y=Loop(@2,,x)<body=l(int64 i, bool go, s)=>(bool on, t){on=Identity(go) t=Neg(s)}>", "Loop"),
    ],
)
def test_what_would_mix_the_samples_is_named(body, named):
    with pytest.raises(onnxlower.InputError, match=named):
        reloaded(model("float[1,2,3] x", body), shapes={"x": (4, 2, 3)})


@pytest.mark.parametrize(
    ("inputs", "body", "sizes"),
    [
        (
            "float[1,2,{0},{1}] x",
            "c=Conv(x,W(3,2,1,1)) r=Reshape(c,[1,3,{2}]) s=Softmax(r) y=Reshape(s,[1,3,{0},{1}])",
            [(4, 2, 8), (6, 5, 30)],
        ),
        ("float[{0},{1},6] x", "h=Reshape(x,[{0},{1},2,3]) y=Softmax<axis=1>(h)", [(1, 4), (2, 7)]),
        ("float[{0},4] x", "y=ReduceSum(x,[0])", [(3,), (5,)]),
        ("float[1,{0}] x", "y=Reshape(x,[1,-1,2])", [(4,), (6,)]),
        ("float[1,4,{0}] x", "f=Reshape(x,[1,-1]) w=Reshape(f,[1,-1,4]) y=Softmax(w)", [(4,), (8,)]),
    ],
)
def test_a_length_changes_as_if_it_had_been_exported_so(inputs, body, sizes):
    old, new = (model(inputs.format(*each), body.format(*each)) for each in sizes)
    assert onnxlower.validate(new, reloaded(old, shapes={"x": new.graph.inputs[0].shape}))


@pytest.mark.parametrize(
    ("body", "size", "named"),
    [
        ('["windows"] y=Reshape(x,[1,2,2])', 6, "Reshape 'windows'.*does not say"),
        ("y=Add(x,W(1,4))", 6, "Add.*does not fit"),
        ("y=Add(x,W(1,4))", 1, "Add.*old size"),
        ("y=Slice(x,[1],[4],[1])", 6, "Slice.*whole"),
    ],
)
def test_a_baked_length_is_named(body, size, named):
    with pytest.raises(onnxlower.InputError, match=named):
        reloaded(model("float[1,4] x", body), shapes={"x": (1, size)})


@pytest.mark.parametrize("name", ["x", "input:0", "a=b", "x[0]"])
@pytest.mark.parametrize(
    "spelling", ["=1,3,8", ":1x3x8", ":1,3,8", ":[1,3,8]", "[1,3,8]", "=[1, 3, 8]", "=(1, 3, 8)"]
)
def test_spellings_of_a_shape(name, spelling):
    assert parser().parse_args(["show", "m", "--shape", name + spelling]).shape == [(name, (1, 3, 8))]


@pytest.mark.parametrize("word", ["x:1x3,y:0:4", "x[1,3],y:0[4]", "x:[1,3] y:0:[4]", "'x':1x3,'y:0':4"])
def test_several_shapes_in_one_word(word):
    assert parser().parse_args(["show", "m", "--shape", word]).shape == [("x", (1, 3)), ("y:0", (4,))]


@pytest.mark.parametrize(
    ("body", "transposes"),
    [
        ("y=Conv(x,W(2,2,1,1))", 2),
        ("m=Mul(x,W(2,1,1)) y=Relu(m)", 0),
        ("t=Transpose<perm=[0,2,3,1]>(x) m=MatMul(t,W(2,2)) y=Transpose<perm=[0,3,1,2]>(m)", 0),
    ],
)
def test_channels_last_edges(body, transposes, tmp_path, cli):
    module, x = model("float[1,2,3,4] x", body), drawn(1, 2, 3, 4)
    onnxlower.save(module, path := tmp_path / "m.onnx")
    assert (
        cli("opt", path, "-o", path, "--passes", "simplify", "--layout", "x=NHWC", "--layout", "y=nhwc")[0]
        == 0
    )
    result = onnxlower.load(path)
    (got,) = onnxlower.execute(result, {"x": x.transpose(0, 2, 3, 1).copy()})
    np.testing.assert_allclose(got.transpose(0, 3, 1, 2), onnxlower.execute(module, {"x": x})[0], atol=1e-6)
    assert result.op_counts()["Transpose"] == transposes


@pytest.mark.parametrize(
    ("layouts", "cause"), [({"z": "NHWC"}, "'z'"), ({"x": "NWC"}, "rank 3"), ({"x": "HWCN"}, "one of")]
)
def test_a_bad_layout_is_named(layouts, cause):
    with pytest.raises(onnxlower.InputError, match=cause):
        reloaded(model("float[1,2,3,4] x", "y=Neg(x)"), layouts=layouts)


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 1e5), ("float", -1e39), ("float16", 1e-9), ("int8", 200)]
)
def test_a_fixed_value_has_to_fit_its_input(dtype, value):
    with pytest.raises(onnxlower.InputError, match="does not hold"):
        reloaded(model(f"{dtype}[2] x", "y=Abs(x)"), fix={"x": value})
