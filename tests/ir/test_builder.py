import numpy as np
import onnx
import pytest

import onnxlower
from onnxlower import DType, InputError


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b, x: b.add(x, [1, 2]), "do not broadcast"),
        (lambda b, x: b.add(x, b.cast(x, DType.INT32)), "must have one type"),
        (lambda b, x: b.op("MatMul", x, x), "have to be equal"),
        (lambda b, x: b.op("Reshape", x, shape=[4, -1]), "element counts differ"),
        (lambda b, x: b.op("Softmax", x, axis=2), "outside rank 2"),
        (lambda b, x: b.op("Transpose", x, perm=[0, 0]), "not a permutation"),
        (lambda b, x: b.op("Concat", x, b.op("Transpose", x), axis=0), "have to be equal"),
        (lambda b, x: b.op("Conv", b.reshape(x, (1, 2, 3)), b.reshape(x, (1, 3, 2))), "have to be equal"),
        (lambda b, x: b.op("Einsum", x, equation="ijk->i"), "does not fit rank 2"),
        (lambda b, x: b.op("Not", x), "cannot be float32"),
    ],
)
def test_an_ill_typed_op_is_an_error(make, message):
    b = onnxlower.Builder()
    with pytest.raises(InputError, match=message):
        make(b, b.input("x", DType.FLOAT, (2, 3)))


def test_a_file_may_hold_an_ill_typed_op_in_a_branch_that_is_never_taken():
    text = """<ir_version: 9, opset_import: ["": 18]> g (float[2,3] x) => (float[2,3] y) <bool no = {0}, int64[1] first = {0}>
        { y = If(no) <then_branch = t () => (p) { p = Squeeze(x, first) }, else_branch = e () => (q) { q = Neg(x) }> }"""
    module = onnxlower.load(onnx.parser.parse_model(text))
    assert onnxlower.pipeline("simplify")(module).op_counts() == {"Neg": 1}


def test_a_standard_name_never_gives_the_op_that_onnxruntime_had_under_it():
    b = onnxlower.Builder(13)
    with pytest.raises(onnxlower.Declined, match="opset 13 has no LayerNormalization"):
        b.op("LayerNormalization", b.input("x", onnxlower.DType.FLOAT, (2, 3)), np.ones(3, np.float32))
