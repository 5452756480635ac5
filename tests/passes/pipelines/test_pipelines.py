import planted
import pytest
from helpers import model

import onnxlower
from onnxlower import InputError, pipeline, repeat, rule, when

TWICE = model("float[2] x", "a=Neg(x) b=Neg(a) y=Relu(b)")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "simplify,lower-rank{max=3,max-dim=64}",
        "repeat{max=3}(simplify,when{has=Where|Not}(lower-booleans)),promote-casts{to=float16}",
        "planted:swaps_operands,planted:label{text=a,times=2}",
        str(onnxlower.lowering_pipeline()),
    ],
)
def test_pipelines_print_and_parse_back(text):
    assert str(pipeline(text)) == text and str(pipeline(text.replace(",", " , "))) == text


def test_composition():
    steps = pipeline("simplify") >> planted.label.with_options(text="ab", times="2")
    assert steps(TWICE).metadata == {"label": "abab"} and len(steps) == 2 and str(steps[:1]) == "simplify"
    assert (
        when("Where", "simplify")(TWICE) is TWICE
        and when(lambda module: True, "simplify")(TWICE) is not TWICE
    )
    assert [each["name"] for each in onnxlower.run(TWICE, repeat("simplify")).report.passes] == [
        "simplify"
    ] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("simplfy", "did you mean 'simplify'"),
        ("lower-rank{mx=3}", "did you mean 'max'"),
        ("lower-rank{max=three}", "has to be int"),
        ("repeat(simplify", "closing parenthesis"),
        ("nowhere:f", "cannot import"),
        ("planted:swap_operands", "did you mean 'swaps_operands'"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        pipeline(text)


def test_instrumentation():
    seen = []
    result = onnxlower.run(
        TWICE, "simplify", after_each=lambda name, before, after: seen.append((name, before, after))
    )
    assert seen == [("simplify", TWICE, result.module)]
    (record,) = result.report.passes
    assert (record["ops_before"], record["ops_after"], record["fired"]) == (3, 1, {"double_negation": 1})


def test_a_rule_cannot_change_a_type_or_loop_for_ever():
    @rule("Relu")
    def narrows(op, b):
        return b.cast(op.input, onnxlower.DType.FLOAT16)

    @rule("Relu")
    def again(op, b):
        return b.op("Relu", op.input)

    with pytest.raises(InputError, match="rule narrows turned Relu"):
        pipeline(narrows)(TWICE)
    assert pipeline(again)(TWICE).same_as(TWICE)


def test_best_of_ranks_candidates():
    ranking = onnxlower.best_of(TWICE, ["", "simplify", planted.relu_as_abs])
    assert [cost for cost, _ in ranking] == [1, 3, 3] and ranking[0][1].report.pipeline == "simplify"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda op, b: b.op("TanH", op.input), "did you mean 'Tanh'"),
        (lambda op, b: b.op("Elu", op.input, alhpa=0.2), "did you mean 'alpha'"),
        (lambda op, b: op, "has to return a Value"),
        (lambda op: None, "needs 2 parameters"),
    ],
)
def test_mistakes_in_a_rule_are_named(body, message):
    with pytest.raises(InputError, match=message):
        pipeline(rule("Relu")(body))(TWICE)


def test_the_reason_of_a_rule_that_declines_is_reported():
    @rule("Relu")
    def careful(op, b):
        b.require_finite(op.input)

    assert "careful declined: 'b' may be NaN" in str(onnxlower.run(TWICE, careful).report)
    with pytest.raises(InputError, match="needs @rule"):
        pipeline(careful.function)
