"""Writes operators.md: what each operator becomes on a target with 23 primitives."""

from pathlib import Path
from random import Random

import onnxlower
from onnxlower.ir import BOOL, FLOAT, INT32, UINT8, every_version, type_string
from onnxlower.testing.instances import Style, draw_case, drawable, opsets_of, with_true_ranges

HERE = Path(__file__).parent
TARGET = HERE.parent / "examples/targets/primitives.toml"
INSTANCES = 8
HEAD = f"""# What each operator becomes

`docs/make_operators.py` writes this page. It draws {INSTANCES} small instances of each operator, with constant
parameters and known input ranges, and lowers them for [23 primitives](../examples/targets/primitives.toml).
The last two columns are over the instances that arrive. Other targets get other ops, by the
[same rules](reference.md). [lowering.md](lowering.md) says what stops the rest.

| Operator | Arrive | Most ops | Becomes |
|---|---|---|---|"""


def instances(code):
    versions = every_version(code)
    first = versions[-1].operand(0) if versions else None
    usual = [each for each in (FLOAT, INT32, UINT8, BOOL) if first and type_string(each) in first.allowed]
    style = Style(constants=0.7, dtypes={first.variable: usual[0]} if usual else {})
    cases = (
        draw_case(code, Random(f"{code} {seed}"), style, opsets_of(code)[-1][0])
        for seed in range(8 * INSTANCES)
    )
    modules = [with_true_ranges(case).module for case in cases]

    def is_plain(op):
        return all(op.inputs[slot].tensor for slot in op.kind.shaping_slots if op.optional(slot))

    return sorted(modules, key=lambda each: not all(map(is_plain, each.graph.ops)))[:INSTANCES]


def row(code, target):
    results = [onnxlower.lower(each, target) for each in instances(code)]
    counts = [each.module.op_counts() for each in results if each.report.legal]
    most = max((each.total() for each in counts), default="")
    made = " ".join(sorted(set().union(*counts))) or "a constant, or its operand" * bool(counts)
    return f"| {code} | {len(counts)} of {len(results)} | {most} | {made} |"


if __name__ == "__main__":
    target = onnxlower.get_target(TARGET)
    rows = [row(code, target) for code in drawable() if code not in target.forms and code != "Constant"]
    (HERE / "operators.md").write_text("\n".join([HEAD, *rows, ""]), encoding="utf-8")
