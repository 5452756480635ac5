"""What may go wrong with a model, though the target takes it."""

from __future__ import annotations

from collections.abc import Sized

import numpy as np

from onnxlower.ir import FLOAT16, Module, Op, Trait, Value, data_operands, is_float, is_square, is_tensor

from ..engine import Run

_LARGEST, _SMALLEST = FLOAT16.bounds[1], 2.0**-24
_LOOKED_AT = 1 << 16  # elements of a constant. A larger one is a weight, which would have to be read.
_LARGE_DEFAULT = 64
_CURE = "bound the inputs with --range, or cut it out with extract"
_BOUNDS = ("Clip", "Min", "Max")  # an infinite one does as well


def pitfalls(module: Module, run: Run) -> list[str]:
    """One line for each, with the first op that has it."""
    assert run.handler is not None
    run.focus(module)
    found: dict[str, list[Op]] = {}
    for op in module.graph.walk():
        for text in (
            *run.handler.pitfalls(op, run),
            *(_in_half(op, run) if run.handler.half_precision else ()),
        ):
            found.setdefault(text, []).append(op)
    lines = [f"{ops[0].code} {ops[0].label!r}{_and_more(ops)}: {text}" for text, ops in found.items()]
    if weights := [
        value.name for value, tensor in module.graph.defaults.items() if tensor.size > _LARGE_DEFAULT
    ]:
        lines.append(
            f"{weights[0]!r}{_and_more(weights)}: a weight that is also an input is no constant to the backend; "
            "--freeze-weights makes it one"
        )
    return lines


def _in_half(op: Op, run: Run) -> list[str]:
    """What is left once `keep-in-range` has done what is safe. Each names its cure."""
    if not op.operands or op.has(Trait.QUANTIZES) or op.has(Trait.UNPACKS):
        return []
    constants = [np.abs(v.tensor.array()) for v in data_operands(op) if v.tensor and _is_small_float(v)]
    vanishes = op.code == "Add" and any(each.size == 1 and 0 < each.item() < _SMALLEST for each in constants)
    texts = {
        f"a constant beyond {_LARGEST:g} may become infinite; --fp16 saturates it": (
            op.code not in _BOUNDS
            and any((np.isfinite(each) & (each > _LARGEST)).any() for each in constants)
        ),
        "its epsilon vanishes, which matters beside a 0; raise it to 1e-7 in the model": (
            0 < op.attr("epsilon", 1) < _SMALLEST or vanishes
        ),
        f"a square may overflow; {_CURE}": (
            is_square(op) and is_float(op.output) and run.ranges[op.output].magnitude > _LARGEST
        ),
        f"integers beyond 2048 are rounded; {_CURE}": _rounds_integers(op, run),
    }
    return [f"the backend computes in float16, and {text}" for text, holds in texts.items() if holds]


def _rounds_integers(op: Op, run: Run) -> bool:
    counts = op.code == "Cast" and is_tensor(op.input) and op.input.dtype.is_integer and is_float(op.output)
    return counts and not run.ranges[op.input].fits(FLOAT16)


def _is_small_float(value: Value) -> bool:
    return value.dtype.is_float and value.tensor is not None and value.tensor.size <= _LOOKED_AT


def _and_more(items: Sized) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
