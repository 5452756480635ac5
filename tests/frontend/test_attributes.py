"""Attributes that fit the schema's types, or nearly, and still mean nothing."""

import pytest
from helpers import lowered, model
from small_targets import limiting

import onnxlower

LEAK = 'FUNCTIONS <domain:"local", opset_import:["":21]> Leak<slope>(a) => (c) { c = LeakyRelu<alpha: float = @ slope>(a) }'


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y=ArgMax<keepdims=7>(x)", "has to be 0 or 1"),
        ("y=Flatten<axis=4294967296>(x)", "no tensor has an axis"),
        ("y=Einsum<equation=e()=>(){}>(x)", "wrong type"),
        ("y=Scan<num_scan_inputs=2147483648,body=b(a)=>(c){c=Neg(a)}>(x)", "cannot scan"),
        ('y=Gelu<approximate="anh">(x)', "has to be one of none, tanh"),
        ('y=Pad<mode="">(x,[0,0,1,1])', "has to be one of constant"),
        ('y=Resize<nearest_mode="other">(x,,,[4,3])', "has to be one of round_prefer_floor"),
        ('y=Resize<coordinate_transformation_mode="half">(x,,,[4,3])', "has to be one of half_pixel"),
        ('y=GridSample<padding_mode="other">(x,x)', "has to be one of zeros"),
        ('y=ai.onnx.ml.Normalizer<norm="L3">(x)', "has to be one of MAX"),
        ('y=RNN<direction="both">(x,x,x)', "has to be one of forward"),
        ("y=com.microsoft.MultiHeadAttention(x,x,x)", "'num_heads' is missing"),
        (f'y=local.Leak<slope="steep">(x) {LEAK}', "wrong type"),
    ],
)
def test_refused_with_the_cause(body, cause):
    with pytest.raises(onnxlower.InputError, match=cause):
        model("float[2,3] x", body)


def test_a_cast_does_not_inherit_a_setting_that_its_type_has_no_use_for():
    lowered(model("float16[3] x, float z", 'y=CastLike<round_mode="down">(x,z)', opset=24), "qnn")


def test_an_empty_auto_pad_is_not_set():
    lowered(model("float[1,1,4,4] x", 'y=MaxPool<auto_pad="",kernel_shape=[2,2]>(x)'), "dla")


def test_an_op_without_its_first_operand_is_looked_over_for_pitfalls():
    body = "body=b(int64 i,bool c,float[2] a)=>(bool d,float[2] e){d=Not(c) e=Neg(a)}"
    result = onnxlower.lower(model("float[2] x, bool go", f'y=Loop<{body}>("",go,x)'), "qnn")
    assert "Loop" in str(result.report)


@pytest.mark.parametrize("wanted", [0, 1])
def test_any_number_but_zero_transposes_in_a_gemm(wanted):
    module = model("float[3,3] x, float[3,3] w", "y=Gemm<transB=2>(x,w)")
    lowered(module, limiting("Gemm", f"attributes.transB = {wanted}"))
