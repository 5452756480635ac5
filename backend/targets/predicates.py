"""Forms of an op that a backend does not take, as a target file spells them: `X.rank > 4 and W is variable`."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxlower.ir import (
    Declined,
    DType,
    InputError,
    Op,
    Trait,
    Value,
    element_dtype,
    is_parameter,
    normal_axis,
    parameter,
    parameter_operand,
    product,
    reduced_axes,
    unknown_name,
)

from ..legality import Surroundings, roles
from ..refusals import Cause, Limit, Refusal, spell, within
from .conditions import CONDITIONS

# The test of the clauses that a form's keys stand for. Its item is what the form allows.
OUTSIDE = "outside"
EVERY_CONSTANT = "each constant"  # as the name of a role
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_CLAUSE = re.compile(
    r"not (?P<condition>\w+)|(?P<name>\w+)(?:\.(?P<part>\w+))?(?:\[(?P<axis>-?\d+)\])? *(?P<test>[=!]=|[<>]|is\b) *(?P<item>\S+)"
)
_OF_THE_OP = ("opset", "operands", "results", "works_on", "activation_bits")
_OF_A_ROLE = ("dtype", "rank", "shape", "size", "min", "max", "source")
_STATES = ("constant", "variable", "absent", "given")
_SPELLINGS = ("omitted", "written", "negative")
_USES = ("read", "unread")
_PART_OF_A_WORD = {
    word: part
    for part, words in (("state", _STATES), ("use", _USES), ("spelling", _SPELLINGS))
    for word in words
}
_ROLE_PARTS = (*_OF_A_ROLE, "state", "use")
_AXES = ("axis", "axes", "works_on")


class Scene(NamedTuple):
    around: Surroundings
    is_constant: Callable[[Value], bool]


class Measure(NamedTuple):
    """What a clause measures. It has several values where a role is variadic or an attribute is a list."""

    name: str
    # Of a role, one of `_ROLE_PARTS`. Of an attribute: "length", "entry" or "spelling".
    part: str = ""
    axis: int = 0

    def __str__(self) -> str:
        if self.part in ("", "state", "use", "spelling", "condition"):
            return self.name
        if self.part == "entry":
            return f"{self.name}[{self.axis}]"
        return f"{self.name}.shape[{self.axis}]" if self.part == "shape" else f"{self.name}.{self.part}"

    @property
    def is_contextual(self) -> bool:
        if self.part == "condition":
            return CONDITIONS[self.name].contextual
        return self.part in ("min", "max", "source", "use", "spelling") or self.name == "activation_bits"

    def of(self, op: Op, scene: Scene) -> tuple[Any, ...]:
        if self.part == "condition":
            return (CONDITIONS[self.name].holds(op, scene.is_constant),)
        if self.part in _ROLE_PARTS:
            values = self._values(op, scene)
            found = (item for value in values for item in self._of_value(value, scene) if item is not None)
            return ("absent",) if self.part == "state" and not values else tuple(found)
        if self.part == "spelling":
            return _spelling(op, self.name)
        items = _of_the_op(op, self.name, scene) if self.name in _OF_THE_OP else setting(op, self.name)
        if self.part == "entry":
            return items[self.axis :][:1] if -len(items) <= self.axis else ()
        return (len(items),) if self.part == "length" else items

    def _values(self, op: Op, scene: Scene) -> list[Value]:
        if self.name == EVERY_CONSTANT:
            return [v for role, v in roles(op) if scene.is_constant(v) and not is_parameter(op, role)]
        return [value for role, value in roles(op) if role == self.name]

    def _of_value(self, value: Value, scene: Scene) -> tuple[Any, ...]:
        shape = value.known_shape
        match self.part:
            case "state":
                return "given", "constant" if scene.is_constant(value) else "variable"
            case "use":
                return ("read" if scene.around.is_read(value) else "unread",)
            case "dtype":
                return (element_dtype(value.type),)
            case "min" | "max":
                return (scene.around.bounds(value)[self.part == "max"],)
            case "source":
                return (getattr(scene.around.producer(value), "code", "nothing"),)
        if shape is None or (self.part == "shape" and not -len(shape) <= self.axis < len(shape)):
            return ()
        size = (
            len(shape) if self.part == "rank" else product(shape) if self.part == "size" else shape[self.axis]
        )
        return (size if isinstance(size, int) else math.inf,)


def _of_the_op(op: Op, name: str, scene: Scene) -> tuple[int, ...]:
    if name == "activation_bits":
        return tuple(scene.around.activation_bits)
    if name == "works_on":
        return tuple(op.definition.coupled_axes(op)) if op.definition.coupled_axes else ()
    return (
        {"opset": scene.around.dialect.opset, "operands": len(op.operands), "results": len(op.results)}[name],
    )


def _spelling(op: Op, name: str) -> tuple[str, ...]:
    if name not in op.attrs and parameter_operand(op, name) is None:
        return ("omitted",) if name in op.kind.attribute_types or name in op.kind.slots else ()
    items = np.ravel(parameter(op, name)).tolist()
    negative = any(isinstance(each, int) and each < 0 for each in items)
    return ("written", "negative") if negative else ("written",)


class Clause(NamedTuple):
    """It holds if any of the subject's values passes the test."""

    subject: Measure
    test: str
    item: Any

    def __str__(self) -> str:
        if self.subject.part == "condition":
            return f"not {self.subject}"
        if self.test == OUTSIDE:
            return f"{self.subject} is not {spell(self.item)}"
        test = "is" if self.subject.part in ("state", "use", "spelling") else self.test
        return (
            f"{self.subject} {test} {np.float32(self.item) if isinstance(self.item, float) else self.item!s}"
        )

    def holds(self, op: Op, scene: Scene) -> bool:
        try:
            return self.passes(self.subject.of(op, scene), op)
        except (Declined, IndexError):
            return True  # what is not known may be so

    def passes(self, values: tuple[Any, ...], op: Op) -> bool:
        is_axis = self.subject.name in _AXES and not self.subject.part
        if self.test == OUTSIDE:
            return any(self._is_outside(each, op, is_axis) for each in values)
        item, test = self.item, _TESTS[self.test]
        if values and is_axis and isinstance(item, int) and item < 0:
            item += op.output.rank if op.has(Trait.ADDS_AXES) else op.input.rank
        return any(isinstance(each, str) == isinstance(item, str) and test(each, item) for each in values)

    def _is_outside(self, found: Any, op: Op, is_axis: bool) -> bool:
        """An open size is not. A limit may count axes from the end."""
        if found == math.inf and self.subject.part == "shape":
            return False
        from_the_end = is_axis and not op.has(Trait.ADDS_AXES) and -math.inf < min(self.item, default=0) < 0
        return not within(found, self.item) and not (
            from_the_end and within(found - op.input.rank, self.item)
        )

    def refusal(self, op: Op, message: str) -> Refusal:
        """What a rule could change so that the clause no longer holds."""
        (name, part, _), limit = self.subject, self._limit()
        if part == "condition":
            return Refusal(CONDITIONS[name].cause, message)
        if part == "dtype":
            return Refusal(Cause.DTYPE, message, role=name, dtype=self.item if self.test == "==" else None)
        if part == "rank":
            return Refusal(
                Cause.LAYOUT, message, role=name, limit=limit if self.test == OUTSIDE else self._ranks()
            )
        if part == "shape":
            return self._size_refusal(op, message)
        if part in _ROLE_PARTS:
            return Refusal(Cause.FORM, message, role=name, limit=limit if part == "min" else None)
        if name == "opset":
            return Refusal(Cause.OPSET, message, limit=limit)
        if part == "spelling":
            return Refusal(Cause.FORM, message, attribute=name)
        cause = Cause.LAYOUT if name in _AXES and not part else Cause.FORM
        return Refusal(cause, message, attribute="axis" if name == "works_on" else name, limit=limit)

    def _size_refusal(self, op: Op, message: str) -> Refusal:
        (name, _, axis), limit = self.subject, self._limit()
        rank = next((len(value.known_shape or ()) for role, value in roles(op) if role == name), 0)
        is_batch = axis == 0 and limit == (0, 1) and self.test != OUTSIDE
        return Refusal(
            Cause.LAYOUT if is_batch else Cause.FORM,
            message,
            role=name,
            axis=axis % max(rank, 1),
            limit=limit,
        )

    def _limit(self) -> Limit | None:
        if self.test == OUTSIDE:
            limit: Limit = self.item
            return limit
        if self.test == "!=":
            return frozenset({self.item})
        if self.test == "==" or isinstance(self.item, str):
            return None
        return (self.item, math.inf) if self.test == "<" else (0 if self.item >= 0 else -math.inf, self.item)

    def _ranks(self) -> Limit:
        """Of the ranks on either side of a denied one, backends are best at those near 4."""
        rank = self.item
        if self.test == "==":
            return (rank + 1, math.inf) if rank < 4 else (0, rank - 1)
        return (rank, rank) if self.test == "!=" else (rank, math.inf) if self.test == "<" else (0, rank)


@dataclass(frozen=True, slots=True)
class Denial:
    """An op is refused if all the clauses hold. With none, it always is. Every limit of a target file is one."""

    clauses: tuple[Clause, ...]
    why: str = ""
    demand: str = ""  # the same in the words of a form's key, as in "W has to be a constant"
    cause: Cause | None = None  # where the clauses do not tell what can legalise it

    def __str__(self) -> str:
        return " and ".join(map(str, self.clauses))

    def holds(self, op: Op, scene: Scene) -> bool:
        return all(each.holds(op, scene) for each in self.clauses)

    def refusals(self, op: Op, scene: Scene) -> list[Refusal]:
        if not self.holds(op, scene):
            return []
        message = self._message(op, scene)
        if self.why:
            message += f" ({self.why})"
        found = [each.refusal(op, message) for each in self.clauses] or [Refusal(Cause.OP, message)]
        return [replace(each, cause=self.cause or each.cause) for each in found]

    def _message(self, op: Op, scene: Scene) -> str:
        if not self.demand:
            return f"it is not taken when {self}" if self.clauses else "it is not taken"
        (clause,) = self.clauses
        if clause.test == OUTSIDE and self.demand.startswith(f"{clause.subject} has to be"):
            with suppress(Declined, IndexError):
                found = next(each for each in clause.subject.of(op, scene) if clause.passes((each,), op))
                return f"{clause.subject} has {found}, but has to be {spell(clause.item)}"
        return self.demand

    @property
    def contextual(self) -> list[Clause]:
        """The clauses that can differ between two ops of one form."""
        return [each for each in self.clauses if each.subject.is_contextual]


def parse_denial(
    text: str, known_roles: Collection[str] | None, attributes: Collection[str] | None, why: str = ""
) -> Denial:
    """Names are checked unless they are None, as they are for an op without a schema."""
    parts = re.split(r"\s+and\s+", text.strip()) if text.strip() else []
    return Denial(tuple(_clause(each, known_roles, attributes) for each in parts), why)


def _clause(text: str, known_roles: Collection[str] | None, attributes: Collection[str] | None) -> Clause:
    if not (found := _CLAUSE.fullmatch(text)):
        raise InputError(f"{text!r} is not a clause such as 'X.rank > 4', 'mode == cubic' or 'W is variable'")
    if name := found["condition"]:
        return Clause(Measure(_among("condition", name, CONDITIONS), "condition"), "==", False)
    name, test, word = found["name"], found["test"], found["item"]
    part, test = _part(found, text), "==" if test == "is" else test
    if part in _ROLE_PARTS:
        _among("role", name, known_roles)
    elif name not in _OF_THE_OP:
        _among("attribute", name, None if attributes is None else {*attributes, *_OF_THE_OP})
    item = DType.parse(word) if part == "dtype" else _literal(word)
    counts = name in _OF_THE_OP or part in ("rank", "shape", "size", "length", "min", "max") or test in "<>"
    if counts and (isinstance(item, str) or part == "dtype"):
        raise InputError(f"{text!r} has to compare with a number")
    return Clause(Measure(name, part, int(found["axis"] or 0)), test, item)


def _part(found: re.Match[str], text: str) -> str:
    part: str = found["part"] or ""
    if found["test"] == "is":
        part = _PART_OF_A_WORD[_among("state", found["item"], _PART_OF_A_WORD)]
    elif part:
        _among("property", part, (*_OF_A_ROLE, "length"))
    if found["axis"] and not part:
        return "entry"
    if (part == "shape") != bool(found["axis"]):
        raise InputError(f"in {text!r}, an axis goes with shape and only with it, as in X.shape[0]")
    return part


def _among(what: str, name: str, known: Collection[str] | None) -> str:
    if known is not None and name not in known:
        raise unknown_name(what, name, known)
    return name


def _literal(word: str) -> Any:
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    try:
        return float(np.float32(word))  # as attributes are
    except ValueError:
        return word.strip("'")


def setting(op: Op, name: str) -> tuple[Any, ...]:
    """Its items, with defaults filled in and axes counted from the front."""
    found = reduced_axes(op) if name == "axes" and op.has(Trait.REDUCES) else parameter(op, name)
    if found is None and name == "kernel_shape" and len(op.operands) > 1:
        found = op.operands[1].shape[2:]
    if found is None and name == "perm":
        found = tuple(range(op.input.rank))[::-1]
    items = () if found is None else found if isinstance(found, tuple) else (found,)
    if name in ("axis", "axes") and not op.has(Trait.ADDS_AXES):
        return tuple(normal_axis(axis, op.input.rank) for axis in items)
    return items
