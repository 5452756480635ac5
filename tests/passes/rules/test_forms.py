"""A target that has an op, but not in every form, gets it in a form that it has."""

import numpy as np
import pytest
from helpers import model
from small_targets import faults, limiting

import onnxlower

POOLS, REDUCTIONS = "MaxPool AveragePool LpPool", "ReduceSum ReduceMax ReduceMean ReduceL2"
ALONG_AN_AXIS = "Softmax LogSoftmax ArgMax TopK CumSum Concat Split Gather GatherElements ScatterElements"
LIMITS = [
    (f"Conv ConvTranspose {POOLS}", "attributes.dilations = 1"),
    (f"Conv ConvTranspose {POOLS}", "attributes.strides = 1"),
    (f"Conv ConvTranspose {POOLS}", "attributes = { pads = 0, auto_pad = 'NOTSET' }"),
    (f"Conv {POOLS}", "attributes.auto_pad = 'VALID SAME_UPPER'"),
    (f"Conv ConvTranspose {POOLS}", "attributes.kernel_shape = { max = 2 }"),
    ("Conv ConvTranspose", "attributes.group = 1"),
    ("Conv ConvTranspose", "attributes.group = { max = 2 }"),
    ("Conv ConvTranspose", "operands = 2"),
    ("Conv ConvTranspose", "sizes = { X.1 = { max = 2 }, Y.1 = { max = 1 } }"),
    ("Conv MaxPool", "sizes.X.2 = { max = 4 }"),
    (f"Conv ConvTranspose {POOLS}", "ranks.X = 4"),
    (POOLS, "attributes.ceil_mode = 0"),
    ("AveragePool", "attributes.count_include_pad = 1"),
    ("AveragePool", "attributes.count_include_pad = 0"),
    ("MaxPool", "results = 1"),
    ("Pad", "attributes.mode = 'constant'"),
    ("Pad", "attributes.mode = 'reflect'"),
    ("Pad", "attributes.pads = { min = 0, max = 1 }"),
    (f"{REDUCTIONS} ArgMax ArgMin", "attributes.keepdims = 0"),
    (f"{REDUCTIONS} ArgMax ArgMin", "attributes.keepdims = 1"),
    (REDUCTIONS, "attributes.axes = -1"),
    (REDUCTIONS, "lengths.axes = 1"),
    (REDUCTIONS, "sizes.data.0 = { max = 2 }"),
    (ALONG_AN_AXIS, "attributes.axis = -1"),
    (ALONG_AN_AXIS, "attributes.axis = 0"),
    (ALONG_AN_AXIS, "attributes.axis = 1"),
    ("ArgMax", "attributes.select_last_index = 0"),
    ("TopK", "attributes.largest = 1"),
    ("TopK", "unless = 'Indices is read'"),
    ("CumSum", "attributes = { reverse = 0, exclusive = 0 }"),
    ("Slice", "attributes.steps = 1"),
    ("Slice", "attributes.steps = { min = 1 }"),
    ("Slice", "lengths.starts = 1"),
    ("Concat Sum Max Min Mean", "operands = { max = 2 }"),
    ("Split", "results = 2"),
    ("Add Mul Less Where", "conditions = 'no_broadcasting'"),
    ("Add Relu Softmax", "sizes = { C.-1 = { max = 2 }, Y.-1 = { max = 2 }, output.0 = { max = 2 } }"),
    ("MatMul", "sizes = { A.-1 = { max = 2 }, B.-1 = { max = 2 } }"),
    ("MatMul", "ranks = { A = 3, B = 3 }"),
    ("MatMul", "ranks = { A = 2, B = 2 }"),
    ("Gemm", "attributes = { transA = 0, transB = 1, alpha = 1.0, beta = 1.0 }"),
    ("Resize", "attributes.mode = 'nearest'"),
    ("Resize", "attributes.coordinate_transformation_mode = 'align_corners'"),
    ("ScatterND", "attributes.reduction = 'none'"),
]


@pytest.mark.parametrize(("codes", "limits"), LIMITS)
def test_an_op_arrives_in_a_form_that_the_target_has(codes, limits):
    outcomes = [faults(code, limiting(codes, limits), 10) for code in codes.split()]
    assert sum(lowered for _, lowered in outcomes)
    assert not (found := [each for found, _ in outcomes for each in found]), found[0]


@pytest.mark.parametrize(("sizes", "kept"), [("1,2,8,12", True), ("1,2,1,12", False)])
def test_pytorchs_half_pixel_is_the_standards_unless_an_axis_shrinks_to_one(sizes, kept):
    body = f'y=Resize<mode="linear",coordinate_transformation_mode="pytorch_half_pixel">(x,"","",[{sizes}])'
    module = model("float[1,2,4,6] x", body, opset=17)
    result = onnxlower.lower(module, "mnn")
    assert result.report.legal and ("Resize" in result.module.op_counts()) == kept
    assert onnxlower.validate(module, result)


def test_a_quantized_group_is_not_restored_where_the_target_refuses_it(tmp_path):
    denial = '[[deny]]\nnames = "QuantizeLinear"\nwhen = "x.source == Split"\n'
    (target := tmp_path / "t.toml").write_text(f'format = 1\nextends = "tract"\n{denial}')
    parts = "a=Slice(d,[0],[2],[1]) b=Slice(d,[2],[4],[1]) s=Add(a,b) y=QuantizeLinear(s,#0.5,z)"
    module = model(
        "int8[1,4,3,3] x", f"d=DequantizeLinear(x,#0.5,z) {parts}", opset=17, constants="int8 z = {0}"
    )
    result = onnxlower.lower(module, target)
    assert "Split" in result.module.op_counts() and result.report.legal and onnxlower.validate(module, result)


def test_an_op_is_made_from_another_rather_than_kept_in_thousands_of_pieces():
    module = model("float[40,1] x, float[1,40] z", "y=Less(x,z)")
    result = onnxlower.lower(module, limiting("Less", "unless = ['B.rank > 2', 'C.rank != 4']"))
    assert (
        result.report.legal
        and result.module.op_counts() == {"Greater": 1}
        and onnxlower.validate(module, result)
    )


@pytest.mark.parametrize("target", ["ncnn", "dla-orin"])
@pytest.mark.parametrize(
    ("digits", "perm", "shape"),
    [("5,3,4,2,6,2", "0,1,3,5,2,4", "5,12,4,6"), ("5,3,8,2,6", "0,1,2,4,3", "5,3,48,2")],
)
def test_a_batch_that_does_not_move_stays_the_first_axis(target, digits, perm, shape):
    body = f"r=Reshape(x,[{digits}]) t=Transpose<perm=[{perm}]>(r) y=Reshape(t,[{shape}])"
    module = model("float[5,3,8,12] x", body, opset=17)
    result = onnxlower.lower(module, target)
    assert {op.output.shape[0] for op in result.module.graph.ops} == {5}
    assert result.report.legal and onnxlower.validate(module, result)


@pytest.mark.parametrize("op", ["Round", "Floor", "Ceil"])
def test_float64_is_narrowed_before_a_lowering_counts_on_its_digits(op):
    module = model("double[1,5,1,1] x", f"y={op}(x)")
    result = onnxlower.lower(module, "dla-orin", ranges={"x": (-200, 200)}, assume=["no-signed-zeros"])
    x = np.array([-7.25, -2.5, 0.5, 10, 101.75]).reshape(1, 5, 1, 1)
    assert result.report.legal and onnxlower.validate(module, result, inputs=[{"x": x}])
