"""The runtime has the last word, and the host keeps its nodes as they were."""

import numpy as np
import onnx
import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower.backend import get_executor
from onnxlower.compiling import compiler

RUNTIME = """
import onnx, onnxruntime
def run(path, inputs):
    model = onnx.load(path)
    for node in model.graph.node:
        if node.op_type in {refused!r}:
            raise RuntimeError(node.op_type + " is refused")
    session = onnxruntime.InferenceSession(str(path))
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))
"""
TARGET = 'format = 1\nadapters = "Cast Reshape"\n[[ops]]\nnames = "Add Sub Mul Div Exp Neg Max Relu Cast"\ndtypes = "float32"\n'


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """As if the target's runtime were installed."""

    def compile_(module, refused=(), **options):
        (tmp_path / "runtime.py").write_text(RUNTIME.format(refused=refused))
        (tmp_path / "t.toml").write_text(TARGET)
        monkeypatch.setattr(
            compiler, "installed_runtime", lambda _: get_executor(f"{tmp_path}/runtime.py:run")
        )
        feed = {value.name: np.arange(-2, 2) for value in module.graph.inputs}
        options = {"target": tmp_path / "t.toml", "inputs": feed} | options
        return onnxlower.compile(module, tmp_path / "o.onnx", **options)

    return compile_


def test_a_model_that_the_runtime_runs_right_is_not_taken_apart(compiled):
    result = compiled(model("float[4] x", "y=Sigmoid(x)"))
    assert list(result.module.op_counts()) == ["Sigmoid"] and result.report.legal
    assert (
        "overruled" in str(result.report)
        and "gives the right results there" in str(result.report).splitlines()[-1]
    )


def test_a_model_that_no_lowering_makes_legal_is_not_lost(compiled):
    assert list(compiled(model("float[4] x", "y=Erf(x)")).module.op_counts()) == ["Erf"]


def test_what_the_runtime_refuses_is_lowered(compiled):
    assert "Sigmoid" not in compiled(model("float[4] x", "y=Sigmoid(x)"), ["Sigmoid"]).module.op_counts()


def test_onnxruntime_opts_out_and_the_last_line_says_so(compiled):
    result = compiled(model("float[4] x", "y=Sigmoid(x)"), executor="onnxruntime")
    assert "Sigmoid" not in result.module.op_counts()
    assert "Only the table was asked" in str(result.report).splitlines()[-1]


def test_a_repair_denies_no_whole_op_and_is_kept_for_the_next_model(compiled):
    steps = []
    module = model("int32[4] x", "f=Cast<to=1>(x) y=Relu(f)")
    report = compiled(module, ["Relu"], adapt_io=True, progress=steps.append).report
    assert report.validation["outcome"] == "match" and report.denied[0]["when"]
    assert any("lowering again without Relu" in each for each in steps)
    assert "Relu" not in onnxlower.lower(module, report.repaired_target).module.op_counts()


def test_the_last_line_says_how_to_install_the_runtime():
    report = onnxlower.lower(model("float[4] x", "y=Relu(x)"), "mnn").report
    assert 'pip install ".[mnn]"' in str(report).splitlines()[-1]


def test_an_executor_takes_a_device():
    assert get_executor("rknn{device=rk3576}").device == "rk3576" and get_executor("rknn").device == "rk3588"
    assert get_executor("openvino{device=NPU}").half_precision
    with pytest.raises(onnxlower.InputError, match="no devices"):
        get_executor("mnn{device=GPU}")


def test_converted_files_need_a_converter(tmp_path):
    with pytest.raises(onnxlower.InputError, match="has a converter"):
        onnxlower.compile(
            model("float[4] x", "y=Relu(x)"), tmp_path / "o.onnx", target="dla", keep_converted=tmp_path
        )


def test_the_host_keeps_the_nodes_that_are_named():
    module = model("float[1,2,3,3] x", "m=Mish(x) y=Conv(m,W(2,2,1,1))")
    made = onnxlower.split(module, "dla", host="Mish")
    assert [(each.on_target, list(each.module.op_counts())) for each in made.parts] == [
        (False, ["Mish"]),
        (True, ["Conv"]),
    ]
    assert made.validate()
    with pytest.raises(onnxlower.InputError, match="Mish"):
        onnxlower.split(module, "dla", host="Mishh")


def test_the_host_gets_the_originals_nodes_and_not_their_lowerings():
    body = "c=Conv(x,W(2,2,1,1)) n=NonZero(c) k=ReduceSum<keepdims=0>(n) f=Cast<to=1>(k) s=Mish(f) g=Gather(W(9),n) y=Mul(g,s)"
    made = onnxlower.split(model("float[1,2,3,3] x", body), "dla")
    assert "Mish" in made.parts[-1].module.op_counts() and made.validate()


def test_defaults_that_runtimes_misread_are_written_out():
    module = model("float[4,4] x", "a,b=Split(x) n=ReduceL2<axes=[1]>(a) y=Div(b,n)", opset=13)
    result = onnxlower.lower(module, "opencv").module
    assert {op.code: dict(op.attrs).keys() & {"axis", "keepdims"} for op in result.graph.ops} == {
        "Split": {"axis"},
        "ReduceL2": {"keepdims"},
        "Div": set(),
    }
    assert_same(module, result)


def test_a_pad_that_does_not_fill_gets_no_value():
    module = model("float[1,1,4,4] x", 'y=Pad<mode="reflect",pads=[0,0,1,1,0,0,1,1]>(x)', opset=9)
    result = onnxlower.lower(module, "tract").module
    assert [len(op.inputs) for op in result.graph.ops] == [2]
    assert_same(module, result)


def test_a_sparse_initializer_is_written_dense():
    proto = onnxlower.to_proto(model("float[4] x", "y=Add(x,W(4))"))
    name = proto.graph.initializer.pop().name
    values, places = (
        onnx.numpy_helper.from_array(np.float32([3]), name),
        onnx.numpy_helper.from_array(np.int64([2])),
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4]))
    result = onnxlower.lower(onnxlower.load(proto), "tract").module
    assert not onnxlower.to_proto(result).graph.sparse_initializer
    assert onnxlower.execute(result, {"x": np.ones(4, np.float32)})[0].tolist() == [1, 1, 4, 1]


def test_ncnn_looks_up_indices_and_masks_as_embeddings():
    body = "a=Gather<axis=0>(W(50,8),i) u=Unsqueeze(m,[2]) c=Cast<to=1>(u) y=Mul(a,c)"
    module = model("int64[1,6] i, int64[1,6] m", body, opset=17).granting({"i": (0, 49), "m": (0, 1)})
    lowered = onnxlower.lower(module, "ncnn")
    assert lowered.report.legal and not any(
        op.attrs for op in lowered.module.graph.ops if op.code == "Gather"
    )
    assert_same(module, lowered.module)


@pytest.mark.parametrize(("limit", "step", "folds"), [(2, 0.25, True), (1.1, 0.1, False), (1.05, 0.1, True)])
def test_a_range_with_a_fractional_step_folds_where_its_length_is_sure(limit, step, folds):
    module = model("float[1] x", f"r=Range(#0,#{limit},#{step}) y=Add(x,r)")
    result = onnxlower.pipeline("simplify")(module)
    assert ("Range" not in result.op_counts()) == folds
    assert_same(module, result)
