"""Families of operators that few models need are imported on demand, and nothing else tells."""

import pickle
import subprocess
import sys

import onnx
import pytest

import onnxlower
from onnxlower.ir import Trait, definitions, having

BINARIZER = """<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = ai.onnx.ml.Binarizer(x) }"""


def printed(script, given=b""):
    return subprocess.check_output([sys.executable, "-c", script], input=given).decode().splitlines()


def test_a_family_is_imported_when_a_model_has_one_of_its_ops():
    script = f"""
import sys, onnx, onnxlower
for text in ({BINARIZER.replace("ai.onnx.ml.Binarizer", "Relu")!r}, {BINARIZER!r}):
    assert onnxlower.lower(onnxlower.load(onnx.parser.parse_model(text)), "dla", assume=["finite"]).report.legal
    print(*(f"onnxlower.ir.ops.{{each}}" in sys.modules for each in ("ml", "contrib.experts")))
"""
    assert printed(script) == ["False False", "True False"]


def test_each_family_declares_every_trait_that_it_has():
    script = """
import sys
from onnxlower.ir.definition import DEFERRED, DEFINITIONS
for family in DEFERRED:
    assert family.module not in sys.modules
    before = set(DEFINITIONS)
    __import__(family.module)
    new = [DEFINITIONS[code] for code in DEFINITIONS.keys() - before]
    print(bool(new) and all(each.code.rpartition(".")[0] == family.domain and each.traits <= set(family.traits) for each in new))
"""
    assert set(printed(script)) == {"True"}


@pytest.mark.parametrize("trait", [Trait.RECURRENT, Trait.DECIDES])
def test_a_trait_finds_the_operators_that_are_not_imported_yet(trait):
    definitions()
    script = f"from onnxlower.ir import Trait, having; print(sorted(having(Trait.{trait.name})))"
    assert printed(script) == [str(sorted(having(trait)))]


def test_an_op_that_was_pickled_finds_its_definition():
    module = onnxlower.load(onnx.parser.parse_model(BINARIZER))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).graph.ops[0].definition.code)"
    assert printed(script, pickle.dumps(module)) == ["ai.onnx.ml.Binarizer"]


def test_a_users_definition_outlasts_the_family_that_has_the_same_code():
    script = """
import onnxlower
from onnxlower.ir import definitions
onnxlower.define_op("com.microsoft.MoE", infer=len)
print(definitions()["com.microsoft.MoE"].infer is len)
"""
    assert printed(script) == ["True"]
