"""Models of opset 6 and below. onnxruntime runs few of them, so the expected values are spelt out."""

import numpy as np
import pytest
from helpers import model

import onnxlower

X = np.arange(-12, 12, dtype=np.float32).reshape(2, 3, 2, 2)
VECTOR = np.float32([1, 2, 3])
CONSTANTS = "float[3] v={1,2,3}, float[2] w={1,2}, float count={2}, float axis={1}"
OLD = [
    (6, "y=Add<broadcast=1, axis=1>(x,v)", X + VECTOR[:, None, None]),
    (6, "y=Mul<broadcast=1, axis=0>(x,w)", X * VECTOR[:2, None, None, None]),
    (6, "y=Sub<broadcast=1>(x,w)", X - VECTOR[:2]),
    (6, "y=PRelu(x,v)", np.where(X < 0, X * VECTOR[:, None, None], X)),
    (6, "y=Dropout<is_test=1>(x)", X),
    (
        6,
        "y=BatchNormalization<is_test=1, epsilon=0.0>(x,v,v,v,v)",
        (X - VECTOR[:, None, None]) * np.sqrt(VECTOR)[:, None, None] + VECTOR[:, None, None],
    ),
    (5, "y=Relu<consumed_inputs=[0]>(x)", np.maximum(X, 0)),
    (5, "y=Selu(x)", 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
    (5, 'y=Cast<to="DOUBLE">(x)', X),
    (5, "y=Tile(x,count,axis)", np.tile(X, (1, 2, 1, 1))),
    (4, "y=Reshape<shape=[4,-1]>(x)", X.reshape(4, -1)),
    (3, "y=Concat(x,x)", np.concatenate([X, X], 1)),
    (1, "y=Pad<paddings=[0,0,1,0,0,0,0,1]>(x)", np.pad(X, ((0, 0), (0, 0), (1, 0), (0, 1)))),
    (1, "y=Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
]


@pytest.mark.parametrize(("opset", "body", "expected"), OLD, ids=[row[1] for row in OLD])
def test_an_old_op_keeps_its_meaning(opset, body, expected):
    old = model("float[2,3,2,2] x", body, opset, constants=CONSTANTS)
    for new in (onnxlower.pipeline("simplify")(old), onnxlower.lower(old, "dla").module):
        assert new.opset >= 7
        np.testing.assert_allclose(onnxlower.execute(new, {"x": X})[0], expected, rtol=1e-5, atol=1e-6)


def test_a_model_in_training_stays_as_it_is_and_says_why():
    old = model("float[2,3] x", "y,mask=Dropout(x)", 6, outputs="y, mask")
    result = onnxlower.lower(old, "dla")
    assert result.module.opset == 6 and "training mode" in str(result.report)
