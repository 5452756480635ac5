"""What identifies an op, and what the standard says about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import onnx
from onnx.defs import OpSchema

from .definition import OPAQUE, OpDef, Trait, definition_of
from .dtypes import FLOAT, INT64, DType
from .errors import require_text
from .frozen import FrozenMap
from .types import ContainerType, OpaqueType, TensorType, Type

if TYPE_CHECKING:
    from .graph import Op, Value

# Before this opset, broadcasting and much else worked differently. A pass first upgrades such a model.
OLDEST_REWRITTEN_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()

_TENSOR_STRINGS = {each: f"tensor({each.name.lower()})" for each in DType}

_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: onnx.AttributeProto.INT,
    float: onnx.AttributeProto.FLOAT,
    str: onnx.AttributeProto.STRING,
    list[int]: onnx.AttributeProto.INTS,
    list[float]: onnx.AttributeProto.FLOATS,
    list[str]: onnx.AttributeProto.STRINGS,
}


class Formal(NamedTuple):
    """An operand or result in a schema. Those with the same `variable` have the same type."""

    role: str
    variable: str
    allowed: frozenset[str]
    required: bool
    uniform: bool  # False for a variadic whose members may differ in type
    optional: bool = False

    @property
    def dtypes(self) -> frozenset[DType]:
        """Of the tensors that it allows."""
        return _dtypes_among(self.allowed)

    @property
    def only_dtype(self) -> DType | None:
        """The element type, if the schema allows just one."""
        return next(iter(self.dtypes), None) if len(self.allowed) == 1 else None


@cache
def _dtypes_among(types: frozenset[str]) -> frozenset[DType]:
    return frozenset(dtype for dtype, spelt in _TENSOR_STRINGS.items() if spelt in types)


class Slot(NamedTuple):
    """Where a schema version takes a parameter as an operand."""

    position: int
    dtype: DType | None  # None: that of the first operand
    scalar: bool


@dataclass(frozen=True, eq=False)
class Function:
    """A model-local function. It has no types, so the frontend reads it anew for each call."""

    domain: str
    name: str
    overload: str
    serialised: bytes
    calls: frozenset[tuple[str, str, str]]  # the domain, type and overload of each of its nodes
    draws_random: bool

    def expanded(self, call: Op, dialect: Dialect) -> tuple[list[Op], list[Value | None]]:
        """The body, typed for one call, and its results."""
        raise NotImplementedError

    @property
    def key(self) -> tuple[str, str, str]:
        return self.domain, self.name, self.overload

    def proto(self) -> onnx.FunctionProto:
        return onnx.FunctionProto.FromString(self.serialised)


@dataclass(frozen=True, eq=False)
class OpKind:
    """Domain, type, overload and schema version. Rules look ops up by `code`."""

    domain: str
    type: str
    version: int
    code: str
    overload: str = ""
    standard: bool = False
    function: Function | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.standard:  # interned, so that kinds compare by identity
            return _interned, (self.domain, self.type, self.version, self.code)
        return super().__reduce_ex__(protocol)

    @property
    def schema(self) -> OpSchema | None:
        return _schema(self.domain, self.type, self.version) if self.standard else None

    @property
    def definition(self) -> OpDef:
        return definition_of(self.code)

    @cached_property
    def traits(self) -> frozenset[Trait]:
        return self.definition.traits

    @cached_property
    def deprecated(self) -> bool:
        return bool(self.schema and self.schema.deprecated)

    @cached_property
    def slots(self) -> Mapping[str, Slot]:
        """The parameters that this version takes as operands."""
        positions = {formal.role: position for position, formal in enumerate(self.operands)}
        return FrozenMap(
            {
                each.name: Slot(position, self._literal_dtype(position), each.scalar)
                for each in self.definition.parameters
                if (position := positions.get(each.role or each.name)) is not None
            }
        )

    def _literal_dtype(self, position: int) -> DType | None:
        formal = self.operands[position]
        if position and formal.variable == self.operands[0].variable:
            return None
        return formal.only_dtype or (INT64 if type_string(INT64) in formal.allowed else FLOAT)

    @cached_property
    def parameter_roles(self) -> frozenset[str]:
        """The operands that configure the op, as shapes and axes do, rather than being its data."""
        return frozenset(each.role or each.name for each in self.definition.parameters if not each.is_data)

    @cached_property
    def shaping_slots(self) -> tuple[int, ...]:
        """The operands whose values, not only their shapes, decide the shape of a result."""
        shaping = (each for each in self.definition.parameters if each.decides_shape and not each.is_data)
        roles = {*self.definition.shaped_by, *(each.role or each.name for each in shaping)}
        return tuple(slot for slot, formal in enumerate(self.operands) if formal.role in roles)

    @cached_property
    def lacked_values(self) -> frozenset[tuple[str, Any]]:
        """Attributes with a value that only other versions of the op have."""
        return frozenset(
            (name, item)
            for step in self.definition.steps
            for name, items in (step.adds if self.version < step.version else step.drops).items()
            for item in items
        )

    @cached_property
    def operand_counts(self) -> range:
        if self._signed:
            return range(sum(each.required for each in self.operands), 1 << 31)
        return range(self.schema.min_input, self.schema.max_input + 1) if self.schema else range(1 << 31)

    @cached_property
    def result_counts(self) -> range:
        return range(self.schema.min_output, self.schema.max_output + 1) if self.schema else range(1 << 31)

    @cached_property
    def required_attributes(self) -> tuple[str, ...]:
        if self._signed:  # an integer with no default is a size or a count
            return tuple(name for name, each in self.definition.attributes.items() if each is int)
        attributes = self.schema.attributes if self.schema else {}
        return tuple(name for name, each in attributes.items() if each.required)

    @cached_property
    def has_body(self) -> bool:
        """Whether the model or the standard defines the op by other ops."""
        schema: Any = self.schema
        return bool(
            self.function or (schema and (schema.has_function or schema.has_context_dependent_function))
        )

    @cached_property
    def operands(self) -> tuple[Formal, ...]:
        if self.function:
            names = self.function.proto().input
            return tuple(Formal(name, name, frozenset(), False, True) for name in names)
        return _formals(self.schema.inputs) if self.schema else self._declared(0, "input")

    @cached_property
    def results(self) -> tuple[Formal, ...]:
        if self.function:
            names = self.function.proto().output
            return tuple(Formal(name, name, frozenset(), False, True) for name in names)
        return _formals(self.schema.outputs) if self.schema else self._declared(1, "output")

    @property
    def _signed(self) -> bool:
        """Whether its definition stands in for a schema."""
        return not self.standard and self.function is None and bool(self.definition.signature)

    def _declared(self, side: int, word: str) -> tuple[Formal, ...]:
        """Roles outside the standard go by position."""
        definition, formals = self.definition, []
        for slot, spelt in enumerate(definition.signature.split("->")[side].split() if self._signed else ()):
            name, optional = spelt.rstrip("?"), spelt.endswith("?")
            allowed = frozenset(
                _TENSOR_STRINGS[DType.parse(n)] for n in definition.variables.get(name, name).split()
            )
            formals.append(Formal(f"{word}{slot}", name, allowed, not optional, True, optional))
        return tuple(formals)

    def operand(self, slot: int) -> Formal:
        if slot < len(self.operands):
            return self.operands[slot]
        if self._signed:
            # from a later release of the runtime, so no rule reads it
            return Formal(f"input{slot}", f"input{slot}", frozenset(), False, False, True)
        return _beyond(self.operands, slot, "input")

    def result(self, slot: int) -> Formal:
        return self.results[slot] if slot < len(self.results) else _beyond(self.results, slot, "output")

    @cached_property
    def attribute_types(self) -> Mapping[str, int]:
        if self._signed:
            declared = self.definition.attributes.items()
            return FrozenMap(
                {n: _ATTRIBUTE_TYPES[item if callable(item) else type(item)] for n, item in declared}
            )
        attributes = self.schema.attributes if self.schema else {}
        return FrozenMap({name: int(cast(int, each.type)) for name, each in attributes.items()})

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        declared = self.definition.attributes.items() if self._signed else ()
        found = {n: float(np.float32(v)) if type(v) is float else v for n, v in declared if not callable(v)}
        for name, each in (self.schema.attributes if self.schema else {}).items():
            if each.default_value.type:
                found[name] = _python(onnx.helper.get_attribute_value(each.default_value))
        return FrozenMap(found)


def _python(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_python, item))
    return item.decode() if isinstance(item, bytes) else item


def _formals(parameters: Iterable[Any]) -> tuple[Formal, ...]:
    single, optional = OpSchema.FormalParameterOption.Single, OpSchema.FormalParameterOption.Optional
    return tuple(
        Formal(
            p.name, p.type_str, frozenset(p.types), p.option == single, p.is_homogeneous, p.option == optional
        )
        for p in parameters
    )


def _beyond(formals: tuple[Formal, ...], slot: int, word: str) -> Formal:
    """The last one is variadic."""
    return formals[-1] if formals else Formal(f"{word}{slot}", f"{word}{slot}", frozenset(), False, False)


@cache
def _schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    known = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if known else None


@cache
def _interned(domain: str, op_type: str, version: int, code: str) -> OpKind:
    return OpKind(domain, op_type, version, code, standard=True)


@cache
def standard_kind(op_type: str, opset: int, domain: str = "") -> OpKind | None:
    """The kind that an opset gives to an op type, if the standard has one."""
    schema = _schema(domain, op_type, opset)
    if schema is None:
        return None
    code = f"{domain}.{op_type}" if domain else op_type
    understood = domain or OLDEST_REWRITTEN_OPSET <= opset <= NEWEST_OPSET
    if not understood or schema.since_version > definition_of(code).version:
        code = f"foreign.{code}"  # so that no definition and no rule applies
    return _interned(domain, op_type, schema.since_version, code)


@cache
def every_version(code: str) -> tuple[OpKind, ...]:
    """The kinds that a standard op has had, oldest first. One that is only declared here has one."""
    domain, _, op_type = code.rpartition(".")
    if definition_of(code).signature:
        return (OpKind("" if domain == "ai.onnx" else domain, op_type, 1, code),)
    newest = standard_kind(op_type, NEWEST_OPSET, domain)
    found = []
    while newest is not None:
        found.append(newest)
        newest = standard_kind(op_type, newest.version - 1, domain)
    return tuple(reversed(found))


@dataclass(frozen=True, eq=False)
class Dialect:
    """The opsets and local functions that give op types their meaning."""

    opsets: FrozenMap[str, int]
    functions: FrozenMap[tuple[str, str, str], Function] = field(default_factory=FrozenMap)
    _kinds: dict[tuple[str, str, str], OpKind] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def opset(self) -> int:
        """The version of the standard domain."""
        return self.opsets.get("", 0)

    def kind(self, op_type: str, domain: str = "", overload: str = "") -> OpKind:
        key = (domain, op_type, overload)
        if (kind := self._kinds.get(key)) is None:
            require_text(*key)
            kind = self._kinds[key] = self._resolve("" if domain == "ai.onnx" else domain, *key[1:])
        return kind

    def _resolve(self, domain: str, op_type: str, overload: str) -> OpKind:
        code = f"{domain or 'ai.onnx'}.{op_type}"
        own = definition_of(code) if domain and not domain.startswith("ai.onnx") else OPAQUE
        version = self.opsets.get(domain, 1 if own is OPAQUE else own.version)
        if not overload and (kind := standard_kind(op_type, version, domain)):
            return kind
        function = self.functions.get((domain, op_type, overload))
        return OpKind(domain, op_type, version, code, overload, function=function)

    def with_opsets(self, opsets: Mapping[str, int]) -> Dialect:
        return Dialect(FrozenMap({**self.opsets, **opsets}), self.functions)

    def with_function(self, function: Function) -> Dialect:
        opsets = FrozenMap({function.domain: 1} | self.opsets)
        return Dialect(opsets, FrozenMap({**self.functions, function.key: function}))


def type_string(type_: Type | DType | None) -> str | None:
    """A type as schemas spell it, such as `seq(tensor(float))`. None if part of it is unknown."""
    if isinstance(type_, TensorType):
        return _TENSOR_STRINGS[type_.dtype]
    if isinstance(type_, DType):
        return _TENSOR_STRINGS[type_]
    if isinstance(type_, ContainerType) and type_.kind in ("sequence", "optional"):
        inner = type_string(type_.element)
        return inner and f"{'seq' if type_.kind == 'sequence' else 'optional'}({inner})"
    return f"opaque({type_.domain},{type_.name})" if isinstance(type_, OpaqueType) else None


def standard_op_types() -> set[str]:
    return {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
