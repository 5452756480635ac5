"""Small questions about values and ops that every layer asks."""

from __future__ import annotations

from .definition import Trait
from .dims import Dim, is_static
from .errors import Declined
from .graph import Op, Value
from .types import TensorType, element_dtype


def is_tensor(value: Value) -> bool:
    return isinstance(value.type, TensorType)


def is_float(value: Value) -> bool:
    dtype = element_dtype(value.type)
    return dtype is not None and dtype.is_float


def has_static_shape(value: Value | None) -> bool:
    return value is not None and value.known_shape is not None and is_static(value.shape)


def is_parameter(op: Op, role: str) -> bool:
    """Whether an operand configures the op, as shapes and axes do, rather than being its data."""
    return role in op.kind.parameter_roles


def is_adapter(op: Op) -> bool:
    """Whether its result is its operand in another type or shape."""
    return op.has(Trait.CONVERTS) or op.has(Trait.RESHAPES)


def is_bridge(op: Op) -> bool:
    """Whether its result is its operand in another type, shape or order."""
    return is_adapter(op) or op.has(Trait.PERMUTES)


def is_quantizer(op: Op) -> bool:
    """Whether it converts by a scale and a zero point, which it is given or finds."""
    return op.has(Trait.QUANTIZES) or op.code == "DynamicQuantizeLinear"


def is_square(op: Op) -> bool:
    """Whether it is x * x or x ^ 2."""
    if op.code == "Pow":
        return bool(op.operands[1].scalar == 2)
    return op.code == "Mul" and op.operands[0] is op.operands[1]


def term_count(op: Op) -> Dim | None:
    """How many terms each of its sums has. None if it has no sums, or their length is not known."""
    try:
        return op.definition.terms(op) if op.definition.terms else None
    except (Declined, IndexError):
        return None
