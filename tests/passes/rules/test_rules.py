import pytest
from guard_table import NEVER
from rule_cases import BY_NAME, DECLINED, declines, journal_of, keeps_results, prepared
from rule_table import RULES


def test_every_rule_is_in_the_table():
    assert set(BY_NAME) == set(RULES) >= {*DECLINED, *NEVER}


@pytest.mark.parametrize("name", RULES)
def test_fires_and_keeps_results(name):
    assert keeps_results(name).compared


@pytest.mark.parametrize(
    "name", [name for name in RULES if "never" in RULES[name][2] or name in {*DECLINED, *NEVER}]
)
def test_guards_hold(name):
    declines(name)


@pytest.mark.parametrize("name", [name for name, each in BY_NAME.items() if each.rounds])
def test_exact_forbids_rounding(name):
    module, options = prepared(*RULES[name]), RULES[name][2]
    assert journal_of(name, module, options).rounding
    assert not journal_of(name, module.granting(exact=True), options).fired
