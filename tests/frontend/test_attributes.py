"""Attributes that fit the schema's types, or nearly, and still mean nothing."""

import pytest
from helpers import lowered, model

import onnxlower

LEAK = 'FUNCTIONS <domain:"local", opset_import:["":21]> Leak<slope>(a) => (c) { c = LeakyRelu<alpha: float = @ slope>(a) }'


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y=ArgMax<keepdims=7>(x)", "has to be 0 or 1"),
        ("y=Flatten<axis=4294967296>(x)", "no tensor has an axis"),
        ("y=Einsum<equation=e()=>(){}>(x)", "wrong type"),
        ("y=Scan<num_scan_inputs=2147483648,body=b(a)=>(c){c=Neg(a)}>(x)", "cannot scan"),
        (f'y=local.Leak<slope="steep">(x) {LEAK}', "wrong type"),
    ],
)
def test_refused_with_the_cause(body, cause):
    with pytest.raises(onnxlower.InputError, match=cause):
        model("float[2,3] x", body)


def test_a_cast_does_not_inherit_a_setting_that_its_type_has_no_use_for():
    lowered(model("float16[3] x, float z", 'y=CastLike<round_mode="down">(x,z)', opset=24), "qnn")
