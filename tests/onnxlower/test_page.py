"""The report as a page."""

import re
from dataclasses import replace

from helpers import model

import onnxlower

MODULE = model("float[1,4] x", "p=MatMul(x,W(4,4)) a=Add(p,W(4)) y=Mish(a)")


def verdicts(report):
    return re.findall(r'<p class="(good|bad)">', report.to_html())


def test_it_draws_what_grew_and_says_what_the_rules_do(tmp_path):
    report = onnxlower.compile(MODULE, tmp_path / "out.onnx", target="dla", report=tmp_path / "r.json").report
    (mish,), page = [each for each in report.expansions if each["op"] == "Mish"], report.to_html()
    assert [box["op"] for box in mish["before"]] == ["Add", "Mish", "output"] and mish["ops"] > 1
    assert (
        all(report.rules[name] for name in mish["rules"]) and "Multiplications" in page and "<circle" in page
    )
    assert verdicts(report) == ["good"] and not re.search(r"<script|href=|src=|url\(", page)
    assert onnxlower.Report.load(tmp_path / "r.json").to_html() == page


def test_a_fusion_is_no_growth():
    module = model("float[64,64] x", "p=MatMul(x,W(64,64)) y=Add(p,W(64))")
    result = onnxlower.run(module, "simplify")
    assert result.module.op_counts() == {"Gemm": 1} and not result.report.grown


def test_a_legal_result_that_fails_has_one_bad_verdict():
    report = onnxlower.lower(MODULE, "dla").report
    failed = report.with_validation(
        onnxlower.Validation(onnxlower.Outcome.NOT_PROVEN, cause="it does not load")
    )
    for each in (failed, replace(report, failure="it does not load")):
        assert verdicts(each) == ["bad"] and "every node is legal" not in each.to_html()
