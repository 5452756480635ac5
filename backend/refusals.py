"""A backend's refusal of an op, as data. Text is made from it last, and nothing branches on text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from onnxlower.ir import DType, Op, StrEnum, TensorType, Value

Span = tuple[float, float]
# Either the values that are allowed, or their bounds.
Limit = frozenset[Any] | Span


class Cause(StrEnum):
    """What is wrong with an op. The legaliser picks its rules by this."""

    OP = "op"
    DTYPE = "dtype"
    FORM = "form"  # an attribute, or an operand that has to be constant or flat
    LAYOUT = "layout"  # rank, batch or the size of a dimension
    OPSET = "opset"
    DYNAMIC = "dynamic"


@dataclass(frozen=True, slots=True)
class Refusal:
    """One reason to refuse an op: a cause, and the `role`, `attribute`, `dtype`, `axis` or `limit` at fault.

    Without a message, one is made from those.
    """

    cause: Cause
    message: str = ""
    _: KW_ONLY
    role: str = ""  # an operand or result, named as in the schema
    attribute: str = ""  # an attribute or parameter
    dtype: DType | None = None  # what the role has
    axis: int | None = None  # of the role, whose size is at fault
    limit: Limit | None = None  # what would be allowed

    def __post_init__(self) -> None:
        if not self.message:
            described = _described(self.role, self.attribute, self.dtype, self.axis, self.limit)
            object.__setattr__(self, "message", described)


def _described(role: str, attribute: str, dtype: DType | None, axis: int | None, limit: Limit | None) -> str:
    subject = attribute or (role if axis is None else f"axis {axis} of {role}")
    if limit is not None:
        return f"{subject} has to be {spell(limit)}"
    if dtype is not None:
        return f"{subject or 'an operand'} cannot be {dtype}"
    return f"this {subject} is not supported" if subject else "the op is not supported"


def within(item: Any, limit: Limit) -> bool:
    if isinstance(limit, frozenset):
        return item in limit
    return isinstance(item, int | float) and limit[0] <= item <= limit[1]


def spell(limit: Limit) -> str:
    if isinstance(limit, frozenset):
        return " or ".join(sorted(map(str, limit)))
    return f"{limit[0]}" if limit[0] == limit[1] else f"{limit[0]} to {limit[1]}"


def dtype_refusal(op: Op, role: str, value: Value, allowed: Iterable[DType]) -> Refusal:
    dtype, listed = value.dtype if isinstance(value.type, TensorType) else None, list(allowed)
    given = dtype or value.type or "an unknown type"
    message = (
        f"{op.kind.type} does not take {given} as {role}; it takes {', '.join(map(str, listed)) or 'nothing'}"
    )
    return Refusal(Cause.DTYPE, message, role=role, dtype=dtype, limit=frozenset(listed))
