"""The clauses that could explain why a backend fails on some instances of an operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..backend import Clause, Measure, roles
from ..ir import Declined, DType, Op, Trait, attribute_names
from .probes import Probe

# Each clause has a price, which is lower the more often real backends have such a limit. The prices
# only rank explanations that fit alike: 1 is for the commonest kind, and two common clauses cost more than a rare one.
Priced = Iterator[tuple[Clause, float]]
_MAX_CHOICES = 8  # an attribute with more values is free text or a measure, and no mode


def values(probe: Probe, subject: Measure) -> tuple[Any, ...]:
    if subject not in probe.measured:
        try:
            probe.measured[subject] = subject.of(probe.op, probe.scene)
        except (Declined, IndexError, TypeError):
            probe.measured[subject] = ()
    return probe.measured[subject]


def vocabulary(pool: Sequence[Probe]) -> dict[Clause, float]:
    found: dict[Clause, float] = {}
    for clause, price in (*_of_roles(pool), *_of_settings(pool), *_of_the_op(pool)):
        found.setdefault(clause, price)
    return found


def _seen(pool: Sequence[Probe], subject: Measure) -> list[Any]:
    items = {item for probe in pool for item in values(probe, subject) if isinstance(item, int | float | str)}
    return sorted(items, key=lambda item: (isinstance(item, str), item))


def _thresholds(subject: Measure, seen: Sequence[Any], price: float) -> Priced:
    for position, item in enumerate(seen[:_MAX_CHOICES]):
        if position:
            yield Clause(subject, "<", item), price + 0.1
        if item != seen[-1]:
            yield Clause(subject, ">", item), price


def _of_roles(pool: Sequence[Probe]) -> Priced:
    operands = dict.fromkeys(each.role for probe in pool for each in probe.op.kind.operands)
    data = dict.fromkeys(role for probe in pool for role, value in roles(probe.op) if value in probe.data)
    first = pool[0].op.kind.result(0).role
    for place, role in enumerate(data):
        dtypes = _seen(pool, subject := Measure(role, "dtype"))
        yield from (
            (Clause(subject, "==", DType(each)), 1.0 + 0.01 * place) for each in dtypes if len(dtypes) > 1
        )
        if role not in operands and role != first:
            continue
        later = 0.02 * place + 0.3 * (role in operands and place > 1)
        ranks = _seen(pool, subject := Measure(role, "rank"))
        yield from _thresholds(subject, ranks, 1.1 + later)
        for rank in ranks[1:-1]:
            yield Clause(subject, "!=", rank), 1.25 + later
            yield Clause(subject, "==", rank), 1.5 + later
        if role in operands:
            yield from (
                (Clause(Measure(role, "state"), "==", word), 1.0)
                for word in ("constant", "variable", "absent", "given")
            )
        if role == "indices":
            yield Clause(Measure(role, "min"), "<", 0), 1.2
        if place < 2 and role in operands:
            yield Clause(Measure(role, "shape", 0), ">", 1), 1.5 + later
            for axis in (0, 1, -1):
                yield Clause(Measure(role, "shape", axis), "==", 1), 2.1 + later
                yield Clause(Measure(role, "shape", axis), ">", 1), 2.1 + later
            yield Clause(Measure(role, "size"), "==", 1), 1.8 + later
            yield Clause(Measure(role, "size"), ">", 1), 1.6 + later


def _of_settings(pool: Sequence[Probe]) -> Priced:
    kind, definition = pool[0].op.kind, pool[0].op.definition
    defaults = {name: item for probe in pool for name, item in probe.op.kind.defaults.items()} | dict(
        definition.neutral
    )
    computed_with = {each.name for each in definition.parameters if each.is_data}
    for name in sorted(attribute_names(kind.code) - computed_with):
        subject = Measure(name)
        seen, lengths = _seen(pool, subject), _seen(pool, Measure(name, "length"))
        yield Clause(Measure(name, "spelling"), "==", "omitted"), 1.35
        if name not in defaults:
            yield Clause(Measure(name, "spelling"), "==", "written"), 1.22
        if name in ("axis", "axes"):
            yield from _of_axes(name)
        elif any(isinstance(item, str) for item in seen):
            yield from _of_choices(subject, seen, defaults.get(name))
        elif seen and (name in kind.slots or len(seen) > 3 * _MAX_CHOICES) and name not in ("pads", "steps"):
            yield from ((Clause(subject, test, item), 1.6) for test, item in (("<", 0), ("==", 0), (">", 1)))
        elif seen:
            yield from _of_numbers(subject, seen, defaults.get(name))
        if name == "perm":
            yield from _of_permutations(name)
        if lengths and lengths[-1] > 1:
            yield from _thresholds(Measure(name, "length"), lengths, 1.4)
            yield Clause(Measure(name, "length"), "==", 1), 1.4


def _of_axes(name: str) -> Priced:
    yield Clause(Measure(name, "spelling"), "==", "negative"), 1.4
    yield from ((Clause(Measure(name), test, axis), 1.2) for axis in (-1, 0, 1) for test in ("!=", "=="))
    yield from ((Clause(Measure(name), test, axis), 1.7) for axis in (2, -2) for test in ("==", "<"))


def _of_permutations(name: str) -> Priced:
    yield from ((Clause(Measure(name, "entry", n), "!=", n), 1.3) for n in (0, 1))
    yield from ((Clause(Measure(name, "entry", n), "==", m), 1.7) for n in (1, 2, 3) for m in (1, 2, 3))


def _of_choices(subject: Measure, seen: Sequence[Any], default: object) -> Priced:
    if len(seen) <= _MAX_CHOICES and all(str(item).isidentifier() for item in seen):
        for item in seen:
            for test in ("!=", "=="):
                yield Clause(subject, test, item), 1.0 if (test == "!=") == (item == default) else 1.25


def _of_numbers(subject: Measure, seen: Sequence[Any], default: object) -> Priced:
    if isinstance(default, int | float):
        yield Clause(subject, "!=", default), 1.0
        yield Clause(subject, "==", default), 1.2
    if all(isinstance(item, int) for item in seen):
        if seen[0] < 0:
            yield Clause(subject, "<", 0), 1.1
            yield Clause(subject, ">", 0), 1.15
        yield from _thresholds(subject, [item for item in seen if item >= 0], 1.3)


def _of_the_op(pool: Sequence[Probe]) -> Priced:
    op, names = pool[0].op, attribute_names(pool[0].op.code)
    variadic = op.kind.standard and op.kind.operand_counts[-1] > len(op.kind.operands)
    for name in ("operands", "results")[not variadic :]:
        yield from _thresholds(Measure(name), _seen(pool, Measure(name)), 1.05)
    if "." not in op.code:
        for version in sorted({probe.op.kind.version for probe in pool})[1:]:
            yield Clause(Measure("opset"), ">", version - 1), 1.3
            yield Clause(Measure("opset"), "<", version), 1.45
    if (
        op.definition.coupled_axes
        and not op.has(Trait.ELEMENTWISE)
        and "axis" not in names
        and not op.has(Trait.REDUCES)
    ):
        yield from ((Clause(Measure("works_on"), "==", axis), 1.4) for axis in (0, 1, -1))
    yield from ((Clause(Measure(name, "condition"), "==", False), 1.3) for name in _conditions(op, names))


def _conditions(op: Op, names: set[str]) -> Iterator[str]:
    if op.has(Trait.BROADCASTS):
        yield from ("no_broadcasting", "equal_ranks", "full_first_operand", "one_full_operand")
    if op.code.startswith("MatMul"):
        yield from ("equal_ranks", "equal_batches")
    if "pads" in names:
        yield "symmetric_pads"
    if "group" in names:
        yield "dense_or_depthwise"
    if op.code == "Resize":
        yield from ("keeps_batch_and_channels", "never_shrinks", "whole_factors")
    if op.code.endswith("Elements"):
        yield "full_indices"
    if op.code == "Einsum":
        yield "simple_equation"
    if op.has(Trait.REARRANGES) or op.code in ("Resize", "Pad"):
        yield "changes_shape"
    yield "distinct_operands"
