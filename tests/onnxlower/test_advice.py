"""The user need not guess: shapes come from the inputs, bounds from the tables, and each hint was tried."""

import shlex

import numpy as np
import onnx
import pytest
from helpers import lowered, model

import onnxlower
from onnxlower import CompileError

CHOICE = "c=Less(x,z) y=Where(c,x,w)"
CHOSEN_FROM = "float[1,2,3,4] x, float[1,2,3,4] z, float[1,2,3,4] w"
FLOATS = 'format = 1\n[[ops]]\nnames = "Add Sub Mul Div Neg Abs Max Min Relu Sign Clip"\ndtypes = "float32"\n'


@pytest.fixture
def compiled(tmp_path, cli):
    def compile_(module, *flags, target="dla"):
        onnxlower.save(module, tmp_path / "in.onnx")
        (tmp_path / "floats.toml").write_text(FLOATS)
        target = tmp_path / "floats.toml" if target == "floats" else target
        return cli("compile", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", "--target", target, *flags)

    return compile_


@pytest.mark.parametrize(
    ("module", "target", "flags", "needed"),
    [
        (model(CHOSEN_FROM, CHOICE), "floats", [], "--assume finite"),
        (model("uint8[4] x", "f=Cast<to=1>(x) y=Neg(f)"), "floats", [], "--adapt-io"),
        (model("float[1,2,3,4] x", "y=Mish(x)"), "dla", ["--exact"], "--target dla"),
    ],
)
def test_a_refusal_ends_with_a_command_that_succeeds(module, target, flags, needed, compiled, cli):
    status, printed = compiled(module, *flags, target=target)
    lead, _, command = printed.splitlines()[-1].partition(": ")
    assert status == 1 and lead == "This succeeds" and command.endswith(needed), printed
    assert cli(*shlex.split(command)[1:])[0] == 0


def test_bounds_are_left_for_the_user_to_fill_in(compiled):
    status, printed = compiled(model("int64[1,4] n", "y=Mul(n,n)"))
    assert status == 1 and printed.endswith("--range n=LO:HI\n") and "narrow enough" in printed


def test_a_hint_that_leads_to_no_legal_model_is_not_given(compiled):
    module = model(CHOSEN_FROM, f"{CHOICE} r=RandomUniformLike(x)", outputs="y, r")
    status, printed = compiled(module, target="floats")
    assert status == 1 and "--assume" not in printed and "succeeds" not in printed
    assert "--assume finite" in compiled(module, "--allow-illegal", target="floats")[1]


def test_frozen_weights_are_suggested_where_they_save_ops(compiled):
    body = "c=Conv(x,w) y=BatchNormalization(c,s,s,s,s)"
    proto = onnxlower.to_proto(model("float[1,2,3,3] x, float[2,2,1,1] w, float[2] s", body))
    weights = {"w": np.ones((2, 2, 1, 1), np.float32), "s": np.ones(2, np.float32)}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    assert "--freeze-weights" in compiled(onnxlower.load(proto), "--no-validate")[1]


def test_an_unknown_operator_is_named_as_such(compiled):
    text = """<ir_version: 9, opset_import: ["" : 18, "acme" : 1]> g (float[2,8] x) => (float[2,8] y)
        { a = acme.Secret(x) b = Neg(a) y = Abs(b) }"""
    status, printed = compiled(onnxlower.load(onnx.parser.parse_model(text)))
    assert status == 1 and "acme.Secret 'a' is not legal on dla: it is an unknown operator" in printed
    assert "pinned sizes" not in printed


def test_inputs_of_one_shape_pin_the_open_dimensions(tmp_path):
    proto, feeds = (
        onnxlower.to_proto(model("float[n,3] x", "y=Softsign(x)")),
        [{"x": np.ones((n, 3))} for n in (5, 5, 6)],
    )
    pinned = onnxlower.compile(proto, tmp_path / "out.onnx", target="dla", inputs=feeds[:2])
    assert pinned.module.graph.inputs[0].shape == (5, 3)
    with pytest.raises(CompileError, match="dla refuses"):
        onnxlower.compile(proto, tmp_path / "out.onnx", target="dla", inputs=feeds)
    unpinned = onnxlower.compile(proto, tmp_path / "out.onnx", target="onnxruntime", inputs=feeds[:2])
    assert str(unpinned.module.graph.inputs[0].shape[0]) == "n"


def test_an_index_is_bounded_by_its_table():
    module = model(
        "int64[1,4] ids", "r=Reshape(ids,[2,2]) e=Gather(W(50,3),r) y=Mul(ids,ids)", outputs="y, e"
    )
    bounds = onnxlower.Ranges(module)[module.graph.inputs[0]]
    assert (bounds.low, bounds.high) == (-50, 49)
    result = lowered(module, "dla")
    assert onnxlower.execute(result, {"ids": np.array([[-50, -1, 0, 49]])})["y"].tolist() == [
        [2500, 1, 0, 2401]
    ]


@pytest.mark.parametrize(
    "body",
    [
        "s=Slice(ids,[0],[2]) y=Gather(W(50,3),s)",
        "s=Cast<to=6>(ids) y=Gather(W(50,3),s)",
        "t=Identity(W(50,3)) y=If(c)<then_branch=a()=>(float[4,3] p){p=Gather(t,ids)},else_branch=b()=>(float[4,3] q){q=Identity(W(4,3))}>",
    ],
    ids=["a part", "wrapped", "a branch"],
)
def test_a_table_bounds_only_what_is_surely_looked_up(body):
    module = model("int64[4] ids, bool c", body)
    assert onnxlower.Ranges(module)[module.graph.inputs[0]].high > 2**60
