"""The handler that a target file describes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from onnxlower.ir import DType, Formal, Op, TensorType, Trait, Value, every_version, is_parameter

from ..flat_gather import FLAT_GATHER
from ..handler import BackendHandler
from ..legality import Layout, Remembering, Surroundings, form_of, roles
from ..refusals import Cause, Refusal, spell
from ..routing import CompileClass, Traits
from .forms import Form
from .groups import Groups
from .predicates import Clause, Denial, Scene


@dataclass(frozen=True, slots=True)
class Route:
    """A way to run a model. It is closed by any of these traits, compile classes or ops."""

    closed_by: frozenset[str] = frozenset()
    closed_by_classes: frozenset[CompileClass] = frozenset()
    closed_by_ops: frozenset[str] = frozenset()


@cache
def formals_by_role(code: str) -> Mapping[str, Formal]:
    """Every role that a standard op has had, with the types of its newest schema."""
    return {each.role: each for kind in every_version(code) for each in (*kind.operands, *kind.results)}


@dataclass(eq=False)
class TableHandler(BackendHandler):
    """An op is legal if one of its forms fits it whole, which is how a limit spans operands."""

    name: str = "unnamed"
    description: str = ""
    checked: bool = False
    provenance: str = ""
    runtime: str = ""
    file: Path | None = None  # that it was read from
    layout: Layout = field(default_factory=Layout)
    opsets: tuple[int, int] = BackendHandler.opsets
    static_shapes: bool = False
    open_dimensions: bool = False
    has_fallback: bool = False
    mixed_precision: bool = True
    adapters: frozenset[str] = frozenset()
    folded_ops: frozenset[str] = frozenset()
    forms: Mapping[str, tuple[Form, ...]] = field(default_factory=dict)
    casts: Mapping[DType, frozenset[DType]] | None = None
    computed_as: Mapping[DType, DType] = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)  # factors on the estimate
    non_negative_indices: frozenset[str] = frozenset()
    compile_barriers: frozenset[str] = frozenset()
    cpu_stream_for_float64: bool = False
    adapts_scalars: bool = True
    adapts_shared_inputs: bool = True
    quantized_inputs: bool = True  # whether a DequantizeLinear may read an input of the model
    denials: Mapping[str, tuple[Denial, ...]] = field(default_factory=dict)  # whatever form fits
    warnings: Mapping[str, tuple[Denial, ...]] = field(default_factory=dict)
    empty_tensors: bool = False
    constant_outputs: bool = True
    bare_outputs: bool = True
    merges_directions: bool = False
    sparse_initializers: bool = False
    max_ir_version: int | None = None
    half_precision: bool = False
    groups: Groups | None = None
    route_table: Mapping[str, Route] = field(default_factory=dict)
    rules: Sequence[Any] = ()

    def _forms(self, code: str) -> tuple[Form, ...]:
        if code != FLAT_GATHER:
            return self.forms.get(code, ())
        return tuple(form for form in self.forms.get("Gather", ()) if "data" in form.flat)

    @cached_property
    def _role_dtypes(self) -> dict[tuple[str, str], frozenset[DType]]:
        return {}

    def is_dtype_supported(self, op: str, role: str, dtype: DType) -> bool:
        if (op, role) not in self._role_dtypes:
            self._role_dtypes[op, role] = self._dtypes_of(op, role)
        return dtype in self._role_dtypes[op, role]

    def _dtypes_of(self, op: str, role: str) -> frozenset[DType]:
        formals = formals_by_role(op)
        if formals and role not in formals and not role.startswith("input"):
            return frozenset()
        formal = formals.get(role) or Formal(role, role, frozenset(), False, False)
        return frozenset(dtype for form in self._forms(op) for dtype in form.allowed(formal))

    def is_cast_supported(self, source: DType, destination: DType) -> bool:
        if self.casts is None:
            return super().is_cast_supported(source, destination)
        return "Cast" in self.forms and destination in self.casts.get(source, ())

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        memo = around.memo if isinstance(around, Remembering) else {}

        def is_constant(value: Value) -> bool:
            return self.is_constant(value, around)

        form: tuple[Hashable, ...] = (self, around.dialect.opset, form_of(op, is_constant))
        code = op.kind.code
        if (clauses := memo.get((self, code))) is None:
            clauses = memo[self, code] = self._contextual(code)
        if clauses:
            form += (*(each.holds(op, Scene(around, is_constant)) for each in clauses),)
        found = memo.get(form)
        if found is None:
            found = memo[form] = tuple(dict.fromkeys(self._judge(op, around)))
        if ("Gather" if code == FLAT_GATHER else code) in self.non_negative_indices:
            if around.bounds(op.operands[1])[0] < 0:
                found += (
                    Refusal(
                        Cause.FORM,
                        "its indices are not proved to be 0 or more",
                        role="indices",
                        limit=(0, math.inf),
                    ),
                )
        if not self.quantized_inputs and code == "DequantizeLinear" and self._enters(op.input, around):
            found += (Refusal(Cause.FORM, "it reads integers that no QuantizeLinear made", role="x"),)
        if self.groups:
            found += tuple(self.groups.refusals(op, around))
        return (*found, *self._overflows(op, around)) if self.computed_as else found

    def _contextual(self, code: str) -> list[Clause]:
        denials = [
            *self.denials.get(code, ()),
            *(each for form in self.forms.get(code, ()) for each in form.unless),
        ]
        return [clause for each in denials for clause in each.contextual]

    def pitfalls(self, op: Op, around: Surroundings) -> Iterable[str]:
        scene = Scene(around, lambda value: self.is_constant(value, around))
        return (
            each.why or f"beware when {each}"
            for each in self.warnings.get(op.code, ())
            if each.holds(op, scene)
        )

    def _enters(self, value: Value, around: Surroundings) -> bool:
        while (op := around.producer(value)) and op.has(Trait.RESHAPES):
            value = op.input
        return op is None and value.tensor is None

    def _judge(self, op: Op, around: Surroundings) -> Iterator[Refusal]:
        constants = {value for value in op.operands if self.is_constant(value, around)}
        if op.code in self.folded_ops and op.input in constants and all(v.tensor for v in op.operands[1:]):
            return
        opset, scene = around.dialect.opset, Scene(around, constants.__contains__)
        forms = self._forms(op.code)
        free = any(form.any_layout and not list(form.refusals(op, scene)) for form in forms)
        if not free:
            yield from _of_the_nearest(forms, op, scene)
        for denial in self.denials.get(op.code, ()):
            yield from denial.refusals(op, scene)
        if op.code == "Cast" and forms:
            yield from self._cast_refusals(op)
        if opset and not self.opsets[0] <= opset <= self.opsets[1]:
            yield Refusal(
                Cause.OPSET, f"the model has opset {opset}, not {spell(self.opsets)}", limit=self.opsets
            )
        yield from (each for each in self._shapes(op, constants) if not (free and each.cause is Cause.LAYOUT))

    def _cast_refusals(self, op: Op) -> Iterator[Refusal]:
        if self.casts is None or op.input.type is None:
            return
        source, destination = op.input.dtype, op.output.dtype
        if not self.is_cast_supported(source, destination):
            allowed = self.casts.get(source, frozenset())
            listed = ", ".join(map(str, sorted(allowed))) or "nothing"
            message = f"Cast does not take {source} to {destination}, only to {listed}"
            yield Refusal(Cause.DTYPE, message, role="output", dtype=destination, limit=allowed)

    def _shapes(self, op: Op, constants: set[Value]) -> Iterator[Refusal]:
        for role, value in roles(op):
            if not is_parameter(op, role):
                yield from self.shape_refusals(role, value, value in constants)
            elif self.static_shapes and value not in constants and not self._holds_sizes(value):
                yield Refusal(Cause.FORM, f"{role} has to be a constant", role=role)

    def _holds_sizes(self, value: Value) -> bool:
        """Whether it is computed from shapes alone, which a backend with open dimensions follows."""
        return self.open_dimensions and value.content is not None and None not in value.content

    def _overflows(self, op: Op, around: Surroundings) -> Iterator[Refusal]:
        for role, value in roles(op):
            narrow = self.computed_as.get(value.dtype) if isinstance(value.type, TensorType) else None
            # A valid index is below the length of its axis.
            if narrow is None or is_parameter(op, role) or role == "indices":
                continue
            low, high = around.bounds(value)
            if low < narrow.exact_bounds[0] or high > narrow.exact_bounds[1]:
                message = f"{value.dtype} is computed as {narrow}, which {role} is not proved to fit"
                yield Refusal(Cause.DTYPE, message, role=role, dtype=value.dtype, limit=narrow.exact_bounds)

    def cost(self, op: Op) -> float:
        return super().cost(op) * self.costs.get(op.code, 1.0)

    def compile_class(self, op: Op) -> CompileClass:
        forms = self._forms(op.code)
        if not forms:
            return CompileClass.EAGER
        return forms[0].compile_class or super().compile_class(op)

    def is_compile_barrier(self, op: Op) -> bool:
        return op.code in self.compile_barriers

    def routes(self, traits: Traits) -> Mapping[str, bool]:
        return {
            name: not (
                any(getattr(traits, f"has_{trait}") for trait in route.closed_by)
                or route.closed_by_classes & traits.classes
                or route.closed_by_ops & traits.ops
            )
            for name, route in self.route_table.items()
        }

    def requires_cpu_stream(self, traits: Traits) -> bool:
        return self.cpu_stream_for_float64 and traits.has_float64

    def describe(self) -> Iterator[str]:
        rows: dict[int, tuple[Form, list[str]]] = {}
        for code, forms in self.forms.items():
            for form in forms:
                rows.setdefault(id(form), (form, []))[1].append(code)
        for form, codes in rows.values():
            yield ", ".join(codes)
            yield from (f"    {line}" for line in _describe(form))
        for code, denials in self.denials.items():
            yield from (
                f"{code} is denied when {each}" if each.clauses else f"{code} is denied" for each in denials
            )
        for source, destinations in (self.casts or {}).items():
            yield f"Cast from {source}: {_listed(destinations)}"
        if self.non_negative_indices:
            yield f"indices cannot be negative in {', '.join(sorted(self.non_negative_indices))}"
        for code, allowed in (self.groups or Groups()).steps.items():
            yield f"{code} between quantizers: {', '.join(sorted(' with '.join(map(str, each)) for each in allowed))}"
        if self.costs:
            yield f"costs: {', '.join(f'{code} {factor:g}' for code, factor in self.costs.items())}"
        for wide, narrow in self.computed_as.items():
            yield f"{wide} is computed as {narrow}, so its values have to be proved to fit"


# Of several forms, report the one that is nearest: a layout is easier to legalise than a dtype.
_WEIGHTS = dict.fromkeys(Cause, 3) | {Cause.LAYOUT: 1, Cause.DTYPE: 2}


def _of_the_nearest(forms: Sequence[Form], op: Op, scene: Scene) -> list[Refusal]:
    """Lowering aims at the forms that keep to the layout, where there are any."""
    aims = [form for form in forms if not form.any_layout] or forms
    verdicts = [list(form.refusals(op, scene)) for form in aims] or [[Refusal(Cause.OP)]]
    return min(verdicts, key=lambda found: sum(_WEIGHTS[each.cause] for each in found))


def _listed(dtypes: Iterable[DType]) -> str:
    return " ".join(map(str, sorted(dtypes))) or "none"


def _describe(form: Form) -> Iterator[str]:
    if form.dtypes:
        yield f"dtypes: {_listed(form.dtypes)}"
    yield from (f"{role}: {_listed(dtypes)}" for role, dtypes in form.roles.items())
    yield from (each.demand or f"unless {each}" for each in form.unless)
    if form.any_layout:
        yield "in any layout"
