"""Opens the If ops of a segment, so that it can be cut inside them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxlower.ir import NO_ATTRIBUTES, Graph, Op, Value, is_tensor

from .judge import Ran
from .segments import Side
from .slices import Slice

Evaluate = Callable[[Slice, Sequence[Any]], Ran]


def has_branches(part: Slice) -> bool:
    return any(map(_is_branch, part.ops))


def _is_branch(op: Op) -> bool:
    """An Identity takes a sequence only in later opsets."""
    return op.code == "If" and all(is_tensor(value) or op.kind.version >= 16 for value in op.results)


def with_branches_taken(
    part: Slice, known: Mapping[Value, Any], evaluate: Evaluate
) -> tuple[Side, list[tuple[Op, Graph]]]:
    """The slice with the ops of the branch that each If takes in its place, and those branches."""
    ops, taken, pending = list[Op](), [], list(reversed(part.ops))
    identity = part.module.dialect.kind("Identity")
    while pending:
        if not _is_branch(op := pending.pop()):
            ops.append(op)
            continue
        condition = Side(part.module, ops).leading_to(op.input)
        (holds,) = evaluate(condition, [known[value] for value in condition.reads]).results
        taken.append((op, branch := op.attrs["then_branch" if np.all(holds) else "else_branch"]))
        ends = zip(branch.outputs, op.outputs, strict=False)
        copies = [Op(identity, (inner,), (outer,), NO_ATTRIBUTES, op.name) for inner, outer in ends if outer]
        pending += reversed([*branch.ops, *copies])
    return Side(part.module, ops), taken
