"""Faulty rules of the kinds that people write, which `check_rule` has to refuse."""

import pytest
from helpers import model

from onnxlower import DType, rule
from onnxlower.ir import NEWEST_OPSET
from onnxlower.passes.rules.versions import change_opset
from onnxlower.testing import check_rule


@rule("Tanh(x)", rounds=True)
def cancels_near_zero(x, b):
    return b.sub(b.mul(b.op("Sigmoid", b.mul(x, 2)), 2), 1)


@rule("Softplus(x)", rounds=True)
def overflows(x, b):
    return b.op("Log", b.add(b.op("Exp", x), 1))


@rule("Div(x, scalar(c))")
def rounds_without_saying_so(x, c, b):
    return b.mul(x, b.op("Reciprocal", c)) if x.dtype.is_float else None


@rule("Tan(x)", rounds=True, within=0.1)
def breaks_its_bound(x, b):
    return b.div(b.op("Sin", x), b.op("Cos", x))


@rule("Add(x, 0)")
def loses_a_negative_zero(x, b):
    return x


@rule("Abs(x)")
def wrong_for_one_integer(x, b):
    return b.op("Max", b.op("Max", x, b.op("Neg", x)), 0) if x.dtype is DType.INT8 else None


@rule("LeakyRelu", rounds=True)
def misreads_an_attribute(op, b):
    return b.op("Max", op.input, b.mul(op.input, min(op.attr("alpha"), 0.01)))


@rule("Softmax", rounds=True)
def ignores_old_opsets(op, b):
    powers = b.op("Exp", b.sub(op.input, b.reduce("ReduceMax", op.input, [op.attr("axis")])))
    return b.div(powers, b.reduce("ReduceSum", powers, [op.attr("axis")]))


@rule("Transpose -> Transpose")
def takes_every_pair_to_cancel(first, second, b):
    perms = first.attr("perm"), second.attr("perm")
    return first.input if None not in perms and first.input.shape == second.output.shape else None


@rule("Relu")
def never_fires(op, b):
    return None


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (cancels_near_zero, "ULPs off"),
        (overflows, "inf"),
        (rounds_without_saying_so, "does not declare"),
        (breaks_its_bound, "beyond 0.1"),
        (loses_a_negative_zero, "-0.0"),
        (wrong_for_one_integer, "-128"),
        (misreads_an_attribute, "differ|ULPs off"),
        (ignores_old_opsets, "differ"),
        (takes_every_pair_to_cancel, "differ"),
        (never_fires, "never fired"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_faulty_rule_fails(faulty, words):
    with pytest.raises(AssertionError, match=words):
        check_rule(faulty)


def test_a_tree_with_a_repeated_value_is_drawn_and_swept():
    @rule("Sub(x, Neg(x))")
    def as_sum(x, b):
        return b.add(x, x)

    found = check_rule(as_sum, count=20)
    assert found.compared == 20 and found.swept > 65536 and found.steps == 0


def test_the_rounding_of_a_helping_rule_is_not_blamed_on_the_one_that_is_checked():
    celu = model("float16[3] x", "y=Celu<alpha=2.0>(x)", opset=NEWEST_OPSET)
    assert check_rule(change_opset, count=0, examples=[celu]).compared
