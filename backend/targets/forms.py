"""One form in which a backend takes an op: a row of a target file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxlower.ir import DType, Formal, Op, is_parameter, is_tensor

from ..legality import roles
from ..refusals import Cause, Limit, Refusal, dtype_refusal, spell
from ..routing import CompileClass
from .conditions import CONDITIONS
from .predicates import EVERY_CONSTANT, OUTSIDE, Clause, Denial, Measure, Scene


@dataclass(frozen=True, slots=True)
class Form:
    """The dtypes that it takes, less the ops that one of `unless` denies."""

    dtypes: frozenset[DType] = frozenset()
    roles: Mapping[str, frozenset[DType]] = field(default_factory=dict)
    unless: tuple[Denial, ...] = ()
    flat: frozenset[str] = frozenset()  # the roles that are flat buffers
    compile_class: CompileClass | None = None
    any_layout: bool = False  # an op that fits it is free of the target's layout

    def allowed(self, formal: Formal) -> frozenset[DType]:
        """The dtypes for a role. One that the schema fixes needs no mention in the file."""
        if formal.role in self.roles:
            return self.roles[formal.role]
        if only := formal.only_dtype:
            return frozenset({only})
        if not formal.allowed:
            return self.dtypes
        return self.dtypes & formal.dtypes

    def refusals(self, op: Op, scene: Scene) -> Iterator[Refusal]:
        formals = {each.role: each for each in (*op.kind.operands, *op.kind.results)}
        for role, value in roles(op):
            if role in self.roles or not is_parameter(op, role):
                allowed = self.allowed(formals.get(role) or Formal(role, role, frozenset(), False, False))
                if not is_tensor(value) or value.dtype not in allowed:
                    yield dtype_refusal(op, role, value, sorted(allowed))
        for denial in self.unless:
            yield from denial.refusals(op, scene)


def form_from(keys: Mapping[str, Any]) -> Form:
    """The form for the keys of a row. Those that state a limit become denials."""
    kept: dict[str, Any] = {name: item for name, item in keys.items() if name in Form.__dataclass_fields__}
    kept["unless"] = (*_limits_on_roles(keys), *_limits_on_settings(keys), *keys.get("unless", ()))
    return Form(**kept)


def _outside(measure: Measure, limit: Limit, demand: str, cause: Cause | None = None) -> Denial:
    return Denial((Clause(measure, OUTSIDE, limit),), demand=demand.replace("{}", spell(limit)), cause=cause)


def _limits_on_roles(keys: Mapping[str, Any]) -> Iterator[Denial]:
    for role in sorted(keys.get("constant", ())):
        yield Denial(
            (Clause(Measure(role, "state"), "==", "variable"),), demand=f"{role} has to be a constant"
        )
    if "constant_rank" in keys:
        rank = frozenset({keys["constant_rank"]})
        yield _outside(Measure(EVERY_CONSTANT, "rank"), rank, "each constant has to have rank {}")
    for role in sorted(keys.get("flat", ())):
        yield _outside(Measure(role, "rank"), (1, 1), f"{role} has to be a flat buffer", Cause.FORM)
    for role, span in keys.get("ranks", {}).items():
        yield _outside(Measure(role, "rank"), span, f"{role} has to have rank {{}}")
    for role, axes in keys.get("sizes", {}).items():
        for axis, span in axes.items():
            yield _outside(Measure(role, "shape", axis), span, f"axis {axis} of {role} has to be {{}}")


def _limits_on_settings(keys: Mapping[str, Any]) -> Iterator[Denial]:
    if "opsets" in keys:
        yield _outside(Measure("opset"), keys["opsets"], "it is taken only in opsets {}")
    for name in ("operands", "results"):
        if name in keys:
            yield _outside(Measure(name), keys[name], f"it has to have {{}} {name}")
    for name, span in keys.get("lengths", {}).items():
        yield _outside(Measure(name, "length"), span, f"{name} has to have {{}} entries")
    for name, limit in keys.get("attributes", {}).items():
        yield _outside(Measure(name), limit, f"{name} has to be {{}}")
    for name in keys.get("conditions", ()):
        yield Denial((Clause(Measure(name, "condition"), "==", False),), demand=CONDITIONS[name].message)
