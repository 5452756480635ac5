"""Sees which of an op's settings a rule reads, so that forgetting one is not a way to be wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from onnxlower.ir import Attributes, Op, Value, is_default


def settings_in_use(op: Op) -> set[str]:
    """The attributes that are not at their default, and the optional operands that are present."""
    kind = op.kind
    found = {name for name in op.attrs if not is_default(op, name)}
    for slot in range(kind.operand_counts.start, len(op.inputs)):
        if op.inputs[slot] is not None and (formal := kind.operand(slot)).optional:
            found.add(formal.role)
    return found.difference(op.definition.told_by_types) if found else found


class _Operands(list[Any]):
    """A list that reports which of its items are looked at."""

    def __init__(self, watched: Watched, slots: Sequence[int]) -> None:
        super().__init__(watched.plain.inputs[slot] for slot in slots)
        self.watched, self.slots = watched, slots

    def __getitem__(self, index: Any) -> Any:
        for slot in self.slots[index] if isinstance(index, slice) else [self.slots[index]]:
            self.watched.optional(slot)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self[:]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and self[:] == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> list[Any]:
        return [*self, *other]


class Watched(Op):
    """The same op, which crosses each setting off `unread` as it is asked for."""

    __slots__ = ("plain", "unread")
    plain: Op
    unread: set[str]

    def __init__(self, op: Op, unread: set[str]) -> None:
        put = object.__setattr__  # an op is frozen
        put(self, "kind", op.kind)
        put(self, "outputs", op.outputs)
        put(self, "plain", op)
        put(self, "unread", unread)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    @property
    def attrs(self) -> Attributes:
        """Whoever takes them all, as `b.like` does, passes them all on."""
        self.unread.difference_update(self.plain.attrs)
        return self.plain.attrs

    @property
    def inputs(self) -> Any:
        return _Operands(self, range(len(self.plain.inputs)))

    @property
    def operands(self) -> list[Value]:
        return _Operands(self, [slot for slot, value in enumerate(self.plain.inputs) if value is not None])

    @property
    def input(self) -> Value:
        return self.plain.input

    def optional(self, slot: int) -> Value | None:
        self.unread.discard(self.kind.operand(slot).role)
        return self.plain.optional(slot)

    def attr(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return self.plain.attr(name, default)
