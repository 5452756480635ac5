import os
import subprocess
import sys

import pytest
from rule_cases import BY_NAME, GUARDED, declines, journal_of, keeps_results
from rule_table import RULES

from ...support.rule_cases import firing


def test_the_tables_name_rules():
    assert set(BY_NAME) >= {*RULES, *GUARDED}


# Only onnx.reference runs their instances, and slowly. benchmarks/rules.py draws many more of every rule.
SLOW = {"time_axis_first", "batch_norm_into_conv"}


@pytest.mark.parametrize("name", BY_NAME)
def test_fires_and_keeps_results(name):
    assert keeps_results(name, 3 if name in SLOW else 12).compared


@pytest.mark.parametrize("name", sorted(GUARDED))
def test_guards_hold(name):
    declines(name)


@pytest.mark.parametrize("name", [name for name, each in BY_NAME.items() if each.rounds])
def test_exact_forbids_rounding(name):
    module, options = firing(name)
    assert journal_of(name, module, options).rounding
    assert not journal_of(name, module.granting(exact=True), options).fired


def test_the_order_of_a_rules_ops_does_not_depend_on_hashes():
    """Or a seed would not say which instances are drawn."""
    program = "from onnxlower.passes import ALL_RULES; print([each.codes for each in ALL_RULES])"
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
