"""Properties over generated models."""

import numpy as np
import pytest
from hypothesis import given, settings

import onnxlower
from onnxlower.backend import ExecutionError, get_executor
from onnxlower.testing import Subject, assert_preserves, generate, models
from onnxlower.validation import inner_values

PIPELINES = [
    "simplify",
    "fuse",
    "lower-rank{max=3}",
    "promote-casts",
    "lower-booleans",
    "lower-gather",
    "choose-layouts",
]


@pytest.mark.parametrize("passes", PIPELINES)
def test_a_pass_keeps_results_and_leaves_its_input_unchanged(passes):
    compared = []

    @given(case=models())
    def check(case):
        before = onnxlower.to_proto(case.module).SerializeToString()
        fault, fired = Subject(passes).judge(case)
        assert fault is None and onnxlower.to_proto(case.module).SerializeToString() == before
        compared.append(fired["(compared)"])

    check()
    assert sum(compared) > len(compared) / 2


@pytest.mark.parametrize(
    "target", ["dla", "dla-orin", "qnn", "ascend-910b", "ascend-950", "mlx", "onnxruntime"]
)
def test_lowering_keeps_results(target):
    verdicts = [Subject(target=target).judge(generate(f"{target}.{i}")) for i in range(60)]
    assert [fault for fault, _ in verdicts if fault] == []
    assert sum(fired["(compared)"] for _, fired in verdicts) > 50


def test_moving_the_opset_keeps_results():
    assert_preserves("move-opset{to=21}", changes=True, count=80)


@settings(max_examples=150)
@given(case=models())
def test_executed_values_lie_in_their_ranges(case):
    module = case.module  # without its assumptions, which a feed may break
    module = type(module)(module.graph, module.dialect, module.ir_version).granting(module.grants.ranges)
    ranges = onnxlower.Ranges(module)
    tensors = [v for op in module.graph.ops for v in op.results if isinstance(v.type, onnxlower.TensorType)]
    for feed in case.feeds:
        try:
            seen = inner_values(module, tensors, feed, get_executor("onnxruntime"))
        except ExecutionError:
            continue
        for value, array in seen.items():
            found, numbers = ranges[value], array[array == array]
            about = f"{module.graph.producer(value)} is {found}, but has {array}"
            assert found.may_be_nan or numbers.size == array.size, about
            assert (
                not numbers.size or found.low <= numbers.min().item() <= numbers.max().item() <= found.high
            ), about
            if value.dtype.is_float:
                assert not found.integral or (np.floor(numbers) == numbers).all(), about
                assert found.may_be_negative_zero or not np.signbit(numbers[numbers == 0]).any(), about


def test_the_generator_covers_what_it_promises():
    modules = [generate(seed).module for seed in range(400)]
    ops = [op for module in modules for op in module.graph.walk()]
    tensors = [v for op in ops for v in op.results if v.known_shape is not None]
    assert len({op.code for op in ops}) >= 100 and len({module.opset for module in modules}) >= 8
    assert {v.rank for v in tensors} >= set(range(7)) and len({v.dtype for v in tensors}) >= 9
    assert any(0 in v.shape for v in tensors) and any("N" in str(v.type) for v in tensors)
    assert any(module.graph.defaults for module in modules)
    assert any(v.tensor is None for op in ops for graph in op.attrs.graphs for v in graph.captures)
