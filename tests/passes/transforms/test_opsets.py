"""Moving between opsets."""

from random import Random

import onnx
import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower import InputError
from onnxlower.testing.instances import Style, draw_case, drawable, with_true_ranges

RANDOM = onnxlower.ir.having(onnxlower.ir.Trait.RANDOM)


def runs(module, feed):
    try:
        onnxlower.execute(module, feed)
    except onnxlower.ExecutionError:
        return False
    return True


@pytest.mark.parametrize("code", [code for code in drawable() if "." not in code and code not in RANDOM])
def test_every_operator_moves_rightly_or_is_named(code):
    compared = comparable = 0
    for seed in range(8):
        rng = Random(f"{code} {seed}")
        case, opset = (
            with_true_ranges(draw_case(code, rng, Style(constants=0.8))),
            rng.choice([7, 9, 10, 11, 13, 18, 21, 26]),
        )
        try:
            moved = onnxlower.run(case.module, "", opset=opset).module
        except InputError as error:
            assert f"cannot move to opset {opset}" in str(error)
            continue
        onnxlower.verify(moved)
        assert moved.opset == opset
        found = onnxlower.validate(case.module, moved, inputs=case.feeds)
        comparable += all(runs(each, case.feeds[0]) for each in (case.module, moved))
        compared += bool(found)
        if "reference" in found.executor:  # it ignores attributes of several ops
            continue
        # Older opsets have fewer kernels.
        assert found.outcome != "mismatch" or "does not load" in found.cause, (
            f"{found} {found.executor} {opset}\n{case}"
        )
    if not comparable:
        pytest.skip("onnxruntime runs no instance both before and after")
    assert compared


@pytest.mark.parametrize(
    ("inputs", "body", "start", "end"),
    [
        ("float[2,3,4] x", "y=Softmax<axis=1>(x)", 11, 13),
        ("float[2,3,4] x", "y=Softmax<axis=1>(x)", 13, 11),
        ("float[N,M,4] x", "y=Softmax<axis=1>(x)", 11, 13),
        ("float[2,3] x", "y=Gelu(x)", 20, 9),
        ("float[2,3] x", "y=LayerNormalization(x,W(3))", 17, 7),
        ("float[2,3] x", "a=Unsqueeze(x,[-1]) y=Max(a,#0)", 21, 7),
        ("float[1,1,3,4,1] x", "y=Squeeze(x,[-1,0,-4])", 21, 9),
        ("float[1,1,3,4,1] x", "y=Squeeze(x,[4,0])", 21, 9),
        ("float[1,1,3,4,1] x", "y=Squeeze(x)", 21, 9),
        ("float[1,1,2,2] x", "y=Upsample<scales=[1.0,1.0,2.0,2.0]>(x)", 7, 19),
        ("float16[1,2,3,4] x", "y=Attention(x,x,x)", 23, 18),
        ("float16[1,2,3,4] x", "y=Attention<is_causal=1>(x,x,x)", 23, 13),
        ("float16[4] x", "y=IsInf(x)", 20, 13),
    ],
)
def test_the_result_has_exactly_that_opset(inputs, body, start, end):
    module = model(inputs, body, opset=start)
    moved = onnxlower.run(module, "", opset=end).module
    assert moved.opset == end
    assert_same(module, moved)


def test_a_value_that_the_opset_lacks_is_not_kept():
    module = model(
        "float[1,1,2,2] x",
        'y=Resize<coordinate_transformation_mode="half_pixel_symmetric">(x,"","",[1,1,3,3])',
    )
    assert "Resize" not in onnxlower.run(module, "", opset=18).module.op_counts()
    with pytest.raises(InputError, match=r"Resize 'y' cannot move to opset 18.*half_pixel_symmetric"):
        onnxlower.run(module, "", opset=18, disable=["nearest_as_gather"])


def test_a_move_does_not_round_under_exact():
    with pytest.raises(InputError, match="drop --exact"):
        onnxlower.run(model("float[2] x", "y=Gelu(x)").granting(exact=True), "", opset=18)


def test_lowering_keeps_a_chosen_opset():
    norm = (
        "m=ReduceMean(x,[-1]) d=Sub(x,m) p=Pow(d,#2) v=ReduceMean(p,[-1]) e=Add(v,#1e-5) s=Sqrt(e) y=Div(d,s)"
    )
    module = model("float[2,3] x", norm)
    assert onnxlower.run(module, "move-opset{to=13},lower", target="dla").module.opset == 13
    result = onnxlower.lower(module, "dla", opset=13)
    assert result.report.legal and result.module.opset == 13
    assert_same(module, result.module)


def test_the_flag(tmp_path, cli):
    source, output = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnxlower.save(model("float[2,3] x", "y=NonZero(x)"), source)
    assert cli("opt", source, "-o", output, "--passes", "simplify", "--opset", 11)[0] == 0
    assert onnx.load(output).opset_import[0].version == 11
    assert onnxlower.validate(onnxlower.load(source), onnxlower.load(output))
    status, printed = cli("opt", source, "-o", output, "--passes", "", "--opset", 8)
    assert status == 1 and "NonZero 'y' cannot move to opset 8" in printed
    assert cli("opt", source, "-o", output, "--passes", "", "--opset", 99)[0] == 2
