"""One form in which a backend takes an op: a row of a target file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxlower.ir import Declined, DType, Formal, Op, TensorType, Trait, Value, type_string

from ..legality import is_parameter, roles
from ..refusals import Cause, Limit, Refusal, Span, dtype_refusal, spell, within
from ..routing import CompileClass
from .conditions import CONDITIONS
from .predicates import Denial, Scene, setting


@dataclass(frozen=True, slots=True)
class Form:
    dtypes: frozenset[DType] = frozenset()
    roles: Mapping[str, frozenset[DType]] = field(default_factory=dict)
    constant: frozenset[str] = frozenset()
    constant_rank: int | None = None
    flat: frozenset[str] = frozenset()
    ranks: Mapping[str, Span] = field(default_factory=dict)
    sizes: Mapping[str, Mapping[int, Span]] = field(default_factory=dict)
    attributes: Mapping[str, Limit] = field(default_factory=dict)
    opsets: Span | None = None
    conditions: tuple[str, ...] = ()
    compile_class: CompileClass | None = None
    cost: float = 1.0
    operands: Span | None = None  # how many are present
    results: Span | None = None
    lengths: Mapping[str, Span] = field(default_factory=dict)  # of attributes and parameters that are lists
    unless: tuple[Denial, ...] = ()
    any_layout: bool = False  # an op that fits it is free of the target's layout

    def allowed(self, formal: Formal) -> frozenset[DType]:
        """The dtypes for a role. One that the schema fixes needs no mention in the file."""
        if formal.role in self.roles:
            return self.roles[formal.role]
        if only := formal.only_dtype:
            return frozenset({only})
        if not formal.allowed:
            return self.dtypes
        return frozenset(each for each in self.dtypes if type_string(each) in formal.allowed)

    def refusals(self, op: Op, scene: Scene) -> Iterator[Refusal]:
        opset, is_constant = scene.around.dialect.opset, scene.is_constant
        formals = {each.role: each for each in (*op.kind.operands, *op.kind.results)}
        if self.opsets and not self.opsets[0] <= opset <= self.opsets[1]:
            yield Refusal(
                Cause.OPSET, f"{op.kind.type} is taken only in opsets {spell(self.opsets)}", limit=self.opsets
            )
        for role, value in roles(op):
            constant = is_constant(value)
            if role in self.constant and not constant:
                yield Refusal(Cause.FORM, f"{role} has to be a constant", role=role)
            if is_parameter(op, role) and role not in self.roles:
                continue
            allowed = self.allowed(formals.get(role) or Formal(role, role, frozenset(), False, False))
            if not isinstance(value.type, TensorType) or value.dtype not in allowed:
                yield dtype_refusal(op, role, value, sorted(allowed))
            if (shape := value.known_shape) is None:
                continue
            if constant and self.constant_rank not in (None, len(shape)):
                yield Refusal(
                    Cause.LAYOUT,
                    f"the constant {role} has to have rank {self.constant_rank}",
                    role=role,
                    limit=frozenset({self.constant_rank}),
                )
            if role in self.flat and len(shape) != 1:
                yield Refusal(Cause.FORM, f"{role} has to be a flat buffer", role=role, limit=(1, 1))
            if role in self.ranks and not within(len(shape), self.ranks[role]):
                yield Refusal(
                    Cause.LAYOUT,
                    f"{role} has to have rank {spell(self.ranks[role])}",
                    role=role,
                    limit=self.ranks[role],
                )
            for axis, span in self.sizes.get(role, {}).items():
                size = shape[axis] if -len(shape) <= axis < len(shape) else None
                if isinstance(size, int) and not within(size, span):
                    yield Refusal(
                        Cause.FORM,
                        f"axis {axis} of {role} is {size}, not {spell(span)}",
                        role=role,
                        axis=axis % len(shape),
                        limit=span,
                    )
        try:
            yield from self._setting_refusals(op, is_constant)
        except Declined as unknown:
            yield Refusal(Cause.FORM, unknown.reason)
        for denial in self.unless:
            yield from denial.refusals(op, scene)

    def _setting_refusals(self, op: Op, is_constant: Callable[[Value], bool]) -> Iterator[Refusal]:
        for name, span, count in (
            ("operands", self.operands, len(op.operands)),
            ("results", self.results, len(op.results)),
        ):
            if span and not within(count, span):
                yield Refusal(
                    Cause.FORM, f"it has {count} {name}, not {spell(span)}", attribute=name, limit=span
                )
        for name, span in self.lengths.items():
            if not within(count := len(setting(op, name)), span):
                yield Refusal(
                    Cause.FORM, f"{name} has {count} entries, not {spell(span)}", attribute=name, limit=span
                )
        for name, limit in self.attributes.items():
            if wrong := [item for item in setting(op, name) if not _is_allowed(op, name, item, limit)]:
                # An axis is mended by choosing another layout.
                cause = Cause.LAYOUT if name in ("axis", "axes") else Cause.FORM
                yield Refusal(
                    cause, f"{name} has {wrong[0]}, but has to be {spell(limit)}", attribute=name, limit=limit
                )
        for name in self.conditions:
            condition = CONDITIONS[name]
            if not condition.holds(op, is_constant):
                yield Refusal(condition.cause, condition.message)


def _is_allowed(op: Op, name: str, item: Any, limit: Limit) -> bool:
    """A limit may count axes from the end."""
    from_the_end = (
        name in ("axis", "axes") and not op.has(Trait.ADDS_AXES) and -math.inf < min(limit, default=0) < 0
    )
    return within(item, limit) or (from_the_end and within(item - op.input.rank, limit))
