"""What stands for a value of the original in the static model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from ..definition import DEFINITIONS, definition_of
from ..dims import static
from ..dtypes import DType
from ..errors import require
from ..graph import Op, Value
from ..payloads import Array
from ..shapes.sizes import Size

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Finite:
    """As a fill: any number that a zero cancels."""


FINITE_FILL = Finite()
Fill: TypeAlias = float | str | Value | Finite


@dataclass(frozen=True, eq=False)
class Padded:
    """A static tensor whose leading corner is the true one. Its padding is kept finite."""

    value: Value
    sizes: tuple[Size, ...]
    fills: Mapping[int, Fill] = field(default_factory=dict)  # what lies beyond the true size of an axis
    entries: Array | None = None  # the elements of a small tensor that follows from sizes
    source: tuple[Op, tuple[Padded | None, ...]] | None = None  # of a small one that may yet decide a size

    @staticmethod
    def whole(value: Value) -> Padded:
        return Padded(value, static(value.shape))

    @property
    def capacities(self) -> tuple[int, ...]:
        return static(self.value.shape)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def padded_axes(self) -> list[int]:
        return [
            axis
            for axis, pair in enumerate(zip(self.sizes, self.value.shape, strict=True))
            if pair[0] != pair[1]
        ]

    def holding(self, value: Value) -> Padded:
        """Another tensor of these sizes."""
        return Padded(value, self.sizes)

    def along(self, axis: int, size: Size, value: Value | None = None) -> Padded:
        """With another size on one axis, and the same fills on the others."""
        fills = {other: fill for other, fill in self.fills.items() if other != axis}
        return Padded(value or self.value, (*self.sizes[:axis], size, *self.sizes[axis + 1 :]), fills)


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence, or an optional: the first `length` of its items."""

    items: tuple[Held, ...]
    length: Size


Held: TypeAlias = Padded | Listed


def pads(codes: str, padded: int | None = None) -> Callable[[Rule], Rule]:
    """Make a function the `padding` of these operators' definitions. Only the first `padded` operands may be padded."""

    def register(rule: Rule) -> Rule:
        def checked(op: Op, builder: object, *operands: Held | None) -> Any:
            fixed = () if padded is None else operands[padded:]
            require(
                not any(isinstance(x, Padded) and x.padded_axes for x in fixed),
                "it has no rule for an operand that is padded",
            )
            return rule(op, builder, *operands)

        for code in codes.split():
            DEFINITIONS[code] = replace(definition_of(code), padding=checked)
        return rule

    return register
