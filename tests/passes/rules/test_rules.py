import pytest
from helpers import assert_same, model
from rule_table import RULES

import onnxlower
from onnxlower.passes import ALL_RULES, RuleSet, Run
from onnxlower.passes.engine import Legality, legalise, rewrite

BY_NAME = {each.name: each for each in ALL_RULES}
# It needs a model that another rule has made: see test_targets.py.
TESTED_ELSEWHERE = {"widen_flat_gather", "change_opset", "half_precision_in_float32", "broadcast_beforehand"}


class TakesEverything(onnxlower.BackendHandler):
    def refusals(self, op, around):
        return ()


def prepared(inputs, body, options):
    module = model(inputs, body, **{key: options[key] for key in ("opset", "constants") if key in options})
    names = {value.name for value in module.graph.inputs}
    return module.granting(
        {n: r for n, r in options.get("ranges", {}).items() if n in names}, options.get("assume", ())
    )


@pytest.fixture
def apply_once():
    """Applies one rule, but not to its own results."""

    def apply(name, module, options):
        run = Run(module, onnxlower.get_target(options["target"]) if "target" in options else None)
        return rewrite(module, run, RuleSet(BY_NAME[name]), tidy=False, once=True), run.journal

    return apply


def test_every_rule_is_in_the_table():
    assert set(BY_NAME) - TESTED_ELSEWHERE == set(RULES)


@pytest.mark.parametrize("name", RULES)
def test_fires_and_keeps_results(name, apply_once):
    module = prepared(*RULES[name])
    result, journal = apply_once(name, module, RULES[name][2])
    assert journal.fired[name]
    assert_same(module, result)
    if journal.rounding:
        assert not apply_once(name, module.granting(exact=True), RULES[name][2])[1].rounding


@pytest.mark.parametrize("name", RULES)
def test_does_not_fire(name, apply_once):
    inputs, body, options = RULES[name]
    if "never" in options:
        never = options["never"]
        module = prepared(*((inputs, never) if isinstance(never, str) else never), options)
        assert not apply_once(name, module, options)[1].fired
    else:
        module = prepared(inputs, body, options)
        handler = TakesEverything()
        assert (
            legalise(module, Run(module, handler), Legality(handler), RuleSet(BY_NAME[name]), RuleSet())
            is module
        )
