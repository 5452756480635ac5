"""Integers that a lowering carries in float64 stay exact."""

import numpy as np
import pytest
from helpers import model

import onnxlower

LARGE = {"x": np.array([2**31 - 1, 2**30 + 1, -(2**31) + 3], np.int32), "w": np.array([3, 7, -5], np.int32)}


def target(tmp_path, more="", **ops_by_dtype):
    rows = [f'[[ops]]\nnames = "{names}"\ndtypes = "{dtype}"\n' for dtype, names in ops_by_dtype.items()]
    casts = '[[ops]]\nnames = "Cast"\ndtypes = "float32 float64 int32 int64"\n'
    (path := tmp_path / "t.toml").write_text(f"format = 1\n{casts}{''.join(rows)}{more}")
    return onnxlower.get_target(path)


def test_a_float64_that_a_lowering_chose_is_not_narrowed(tmp_path):
    backend = target(tmp_path, float64="Add Sub Mul Div Max Neg", float32="Floor")
    module = model("int32[3] x, int32[3] w", "y=Div(x,seven)", constants="int32 seven={7}")
    assert onnxlower.validate(module, onnxlower.lower(module, backend).module, inputs=[LARGE])


def test_a_wrapping_cast_does_not_follow_one_from_float64(tmp_path):
    backend = target(tmp_path, '[computed_as]\nint64 = "int32"', float64="Add", int64="Add")
    module = model("int32[3] x, int32[3] w", "y=Add(x,w)")
    assert onnxlower.validate(module, onnxlower.lower(module, backend).module, inputs=[LARGE])


@pytest.mark.parametrize("code", ["BitwiseAnd", "BitwiseXor"])
def test_bits_of_large_integers_survive_a_target_of_floats(code):
    module = model("int32[3] x, int32[3] w", f"y={code}(x,w)")
    assert onnxlower.validate(module, onnxlower.lower(module, "ncnn").module, inputs=[LARGE])
