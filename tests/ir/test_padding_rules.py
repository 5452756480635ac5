"""Each operator's drawn instances, padded with junk: the corner is right, or the op is refused by name."""

from random import Random

import numpy as np
import pytest
from padding import assert_same_at, assert_static

import onnxlower
from onnxlower.backend import ExecutionError
from onnxlower.ir import (
    NONSENSE,
    Declined,
    Trait,
    Unbounded,
    bounding,
    definition_of,
    definitions,
    draws_random,
)
from onnxlower.testing.instances import Style, draw_case, drawable, opsets_of, with_true_ranges

assert bounding.rules
_DRAWS = 12
# Their draws pad an axis that they take only whole.
_SELDOM = {"DeformConv", "CausalConvWithState", "RoiAlign", "ai.onnx.ml.SVMClassifier"}


def padded_instances(code, seed, draws=_DRAWS):
    """Each with its original, or with the refusal."""
    for number in range(draws):
        rng = Random(f"{code} {seed} {number}")
        opsets = [each for version in opsets_of(code) for each in version if "." in code or 11 <= each <= 26]
        case = draw_case(
            code,
            rng,
            Style(symbolic=True, constants=0.9 if number % 3 else 0.3),
            rng.choice(opsets) if opsets else None,
        )
        case = with_true_ranges(case) if number % 2 else case
        (feed,), module = case.feeds, case.module
        try:
            onnxlower.execute(module, feed)
        except ExecutionError:
            continue
        dims = {
            dim
            for shape in bounding.open_dimensions(module).values()
            for dim in shape
            if isinstance(dim, str)
        }
        bounds = {dim: int(dim[1:]) + rng.randint(1, 3) for dim in sorted(dims)}
        try:
            yield module, feed, onnxlower.pad(module, bounds)
        except Declined as declined:
            assert NONSENSE not in declined.reason, str(module)
            yield module, feed, declined


def check(code, module, feed, padded):
    if isinstance(padded, Declined):
        named = code in padded.reason or isinstance(padded, Unbounded) or "is a sequence" in padded.reason
        assert named or "no tensor" in padded.reason or "cannot be padded" in padded.reason
        return 0
    assert_static(padded)
    if any(map(draws_random, module.graph.ops)):
        want, got = onnxlower.execute(module, feed), onnxlower.execute_padded(padded, feed)
        assert list(map(np.shape, want)) == list(map(np.shape, got))
    else:
        assert_same_at(module, padded, feed)
    return 1


@pytest.mark.parametrize("code", drawable())
def test_a_padded_instance_has_the_right_corner(code):
    instances = list(padded_instances(code, 0, _DRAWS if definition_of(code).padding else 4))
    compared = sum(check(code, *each) for each in instances)
    gives_a_container = code.startswith(("Sequence", "SplitTo", "Optional"))
    if definition_of(code).padding and instances and not gives_a_container and code not in _SELDOM:
        assert compared, instances[0][2]


def test_every_elementwise_operator_has_a_rule():
    assert all(each.padding for each in definitions().values() if Trait.ELEMENTWISE in each.traits)
