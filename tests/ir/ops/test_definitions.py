"""Every definition against a runtime, on the instances that it draws."""

from random import Random

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower
from onnxlower.backend import ExecutionError
from onnxlower.ir import (
    Symbolic,
    TensorType,
    Trait,
    attribute_names,
    definition_of,
    evaluate,
    is_foldable,
    may_round,
)
from onnxlower.testing.instances import Style, draw_case, drawable, opsets_of, with_true_ranges

DRAWS = 40
# Neither runtime decodes images without further packages.
NOT_EXECUTED = {"ImageDecoder"}
# onnx.reference gives these even another rank or dtype than the standard does.
REFERENCE_IS_WRONG = {"Loop", "OptionalGetElement", "QLinearConv", "ReduceSumSquare"}


def cases(code, count=DRAWS, **style):
    return [draw_case(code, Random(f"{code} {seed} {style}"), Style(**style)) for seed in range(count)]


def executed(case, feed=None):
    """onnxruntime's results, or onnx.reference's where it has no kernel. None if neither runs the model."""
    op = case.module.graph.ops[-1] if case.module.graph.ops else None
    if op and op.code == "Softplus" and op.input.dtype.bits == 16:
        return None  # for want of a kernel, onnxruntime runs the standard's body, which overflows
    for executor in ("onnxruntime", "reference")[: 1 if op and op.code in REFERENCE_IS_WRONG else 2]:
        try:
            return onnxlower.execute(case.module, feed or case.feeds[0], executor)
        except ExecutionError as error:
            if not error.unsupported:
                return None
    return None


def test_every_operator_of_the_standard_is_defined():
    schemas = [each for each in onnx.defs.get_all_schemas() if each.domain in ("", "ai.onnx.ml")]
    assert {f"{each.domain}.{each.name}".lstrip(".") for each in schemas} <= set(drawable())


@pytest.mark.parametrize("code", [code for code in drawable() if code != "Constant"])
def test_draw_reaches_every_attribute_operand_and_version(code):
    versions, wanted, seen = set(), set(), set(NOT_DRAWN.get(code, ()))
    for seed in range(300):
        op = draw_case(code, Random(seed)).module.graph.ops[-1]
        versions.add(op.kind.version)
        wanted |= {*op.kind.attribute_types, *(each.role for each in op.kind.operands)}
        seen |= {*op.attrs, *(op.kind.operand(slot).role for slot, value in enumerate(op.inputs) if value)}
        if len(versions) == len(opsets_of(code)) and wanted <= seen:
            break
    assert len(versions) == len(opsets_of(code)) and not wanted - seen
    assert set(definition_of(code).told_by_types) <= attribute_names(code) | wanted


NOT_DRAWN = {
    # The CPU has no kernel for these, or no rule reads them. At their defaults, test_schemas.py has them.
    "com.microsoft.Attention": {"rotary_embedding_dim", "input6"},
    "com.microsoft.MultiHeadAttention": {"input8", "input9"},
    "com.microsoft.GroupQueryAttention": {
        *"qk_output kv_cache_bit_width k_quant_type v_quant_type qk_norm_epsilon q_norm_epsilon k_norm_epsilon".split(),
        *(f"input{slot}" for slot in range(12, 17)),
    },
    "com.microsoft.CausalConvWithState": {
        *"state_update_capacity state_window state_length input_channel_offset input_channels state_channels_last".split()
    },
    "com.microsoft.LinearAttention": {"state_window"},
    "com.microsoft.GatedAdd": {"input3"},
    "com.microsoft.MRotaryEmbedding": {"is_packed_batching", "scale"},
    "com.microsoft.MatMulBnb4": {"training_mode"},
    "com.microsoft.MatMulNBits": {"weight_prepacked"},
    "com.microsoft.MoE": {"swiglu_limit_after_activation", "input6", "input7"},
    "com.microsoft.QMoE": {
        *"swiglu_limit_after_activation accuracy_level weights_prepacked quant_type input8 input9 input10 input13 input14".split(),
        *(f"fc{number}_expert_weight_bits" for number in (1, 2, 3)),
    },
    "com.microsoft.DynamicQuantizeLSTM": {
        *"input_forget clip activations activation_alpha activation_beta input4 input7".split()
    },
    "Scan": {"sequence_lens"},
    "SequenceMap": {"additional_inputs"},
    "ai.onnx.preview.FlexAttention": {"prob_mod", "score_mod"},
}


@pytest.mark.parametrize("code", sorted(set(drawable()) - NOT_EXECUTED))
def test_types_and_ranges_are_the_executed_ones(code):
    ran = 0
    for case in [*cases(code), *cases(code, 10, symbolic=True), *cases(code, 15, special=True)]:
        case = with_true_ranges(case)
        if (results := executed(case)) is None:
            continue
        ran += 1
        sizes, ranges = {}, onnxlower.Ranges(case.module)
        for value, array in zip(case.module.graph.outputs, results, strict=True):
            if not isinstance(value.type, TensorType):
                assert value.type is not None or not case.module.graph.ops[-1].definition.infer, case
                continue
            array = np.asarray(array)
            assert value.dtype is onnxlower.DType.of(array.dtype), case
            for dim, size in zip(value.known_shape or array.shape, array.shape, strict=True):
                assert (true_size(dim, sizes, size) if isinstance(dim, Symbolic) else dim) == size, case
            if value.content is not None:
                known = [(a, b) for a, b in zip(value.content, array.flat, strict=True) if isinstance(a, int)]
                assert all(a == b for a, b in known), case
            if array.dtype.kind in "iufb" and array.size:
                found, numbers = ranges[value], array[array == array]
                assert found.may_be_nan or numbers.size == array.size, case
                assert (
                    not numbers.size
                    or found.low <= numbers.min().item() <= numbers.max().item() <= found.high
                ), case
    assert ran >= 8


def true_size(dim, sizes, executed_size):
    """A drawn name spells its size. An unknown is whatever it was when first seen."""
    if dim.anonymous:
        return sizes.setdefault(dim, executed_size)
    return dim.coefficient * int(np.prod([int(symbol[1:]) for symbol in dim.symbols]))


@pytest.mark.parametrize("code", drawable())
def test_shapes_are_known_and_pass_the_checker(code):
    modules = [case.module for case in cases(code, constants=1)]
    outputs = [
        value for module in modules for value in module.graph.outputs if isinstance(value.type, TensorType)
    ]
    if definition_of(code).infer:
        assert sum(value.known_shape is not None for value in outputs) >= 0.8 * len(outputs)
    if code.rpartition(".")[0] == "ai.onnx":
        return  # onnx lacks what onnxruntime put in its domain
    for module in modules:
        proto = onnxlower.to_proto(module)
        if all(value.known_shape is not None for value in module.graph.outputs) and onnx_gets_the_ranks(
            proto
        ):
            onnx.checker.check_model(proto, full_check=True)


def onnx_gets_the_ranks(proto):
    """Where it does not, no declaration of the outputs could pass its checker."""
    bare = onnx.ModelProto.FromString(proto.SerializeToString())
    for output in bare.graph.output:
        output.type.Clear()
    try:
        inferred = onnx.shape_inference.infer_shapes(bare, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    shapes = [
        (a.type.tensor_type, b.type.tensor_type)
        for a, b in zip(inferred.graph.output, proto.graph.output, strict=True)
    ]
    return all(not a.HasField("shape") or len(a.shape.dim) == len(b.shape.dim) for a, b in shapes)


@pytest.mark.parametrize("code", [code for code in drawable() if definition_of(code).fold])
def test_folding_gives_the_executed_values(code):
    compared = 0
    for case in [*cases(code, all_constant=True), *cases(code, 20, all_constant=True, special=True)]:
        op = case.module.graph.ops[-1]
        extreme = any(v.dtype.is_float and not (abs(v.tensor.array()) < 100).all() for v in op.operands)
        if extreme and op.has(Trait.OPEN_ON_INFINITY):
            continue
        assert is_foldable(op)
        if (folded := evaluate(op)) is None or (results := executed(case)) is None:
            continue
        compared += 1
        for tensor, array in zip(folded, results, strict=True):
            slack = 30 * max(tensor.dtype.epsilon, 1e-7) if may_round(op) and tensor.dtype.is_float else 0
            if slack:
                np.testing.assert_allclose(tensor.array(), array, rtol=slack, atol=slack, err_msg=str(case))
            else:
                np.testing.assert_array_equal(tensor.array(), array, err_msg=str(case))
    assert compared >= 8


@pytest.mark.parametrize("code", [code for code in drawable() if definition_of(code).coupled_axes])
def test_slices_along_other_axes_stay_apart(code):
    """Changing one slice of the first operand changes only that slice of the result."""
    for case in cases(code, 15):
        op, feed = case.module.graph.ops[-1], case.feeds[0]
        if (before := executed(case)) is None or op.input.name not in feed or op.output.known_shape is None:
            continue
        coupled, x = set(op.definition.coupled_axes(op)), feed[op.input.name]
        free = [
            a for a, size in enumerate(x.shape) if a not in coupled and size > 1 and x.ndim == before[0].ndim
        ]
        for axis in (axis for axis in free if x.shape[axis] == before[0].shape[axis] and x.size):
            changed = np.concatenate([x.take([1], axis), x.take(range(1, x.shape[axis]), axis)], axis)
            after = executed(case, feed | {op.input.name: changed})
            rest = range(1, x.shape[axis])
            np.testing.assert_array_equal(
                before[0].take(rest, axis), after[0].take(rest, axis), err_msg=str(case)
            )


def test_a_power_of_small_integers_is_bounded():
    module = model("int32[3] x, float[3] e", "y=Pow(x,e)")

    def bounds(**ranges):
        granted = module.granting(ranges)
        return onnxlower.Ranges(granted)[granted.graph.outputs[0]][:2]

    assert bounds(x=(0, 3), e=(0, 6)) == (0, 729)
    assert (
        bounds(x=(-3, 3), e=(0, 6))
        == bounds(x=(0, 3), e=(-1, 6))
        == bounds(x=(0, 3))
        == (-(2**31), 2**31 - 1)
    )
