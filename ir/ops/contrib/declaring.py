"""What the definitions of these operators share."""

from __future__ import annotations

from typing import Any

from ...definition import Trait, define
from ...drawing import Draw
from ...dtypes import FLOAT
from ...errors import expect
from ...graph import Op, Value

_VARIABLES = {"T": "float32 float16", "Q": "uint8 int8", "W": "uint8 int8"}
WINDOW = {
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), list[int]),
    "auto_pad": "NOTSET",
}


def contrib(names: str, signature: str, *traits: Trait, domain: str = "com.microsoft", **parts: Any) -> None:
    """In a signature, T is a float, and Q and W are bytes."""
    codes = " ".join(f"{domain}.{name}" for name in names.split())
    variables = _VARIABLES | parts.pop("variables", {})
    define(codes, *traits, signature=signature, variables=variables, version=1, **parts)


def operand(op: Op, slot: int) -> Value:
    """One that has to be there. `Op.operands` would skip those that are left out before it."""
    value = op.optional(slot)
    expect(value, f"its operand {slot} is missing")
    assert value is not None
    return value


def in_float32(d: Draw) -> None:
    """The only type for which the CPU provider has every kernel."""
    d.dtypes["T"] = FLOAT
