"""The worklist, and what an attempt leaves behind."""

import numpy as np
import pytest
from helpers import assert_same, model

import onnxlower
from onnxlower import Declined, DType, InputError, rule
from onnxlower.passes import RuleSet, Run
from onnxlower.passes.engine import rewrite


def test_a_rejected_attempt_leaves_no_trace():
    made = []

    @rule("Relu")
    def gives_up(op, b):
        whole = b.op("Floor", b.add(op.input, b.mul(b.constant(np.float32(3)), 5)))
        made.extend([whole, b.carries(whole, b.cast(op.input, DType.INT8)), *b.ops[0].inputs[1:]])
        b.range(whole)
        raise Declined("no")

    module = model("float[2] x", "y=Relu(x)")
    run = Run(module)
    assert rewrite(module, run, RuleSet(gives_up)) is module
    indexes = (
        run.editor.definers,
        run.editor.readers,
        run.ranges._producers,
        run.ranges._known,
        run.constants._first,
    )
    assert made and not any(value in index for value in made for index in indexes)
    assert not run.constants.folded and not run.journal.fired


def test_a_chain_of_folds_gives_one_large_constant_to_all_who_ask():
    b, size = onnxlower.Builder(18), 1 << 20
    hidden = b.constant(np.arange(size) % 3 == 0)
    masked = {name: b.op("Where", hidden, 0, b.input(f"{name}0", DType.FLOAT, (size,))) for name in "xyz"}
    module = b.module(masked).granting(assume=["finite", "no-signed-zeros"])
    lowered = onnxlower.pipeline("lower-booleans")(module)
    assert lowered.op_counts() == {"Mul": 3}
    (mask,) = lowered.graph.captures
    assert np.array_equal(mask.tensor.array(), np.arange(size) % 3 != 0)


def test_only_ops_near_a_change_are_tried_again():
    tried = []

    @rule("Sin")
    def counts(op, b):
        tried.append(op.output.name)

    steps = " ".join(f"s{i + 1}=Sin(s{i})" for i in range(9))
    module = model("float[2] x", f"s0=Identity(x) {steps} y=Neg(s9)")
    run, rules = Run(module), RuleSet(counts)
    rewrite(module, run, rules)
    assert len(tried) == 9
    rewrite(onnxlower.pipeline("identity").apply(module, run), run, rules)
    assert tried[9:] == ["s1", "s2"]


def test_an_op_gets_another_turn_when_its_operand_is_no_longer_shared():
    module = model("float[2,3] x", "m=MatMul(x,W(3,4)) a=Add(m,W(4)) s=Shape(m) y=Reshape(a,s)")
    assert onnxlower.pipeline("simplify")(module).op_counts() == {"Gemm": 1}


def test_an_op_gets_another_turn_when_what_it_looked_at_changes():
    @rule("Relu(Neg(Abs(x)))")
    def deep(x, b):
        return b.op("Relu", b.op("Min", x, 0))

    @rule("Sqrt(Mul(x, x))")
    def private(op, x, b):
        return None if b.is_shared(op.output) else b.op("Abs", x)

    module = model("float[2] x", "m=Mul(x,x) r=Sqrt(m) n=Neg(r) a=Relu(n) s=Shape(r) y=Reshape(a,s)")
    assert "Min" in onnxlower.pipeline(RuleSet(deep, private))(module).op_counts()


def test_equal_ops_merge_only_where_one_is_visible_to_the_other():
    body = (
        "y=If<then_branch=t()=>(p){a=Sin(x) p=Neg(a)}, else_branch=e()=>(q){d=Sin(x) f=Cos(x) q=Add(d,f)}>(c)"
    )
    module = model("float[2] x, bool c", f"z=Cos(x) {body} w=Sin(x)", outputs="y, z, w")
    result = onnxlower.pipeline("simplify")(module)
    assert (result.op_counts()["Sin"], result.op_counts()["Cos"]) == (3, 1)
    assert_same(module, result)


def test_a_built_in_rule_can_be_named_and_disabled():
    module = model("float[2] x", "a=Neg(x) b=Neg(a) c=Identity(b) y=Sin(c)")
    assert onnxlower.pipeline("double_negation")(module).op_counts() == {"Identity": 1, "Sin": 1}
    assert str(onnxlower.pipeline("double_negation+identity")) == "double_negation+identity"
    assert onnxlower.run(module, "simplify", disable=["double_negation"]).module.op_counts() == {
        "Neg": 2,
        "Sin": 1,
    }
    with pytest.raises(InputError, match="did you mean 'double_negation'"):
        onnxlower.run(module, "simplify", disable=["double_negaton"])
