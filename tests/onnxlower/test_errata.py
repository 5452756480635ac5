"""The faults that `learn` looks for on every backend."""

from pathlib import Path

import pytest
from helpers import model

import onnxlower
from onnxlower.backend import Denying, get_executor, parse_denial
from onnxlower.learning.errata import errata
from onnxlower.learning.prober import Prober
from onnxlower.learning.probes import ProbeSpace

RUNTIMES = Path(__file__).parents[1] / "support/runtimes.py"
SPACE = ProbeSpace((13, 21), onnxlower.Layout(), ())
ANY = onnxlower.get_target("onnxruntime")


def erratum(code, about):
    return next(each for each in errata() if each.code == code and about in each.about)


def denials(each, runtime, handler=ANY):
    return each.denials(Prober(get_executor(f"{RUNTIMES}:{runtime}")), SPACE, handler)


@pytest.mark.parametrize("each", errata(), ids=lambda each: f"{each.code}: {each.about}")
def test_its_denial_holds_of_its_model_and_both_models_can_be_judged(each):
    prober, case = Prober(get_executor("onnxruntime")), each.case()
    assert prober(case, each.exact).right and prober(each.case(twin=True), each.exact).right
    denying = Denying(ANY, [(each.code, parse_denial(when, None, None)) for when in each.when])
    assert each.code in {left.op for left in onnxlower.check(case.module, denying).illegal}


def test_a_fault_is_denied_only_where_it_shows_and_its_twin_is_right():
    wraps = erratum("Add", "wrap around")
    assert "C.dtype == uint8 and C.max > 254" in map(str, denials(wraps, "saturates_bytes"))
    assert not denials(erratum("Mul", "wrap around"), "saturates_bytes")
    assert not denials(wraps, "refuses_everything")


def test_an_op_is_not_blamed_beside_another_that_is_refused():
    padded = erratum("AveragePool", "zeros of a Pad")
    assert denials(padded, "has_no_pad")
    assert not denials(padded, "has_no_pad", Denying(ANY, [("Pad", parse_denial("", None, None))]))


def test_a_learned_target_keeps_clear_of_what_the_errata_found(tmp_path):
    module = model("uint8[4] x, uint8[4] z", "y = Add(x, z)")
    target = onnxlower.learn(f"{RUNTIMES}:saturates_bytes", tmp_path / "t.toml", model=module)
    assert "integers that wrap around" in (tmp_path / "t.toml").read_text()
    assert not onnxlower.check(module, target).legal
    assert onnxlower.check(module.granting({"x": (0, 100), "z": (0, 100)}), target).legal
