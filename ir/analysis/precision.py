"""The precision in which each float type will really be computed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

from ..dtypes import DOUBLE, FLOAT, FLOAT16, DType
from ..graph import Op
from ..types import element_dtype


class Arithmetic(Protocol):
    """What a backend's handler says of its floats."""

    @property
    def half_precision(self) -> bool: ...

    @property
    def mixed_precision(self) -> bool: ...


@dataclass(frozen=True)
class Precision:
    """A type in `halved` is computed as float16, by the backend or once the model is narrowed.

    It is still float32 to a runtime that checks the model, so a form for it has to be right in both.
    """

    halved: frozenset[DType] = frozenset()
    mixed: bool = True  # whether a float16 model may keep some ops in float32

    @classmethod
    def of(cls, handler: Arithmetic | None) -> Precision:
        if handler is None:
            return cls()
        return cls(frozenset({FLOAT, DOUBLE} if handler.half_precision else ()), handler.mixed_precision)

    def before_narrowing(self) -> Precision:
        return replace(self, halved=self.halved | {FLOAT})

    def __call__(self, dtype: DType) -> DType:
        return FLOAT16 if dtype in self.halved else dtype

    @property
    def widens(self) -> bool:
        """Whether an op can escape half precision by a Cast to float32."""
        return self.mixed and FLOAT not in self.halved


def may_use_double(op: Op) -> bool:
    inside = (value for each in op.walk() for value in (*each.operands, *each.results))
    asked = DOUBLE in (op.attr("stash_type"), op.attr("softmax_precision"))
    return (
        asked or op.kind.function is not None or any(element_dtype(value.type) is DOUBLE for value in inside)
    )
