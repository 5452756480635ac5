"""The installed onnxruntime's CPU provider, from its own kernel registry and from trying each form of op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from onnxlower.frontend import expand
from onnxlower.ir import (
    FLOAT,
    FLOAT16,
    Declined,
    DType,
    InputError,
    Module,
    Op,
    OpKind,
    Trait,
    element_dtype,
    standard_kind,
    type_string,
)

from ..handler import BackendHandler
from ..legality import Remembering, Surroundings, form_of
from ..refusals import Cause, Refusal
from ..runtime.execution import serialised
from ..runtime.executor import ExecutionError
from ..runtime.importing import newest_loaded_opset, onnxruntime
from ..runtime.onnxruntime import OnnxRuntime
from .trying import failure_of

_OPEN_END = 2**31 - 1


class Kernel(NamedTuple):
    first: int
    last: int
    types: Mapping[str, frozenset[str]]  # by type variable, or by role

    def implements(self, version: int) -> bool:
        """An open range matches only the version that it starts at."""
        return version == self.first if self.last == _OPEN_END else self.first <= version <= self.last

    def takes(self, variable: str, role: str, spelt: str) -> bool:
        allowed = self.types.get(variable) or self.types.get(role)
        return allowed is None or spelt in allowed


class RuntimeHandler(BackendHandler):
    name = "onnxruntime"
    description = "The CPU provider of the installed onnxruntime"
    checked = True
    sparse_initializers = True
    misreads_defaults = False
    fuses = False  # its own optimiser does, in any opset

    def __init__(self) -> None:
        runtime = onnxruntime()
        registry = runtime.capi._pybind_state
        self.provenance = (
            f"the kernel registry of onnxruntime {runtime.__version__}, and a trial of each form of op"
        )
        self.kernels: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
        for each in registry.get_all_opkernel_def():
            if each.provider == "CPUExecutionProvider":
                types = {name: frozenset(spelt) for name, spelt in each.type_constraints.items()}
                self.kernels[each.domain, each.op_name].append(
                    Kernel(each.version_range[0], each.version_range[1], types)
                )
        schemas = registry.get_all_operator_schema()
        self.known = {(each.domain, each.name) for each in schemas}
        self.opsets = (7, newest_loaded_opset())

    def _kernels(self, kind: OpKind) -> list[Kernel]:
        return [k for k in self.kernels.get((kind.domain, kind.type), ()) if k.implements(kind.version)]

    def is_dtype_supported(self, op: str, role: str, dtype: DType) -> bool:
        domain, _, op_type = op.rpartition(".")
        for kernel in self.kernels.get((domain, op_type), ()):
            kind = standard_kind(op_type, kernel.first, domain)
            if kind is None:
                continue
            for formal in (*kind.operands, *kind.results):
                if formal.role == role and type_string(dtype) in formal.allowed:
                    computed = {dtype, FLOAT if dtype is FLOAT16 else dtype}
                    if any(kernel.takes(formal.variable, role, str(type_string(d))) for d in computed):
                        return True
        return False

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        opset = around.dialect.opset
        if opset > self.opsets[1]:
            yield Refusal(
                Cause.OPSET, f"the model has opset {opset}; the runtime loads up to {self.opsets[1]}"
            )
        kind = op.kind
        if not kind.standard and kind.function is None:
            if (kind.domain, kind.type) not in self.known:
                yield Refusal(Cause.OP, "the runtime does not know the op")
        elif op.attr("layout") and op.has(Trait.RECURRENT):
            yield Refusal(Cause.FORM, attribute="layout", limit=(0, 0))
        elif kind.type != "Constant":
            if (refusal := self._without_kernel(op)) and not self._loads_expanded(op, around):
                yield refusal
            elif kind.standard and opset <= self.opsets[1]:
                yield from self._tried(op, around)

    def _tried(self, op: Op, around: Surroundings) -> Iterator[Refusal]:
        """A kernel may refuse what the registry promises. It does not say whether a dtype is at fault."""
        memo = around.memo if isinstance(around, Remembering) else {}
        form = (self.name, around.dialect.opset, form_of(op, lambda value: False))
        if form not in memo:
            memo[form] = failure_of(op, around.dialect)
        if memo[form]:
            message = f"the runtime fails on it: {memo[form]}"
            yield Refusal(Cause.FORM, message)
            first = op.optional(0)
            if first and (dtype := element_dtype(first.type)) not in (None, FLOAT):
                yield Refusal(Cause.DTYPE, message, role=op.kind.operand(0).role, dtype=dtype)

    def _without_kernel(self, op: Op) -> Refusal | None:
        kind, kernels = op.kind, self._kernels(op.kind)
        if not kernels:
            if self.kernels.get((kind.domain, kind.type)):
                return Refusal(Cause.OPSET, f"version {kind.version} of {kind.type} has no kernel")
            return Refusal(Cause.OP, "the op has no kernel")
        typed = [(kind.operand(slot), v.type) for slot, v in enumerate(op.inputs) if v]
        typed += [(kind.result(slot), v.type) for slot, v in enumerate(op.outputs) if v]
        given = [(formal, spelt) for formal, type_ in typed if (spelt := type_string(type_))]
        # The runtime computes float16 in float32 by itself where it has no float16 kernel.
        widened = [(formal, spelt.replace("tensor(float16)", "tensor(float)")) for formal, spelt in given]
        misses = [
            [
                (formal, spelt)
                for formal, spelt in each
                if not kernel.takes(formal.variable, formal.role, spelt)
            ]
            for each in (given, widened)
            for kernel in kernels
        ]
        if not (nearest := min(misses, key=len)):
            return None
        formal, spelt = nearest[0]
        allowed = {t for k in kernels for t in k.types.get(formal.variable) or k.types.get(formal.role) or ()}
        listed = ", ".join(sorted(map(_plain, allowed - {spelt})))
        message = f"{kind.type} does not take {_plain(spelt)} as {formal.role}; it takes {listed}"
        return Refusal(
            Cause.DTYPE,
            message,
            role=formal.role,
            dtype=DType.parse(spelt) if spelt.startswith("tensor(") else None,
        )

    def _loads_expanded(self, op: Op, around: Surroundings) -> bool:
        """The runtime expands a function that has no kernel, in the model's own opset."""
        kind = op.kind
        if kind.function is None and (kind.domain, kind.type) not in self.known:
            return False
        try:
            body, _ = expand(op, around.dialect)
        except (Declined, InputError):
            return kind.has_body and bool(op.attrs.graphs)  # its body is built around that graph
        inner = [each for top in body for g in top.attrs.graphs for each in g.walk()] + body
        current = [
            replace(each, kind=around.dialect.kind(each.kind.type, each.kind.domain, each.kind.overload))
            for each in inner
        ]
        schema: Any = kind.schema
        # It refuses a fixed body whose ops have changed since, but not one that is built for the node.
        fixed = schema is not None and not schema.has_context_dependent_function
        if fixed and any(old.kind is not new.kind for old, new in zip(inner, current, strict=True)):
            return False
        return not any(any(True for _ in self.refusals(each, around)) for each in current)

    def ask_backend(self, module: Module) -> list[str]:
        try:
            with serialised(module) as model:
                OnnxRuntime().open(model)
        except ExecutionError as error:
            return [str(error)]
        return []

    def describe(self) -> Iterator[str]:
        for (domain, op_type), kernels in sorted(self.kernels.items()):
            newest = [k for k in kernels if k.first == max(each.first for each in kernels)]
            yield f"{domain}.{op_type}".lstrip(".")
            for variable in sorted({name for kernel in newest for name in kernel.types}):
                spelt = {_plain(t) for kernel in newest for t in kernel.types.get(variable, ())}
                yield f"    {variable}: {' '.join(sorted(spelt))}"


def _plain(spelt: str) -> str:
    return str(DType.parse(spelt)) if spelt.startswith("tensor(") else spelt
