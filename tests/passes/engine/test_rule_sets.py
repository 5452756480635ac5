import subprocess
import sys

import onnx

import onnxlower
from onnxlower.passes import ALL_RULES


def test_each_rule_is_found_under_each_of_its_op_codes():
    missed = [(each.name, code) for each in ALL_RULES for code in each.codes if each not in ALL_RULES[code]]
    assert not missed
    assert all(each in ALL_RULES["Relu"] for each in ALL_RULES if not each.codes)


def test_a_family_is_imported_when_the_target_refuses_one_of_its_ops():
    script = """
import sys, onnx, onnxlower
for code in ("Relu", "Acos"):
    text = f'<ir_version: 9, opset_import: ["": 18]> g (float[1,2,3,4] x) => (float[1,2,3,4] y) {{ y = {code}(x) }}'
    assert onnxlower.lower(onnxlower.load(onnx.parser.parse_model(text)), "dla").report.legal
    print(*(f"onnxlower.passes.rules.{each}" in sys.modules for each in ("circular", "trees", "contrib.fused")))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["False False False", "True False False"]


def test_a_rule_is_tried_only_behind_the_ops_that_feed_it():
    tried = []

    @onnxlower.rule("Relu", fed_by="Abs Neg")
    def behind_a_sign(op, b):
        tried.append(op.output.name)

    text = (
        "g (float[2] x) => (float[2] y) { a = Relu(x)\n n = Neg(a)\n b = Relu(n)\n s = Sin(b)\n y = Relu(s) }"
    )
    module = onnxlower.load(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'))
    onnxlower.run(module, behind_a_sign)
    assert tried == ["b"]
