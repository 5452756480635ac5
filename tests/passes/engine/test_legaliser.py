"""Users' rules, operators and handlers in the legaliser."""

import gc
import pickle
import tracemalloc
import weakref
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from helpers import assert_same, lowered, model
from small_targets import lacking, target_of

import onnxlower
from onnxlower import Cause, DType, InputError, Refusal, rule
from onnxlower.ir import definitions

X = "float[2,3] x"
OWN_FILE = """
from onnxlower import define_op, rule

define_op("acme.Cube", infer=lambda op: op.input.type, fold=lambda op, x: op.attr("gain", 1) * x**3)


@rule("Pow(x, 3)", rounds=True)
def power_as_cube(x, b):
    return b.op("acme.Cube", x)
"""


@dataclass
class Takes(onnxlower.BackendHandler):
    ops: str
    name: str = "takes"

    def is_dtype_supported(self, op, role, dtype):
        return op in self.ops.split()


@pytest.fixture(autouse=True)
def forget_own_operators():
    known = dict(definitions())
    yield
    definitions().clear()
    definitions().update(known)


def test_a_handler_may_be_a_dataclass_and_change():
    module, handler = model(X, "y=Relu(x)"), Takes("Max")
    assert lowered(module, handler).module.op_counts() == {"Max": 1}
    handler.ops = "Relu"
    assert lowered(module, handler).module.op_counts() == {"Relu": 1}


def test_changing_a_built_in_target_changes_it_for_nobody_else():
    handler, module = onnxlower.get_target("dla"), model(X, "y=Relu(x)")
    assert not onnxlower.check(module, handler).legal
    handler.layout = onnxlower.Layout()
    assert onnxlower.check(module, handler).legal and not onnxlower.check(module, "dla").legal


def test_own_rules_compete_on_cost_and_are_legalised_in_turn():
    @rule("Softsign(x)", rounds=True)
    def costly(x, b):
        return b.div(x, b.add(b.op("Sqrt", b.mul(x, x)), 1))

    @rule("Cos(x)", rounds=True)
    def cosine_from_sine(x, b):
        return b.op("Sin", b.add(x, np.pi / 2))

    result = lowered(
        model(X, "a=Cos(x) y=Softsign(a)"),
        Takes("Abs Add Sin Div Mul Sqrt"),
        rules=[costly, cosine_from_sine],
    )
    assert result.module.op_counts() == {"Add": 2, "Sin": 1, "Abs": 1, "Div": 1}
    cheaper = lowered(model(X, "y=Softsign(x)"), Takes("Add Div Max Mul Sqrt"), rules=costly)
    assert "Sqrt" in cheaper.module.op_counts()


def test_a_disabled_rule_gives_way_to_the_next():
    module, handler = model("bool[4] p, bool[4] q", "y=Or(p,q)"), Takes("Add Cast Max Mul Sub")
    assert "Max" in lowered(module, handler).module.op_counts()
    assert "Max" not in lowered(module, handler, disable=["or_as_maximum"]).module.op_counts()


def test_rules_in_a_circle_end():
    there = rule("Sin(x)")(lambda x, b: b.op("Cos", b.add(x, 1)))
    back = rule("Cos(x)")(lambda x, b: b.reshape(b.op("Sin", b.reshape(x, (1, *x.shape))), x.shape))
    (left,) = onnxlower.lower(model(X, "y=Sin(x)"), Takes("Add Reshape"), rules=[there, back]).report.illegal
    assert left.op == "Sin" and "its Cos is not legal" in left.declines[0]["reason"]


def test_a_rule_that_fits_only_a_later_op_of_the_same_form_is_used_there():
    @rule("Sinh", rounds=True)
    def near_zero(op, b):
        return op.input if op.output.name == "z" else None

    module = model(f"{X}, float[2,3] w", "y=Sinh(x) z=Sinh(w)", outputs="y, z")
    result = lowered(
        module, lacking("Sinh", "Abs Neg Identity"), rules=[near_zero], ranges={"w": (-1e-5, 1e-5)}
    )
    fired = sum((Counter(each["fired"]) for each in result.report.passes), Counter())
    assert fired["near_zero"] == 1 and "Exp" in result.module.op_counts()


def test_an_answer_that_rests_on_a_range_is_not_taken_for_another():
    body = "p=Where(c,x,z) q=Where(c,u,v) y=Add(p,q)"
    inputs = ", ".join(f"float[1,1,1,4] {name}" for name in "xzuv") + ", bool[1,1,1,4] c"
    result = lowered(model(inputs, body), "dla", ranges=dict.fromkeys("uv", (-1, 1)))
    assert result.module.op_counts()["GatherElements"] == 1


def test_a_refusal_is_data_that_a_rule_can_aim_at():
    seen = []

    @rule("Conv", mends=Cause.FORM)
    def looks(op, b):
        seen.extend(b.refusals)

    onnxlower.lower(
        model("float[1,1,40,40] x", "y=Conv<strides=[9,1]>(x,W(1,1,2,2))"), "dla-orin", rules=[looks]
    )
    assert (seen[0].cause, seen[0].attribute, seen[0].limit) == (Cause.FORM, "strides", (1, 8))


def test_a_refusal_makes_its_own_text_and_every_field_counts():
    refusal = pickle.loads(pickle.dumps(Refusal(Cause.FORM, role="X", axis=1, limit=(1, 8))))
    assert (refusal.message, refusal.axis) == ("axis 1 of X has to be 1 to 8", 1)
    assert Refusal(Cause.FORM, "no", attribute="pads") != Refusal(Cause.FORM, "no", attribute="strides")


@pytest.mark.parametrize("order", [1, -1])
def test_either_clause_of_a_denial_can_be_avoided(order):
    when = " and ".join(["kernel_shape > 1", "strides is omitted"][::order])
    target = target_of("MaxPool", "MaxPool", f'unless = "{when}"')
    result = lowered(model("float[1,1,4,4] x", "y=MaxPool<kernel_shape=[2,2]>(x)"), target)
    assert result.module.graph.ops[0].attrs["strides"] == (1, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_each_op_gets_the_lowering_that_costs_least_for_its_shape(order):
    class BySize(Takes):
        def cost(self, op):
            return 1 if (op.code == "Div") == (op.output.shape == (2,)) else 50

    body = " ".join(["y=Reciprocal(small)", "z=Reciprocal(large)"][::order])
    module = model("float[2] small, float[4096] large", body, outputs="y, z")
    graph = lowered(module, BySize("Div Pow")).module.graph
    assert [graph.producer(each).code for each in graph.outputs] == ["Div", "Pow"]


def test_a_rule_is_guarded_against_an_attribute_that_it_does_not_read():
    @rule("LeakyRelu", rounds=True)
    def forgets_alpha(op, b):
        return b.op("Max", op.input, b.mul(op.input, 0.01))

    result = onnxlower.run(model(X, "y=LeakyRelu<alpha=0.2>(x)"), forgets_alpha)
    assert "does not account for the alpha" in str(result.report) and "Max" not in result.module.op_counts()


def test_an_own_operator_is_made_by_a_target_s_rules_and_validated(tmp_path, cli):
    (tmp_path / "acme_rules.py").write_text(OWN_FILE)
    target = tmp_path / "acme.toml"
    target.write_text(
        'format = 1\nrules = "acme_rules.py"\n[[ops]]\nnames = "Sin acme.Cube"\ndtypes = "float32"'
    )
    onnxlower.save(model(X, "a=Sin(x) p=Pow(a,#3) y=Sin(p)"), tmp_path / "in.onnx")
    status, printed = cli("compile", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", "--target", target)
    assert status == 0 and "validation: match" in printed
    result = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert [node.op_type for node in result.graph.node] == ["Sin", "Cube", "Sin"]


def test_a_wrong_rule_for_an_own_operator_is_a_mismatch():
    onnxlower.define_op("acme.Twice", lambda op: op.input.type, lambda op, x: op.attr("gain") * x)
    b = onnxlower.Builder()
    module = b.module({"y": b.op("acme.Twice", b.input("x", DType.FLOAT, (3,)), gain=2.0)})
    for factor, outcome in ((2, "match"), (3, "mismatch")):
        own = rule("acme.Twice")(scaled_by(factor))
        assert (
            onnxlower.validate(module, onnxlower.lower(module, Takes("Mul"), rules=own).module).outcome
            == outcome
        )


def scaled_by(factor):
    return lambda op, b: b.mul(op.input, op.attr("gain") * factor / 2)


def test_an_own_operator_folds_and_runs_inside_a_branch():
    onnxlower.define_op("acme.Half", lambda op: op.input.type, lambda op, x: x / 2)
    text = """<ir_version: 9, opset_import: ["": 18, "acme": 1]> g (float[2] x, bool c) => (float[2] y) <float k = {8}>
        { h = acme.Half(k) y = If(c) <then_branch = t () => (p) { p = acme.Half(x) }, else_branch = e () => (q) { q = Mul(x, h) }> }"""
    module = onnxlower.load(onnx.parser.parse_model(text))
    result = onnxlower.pipeline("simplify")(module)
    assert result.op_counts()["acme.Half"] == 1
    feed = {"x": np.float32([2, 6])}
    assert [onnxlower.execute(result, feed | {"c": np.array(c)})[0].tolist() for c in (True, False)] == [
        [1, 3],
        [8, 24],
    ]
    assert_same(module, result)


def test_an_operator_that_is_defined_after_the_model_was_read_is_typed():
    text = '<ir_version: 9, opset_import: ["": 18, "acme": 1]> g (float[2] x) => (y) { a = acme.Late(x) y = Sin(a) }'
    module = onnxlower.load(onnx.parser.parse_model(text))
    onnxlower.define_op("acme.Late", lambda op: op.input.type)
    assert str(onnxlower.pipeline("simplify")(module).graph.outputs[0].type) == "float32[2]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = (", "cannot import"),
        ("raise KeyError('oops')", "KeyError: 'oops'"),
        ("import onnxlower\nonnxlower.define_op('Relu', len)", "domain of your own"),
    ],
)
def test_a_broken_file_of_rules_is_named(tmp_path, text, message):
    (tmp_path / "rules.py").write_text(text)
    with pytest.raises(InputError, match=message):
        onnxlower.lower(model(X, "y=Sin(x)"), "dla", rules=tmp_path / "rules.py")


def test_a_table_that_a_search_makes_again_and_again_is_kept_once():
    held = []

    @rule("Neg(x)", mends=Cause.OP)
    def with_many_tables(x, b):
        tracemalloc.start()
        for _ in range(50):
            b.constant(np.arange(1 << 17))
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    onnxlower.lower(model(X, "y=Neg(x)"), lacking("Neg"), rules=[with_many_tables])
    assert held and max(held) < 3 << 20


def test_what_a_failed_search_made_is_freed_without_the_collector():
    tables = []

    @rule("Neg(x)", mends=Cause.OP)
    def giving_up(x, b):
        tables.append(weakref.ref(table := np.arange(9.0)))
        raise onnxlower.Declined(f"{table.size} are too many")

    gc.disable()
    try:
        onnxlower.lower(model(X, "y=Neg(x)"), lacking("Neg"), rules=[giving_up])
        assert tables and all(each() is None for each in tables)
    finally:
        gc.enable()


@pytest.mark.parametrize("op", ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
def test_two_copies_of_an_operand_do_not_pass_for_two_values(op, monkeypatch):
    monkeypatch.setattr("onnxlower.passes.engine.driver.MAX_REWRITES_PER_OP", 200)
    module = model("int32[1,2] x", f"y={op}(x,x)", opset=18)
    result = onnxlower.lower(module, "qnn")
    assert result.report.legal and onnxlower.validate(module, result)
