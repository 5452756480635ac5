"""Targets with a few ops, or with one op in a few forms."""

import tempfile
from functools import cache
from pathlib import Path
from random import Random

import onnxlower
from onnxlower.backend import ExecutionError
from onnxlower.ir import BOOL, FLOAT, INT32, UINT8, every_version, standard_op_types, type_string
from onnxlower.testing.instances import Style, draw_case, opsets_of, with_true_ranges

PRIMITIVES = """Add Sub Mul Div Max Sqrt Exp Log Sin Floor Less Equal Where Cast
MatMul ReduceSum ReduceMax Reshape Transpose Expand Slice Concat Gather""".split()
DTYPES = 'dtypes = "float32 float64 int8 uint8 int32 int64 bool"'


@cache
def target_of(names, limited="", limits=""):
    """It takes the ops in `names` in any form, and those in `limited` only within `limits`."""
    rows = [(" ".join(sorted(set(names.split()) - set(limited.split()))), ""), (limited, limits)]
    text = "".join(f'[[ops]]\nnames = "{codes}"\n{DTYPES}\n{more}\n' for codes, more in rows if codes)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "small.toml")).write_text(f"format = 1\n{text}")
        return onnxlower.get_target(path)


def lacking(gone, added=""):
    return target_of(" ".join([*(each for each in PRIMITIVES if each not in gone.split()), added]))


def limiting(codes, limits):
    return target_of(" ".join(sorted(standard_op_types())), codes, limits)


@cache
def plain_cases(code, count):
    """Instances on float32 that onnxruntime runs, with their true ranges granted."""
    first, found = every_version(code)[-1].operand(0), []
    usual = next(each for each in (FLOAT, INT32, UINT8, BOOL) if type_string(each) in first.allowed)
    style = Style(constants=0.7, dtypes={"T": FLOAT if usual is BOOL else usual, first.variable: usual})
    opsets = [opset for group in opsets_of(code) for opset in group if "." in code or 11 <= opset <= 24]
    for seed in range(8 * count):
        rng = Random(f"{code} {seed}")
        case = with_true_ranges(draw_case(code, rng, style, rng.choice(opsets)))
        op = case.module.graph.ops[-1]
        shaped = all(op.inputs[slot].tensor for slot in op.kind.shaping_slots if op.optional(slot))
        try:
            results = onnxlower.execute(case.module, case.feeds[0])
        except ExecutionError:
            continue
        found += [case] * (shaped and all(each.size for each in (*results, *case.feeds[0].values())))
        if len(found) == count:
            break
    return found


def faults(code, target, count=6, **options):
    """What stays illegal or comes out wrong, and how many instances had to be lowered at all."""
    found, lowered = [], 0
    for case in plain_cases(code, count):
        result = onnxlower.lower(case.module, target, **options)
        lowered += not onnxlower.check(case.module, target).legal
        if not result.report.legal:
            found.append(f"{case.module}\n{result.report}")
        elif not (verdict := onnxlower.validate(case.module, result.module, inputs=case.feeds)):
            found.append(f"{case.module}\n{result.module}\n{verdict}")
    return found, lowered


class Narrow(onnxlower.BackendHandler):
    """Takes every op within a layout."""

    name = "narrow"

    def __init__(self, **limits):
        self.layout = onnxlower.Layout(**limits)

    def is_dtype_supported(self, op, role, dtype):
        return True


class OneDType(onnxlower.BackendHandler):
    name = "one dtype"

    def __init__(self, dtype):
        self.dtype = onnxlower.DType.parse(dtype)

    def is_dtype_supported(self, op, role, dtype):
        return dtype is self.dtype
