"""The definitions of onnxruntime's operators, against the schemas of the installed release."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxlower
from onnxlower.backend import onnxruntime
from onnxlower.ir import Dialect, FrozenMap, definition_of, definitions

SCHEMAS = {
    code: each
    for each in sorted(
        onnxruntime().capi._pybind_state.get_all_operator_schema(), key=lambda each: -each.since_version
    )
    if (code := f"{each.domain or 'ai.onnx'}.{each.name}") in definitions() and definition_of(code).signature
}
# Operands of formats that only CUDA has. A rule declines on any operand that it does not read.
LEFT_OUT = {"com.microsoft.QMoE": 6}


def default_of(attribute):
    proto = onnx.AttributeProto.FromString(attribute._default_value or b"")
    item = onnx.helper.get_attribute_value(proto) if proto.type else None
    return item.decode() if isinstance(item, bytes) else item


@pytest.mark.parametrize("code", SCHEMAS)
def test_a_definition_has_all_that_its_schema_has(code):
    schema, (domain, _, name) = SCHEMAS[code], code.rpartition(".")
    kind = Dialect(FrozenMap({"": 16, "com.microsoft": 1})).kind(name, domain.removesuffix("ai.onnx"))
    assert {
        name: int(each.type) for name, each in schema.attributes.items()
    }.items() <= kind.attribute_types.items()
    defaults = {
        name: item for name, each in schema.attributes.items() if (item := default_of(each)) is not None
    }
    assert defaults.items() <= kind.defaults.items()
    assert len(kind.operands) + LEFT_OUT.get(code, 0) >= len(schema.inputs) and len(kind.results) >= len(
        schema.outputs
    )


def test_a_decoder_that_onnxruntime_saved_is_lowered_as_before(tmp_path):
    import runpy

    runpy.run_path(Path(__file__).parents[3] / "examples/decoder.py")["write"](tmp_path)
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    runtime.InferenceSession(tmp_path / "model.onnx", options)
    dims = {
        "batch_size": 1,
        "sequence_length": 1,
        "past_sequence_length": 8,
        "total_sequence_length": 8,
        "kv_cache_dim": 16,
    }
    module = onnxlower.load(tmp_path / "saved.onnx", dims=dims).granting(
        {"input_ids": (0, 255), "attention_mask": (0, 1)}, ["finite"]
    )
    assert any("qk_output" in op.attrs for op in module.graph.ops)
    result = onnxlower.lower(module, "dla")
    assert result.report.legal and onnxlower.validate(module, result.module)


def test_a_buffer_of_a_fixed_size_keeps_it():
    text = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    g (float[1,1,4] x, float[1,2,8,2] past, int32[1] used) => (y, k, v) {
      y, k, v = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, , , , past, past, used) }"""
    assert np.array_equal(onnxlower.load(onnx.parser.parse_model(text)).graph.outputs[1].shape, (1, 2, 8, 2))
