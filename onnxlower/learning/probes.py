"""Models of one op that ask a backend about one form."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any

import numpy as np

from ..backend import Layout, Scene, activation_bits, roles
from ..ir import (
    BOOL,
    Declined,
    Dialect,
    DType,
    InputError,
    Op,
    Trait,
    Value,
    has_static_shape,
    is_parameter,
    static,
)
from ..testing.cases import Case
from ..testing.instances import CaseBuilder, Style, dialect_with, opsets_of

# Draws in all, and in a row without a new probe: by then an operator's forms are used up.
_MAX_DRAWS, _MAX_MISSES = 1500, 80
# Elements of a tensor in a probe, and in one that tests sizes. A simulator runs them in a moment, and in seconds.
_MAX_ELEMENTS, _MAX_STRETCHED = 20_000, 3_000_000
# As in real models, about half of the later operands are constants, and the first seldom is.
_CONSTANT_SHARE, _FIRST_CONSTANT_SHARE = 0.55, 0.15
_ROOMY_SHARE = 0.6  # of probes with sizes beyond one SIMD vector


@dataclass(frozen=True)
class ProbeSpace:
    """What the backend takes of any op, so that no probe is spent on the rest."""

    opsets: tuple[int, int]
    layout: Layout
    dtypes: Collection[DType]
    orders_ties: bool = True  # else only the values of a TopK are looked at


@dataclass(eq=False)
class Probe:
    """It is also the surroundings of its op."""

    case: Case
    measured: dict[Any, tuple[Any, ...]] = field(default_factory=dict)

    @cached_property
    def op(self) -> Op:
        return self.case.module.graph.ops[-1]

    @property
    def dialect(self) -> Dialect:
        return self.case.module.dialect

    @property
    def activation_bits(self) -> frozenset[int]:
        return activation_bits(self.case.module.graph)

    @property
    def scene(self) -> Scene:
        return Scene(self, lambda value: value.tensor is not None)

    def producer(self, value: Value) -> Op | None:
        return None

    def is_read(self, value: Value) -> bool:
        return value in self.case.module.graph.outputs

    def within(self, bounds: ProbeSpace) -> Probe:
        """With only the results that the backend can be asked for."""
        if bounds.orders_ties or self.op.code != "TopK":
            return self
        module = self.case.module
        graph = replace(module.graph, outputs=module.graph.outputs[:1], ports=module.graph.ports[:1])
        return Probe(Case(module.with_graph(graph), self.case.feeds))

    def array(self, value: Value) -> Any:
        return value.tensor.array() if value.tensor else self.case.feeds[0].get(value.name)

    def bounds(self, value: Value) -> tuple[float, float]:
        array = self.array(value)
        return (
            (-math.inf, math.inf)
            if array is None or not array.size
            else (array.min().item(), array.max().item())
        )

    @property
    def data(self) -> list[Value]:
        """The operands and results that are not parameters."""
        return [value for role, value in roles(self.op) if not is_parameter(self.op, role)]

    def fits(self, bounds: ProbeSpace, at_any_size: bool = False) -> bool:
        op, graph = self.op, self.case.module.graph
        values = [*op.operands, *op.results]
        if len(graph.ops) != 1 or not graph.inputs or not all(map(has_static_shape, values)):
            return False
        parameters = [value for value in op.operands if value not in self.data]
        shaping = filter(None, map(op.optional, op.kind.shaping_slots))
        return all(value.tensor for value in (*parameters, *shaping)) and all(
            0 < math.prod(static(value.shape)) <= (_MAX_STRETCHED if at_any_size else _MAX_ELEMENTS)
            and (
                value.tensor or (value.dtype in bounds.dtypes and not bounds.layout.refusal("", value.shape))
            )
            and value.rank <= bounds.layout.ranks[1]
            for value in self.data
        )

    def rebuilt(
        self,
        sizes: Mapping[int, int] | None = None,
        /,
        *,
        toggled: Value | None = None,
        dropped: Value | None = None,
        **attrs: Any,
    ) -> Probe | None:
        """The op with each size in `sizes` replaced by another, and with these `attrs`, of which None omits one.

        The `toggled` operand is a constant if it was none, and the other way round.
        """
        b, op, data = CaseBuilder(self.dialect, Random(0), Style()), self.op, self.data
        made: dict[Value, Value] = {}
        for value in op.operands:
            if (array := self.array(value)) is None:
                return None
            shape = [(sizes or {}).get(size, size) if value in data else size for size in array.shape]
            if math.prod(shape) > _MAX_STRETCHED:
                return None
            if list(array.shape) != shape:
                array = np.asarray(np.random.default_rng(0).choice(array.ravel()[:4096], shape))
            if value is not dropped and value not in made:
                made[value] = (
                    b.constant(array) if bool(value.tensor) != (value is toggled) else b.captured(array)
                )
        try:
            results = b.like(op, *(value and made.get(value) for value in op.inputs), **attrs)
        except (Declined, InputError):
            return None
        fits = all(
            has_static_shape(each) and math.prod(static(each.shape)) <= _MAX_STRETCHED for each in results
        )
        read = [new for old, new in zip(op.results, results, strict=False) if self.is_read(old)]
        return Probe(b.case(read)) if fits else None


class _Builder(CaseBuilder):
    def instance_of(self, code: str) -> Any:
        """Floats that half precision holds, so that a backend's own rounding breaks no tie."""
        instance = super().instance_of(code)
        operands = (
            each.astype(np.float16).astype(each.dtype)
            if isinstance(each, np.ndarray) and each.dtype.kind == "f"
            else each
            for each in instance.operands
        )
        return replace(instance, operands=tuple(operands))


def versions(code: str, span: tuple[int, int]) -> list[list[int]]:
    """For each version of an operator that the span has, its opsets there."""
    if "." in code:
        return opsets_of(code)
    return [
        kept for group in opsets_of(code) if (kept := [each for each in group if span[0] <= each <= span[1]])
    ]


def drawn(code: str, bounds: ProbeSpace, dtypes: Mapping[str, DType], seed: str = "") -> Iterator[Probe]:
    """The same ones each time, so that a journal can answer for them."""
    domain, groups = code.rpartition(".")[0], versions(code, bounds.opsets)
    last = 0
    for number in range(_MAX_DRAWS if groups else 0):
        if number - last > _MAX_MISSES:
            return
        rng = Random(f"{code} {dict(dtypes)} {seed} {number}")
        dialect = dialect_with(domain, rng.choice(rng.choice(groups)))
        if domain:
            dialect = dialect.with_opsets({"": min(max(21, bounds.opsets[0]), bounds.opsets[1])})
        kind = dialect.kind(code.rpartition(".")[2], domain)
        tests_floats = Trait.UNARY in kind.definition.traits and kind.result(0).only_dtype is BOOL
        style = Style(
            constants=_CONSTANT_SHARE,
            first_constant=_FIRST_CONSTANT_SHARE,
            roomy=rng.random() < _ROOMY_SHARE,
            special=tests_floats,
            dtypes=dtypes,
        )
        b = _Builder(dialect, rng, style)
        try:
            probe = Probe(b.case(b.applied(code, b.instance_of(code))))
        except (Declined, InputError, ValueError):
            # this version lacks the type, or the draw insists on another
            continue
        if probe.case.module.graph.ops and probe.fits(bounds):
            last = number
            yield probe.within(bounds)
