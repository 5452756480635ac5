"""Turns lists of NodeProtos into typed ops: for a graph, or for a function as it is called."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from onnxlower.ir import (
    FLOAT,
    INT64,
    NO_ATTRIBUTES,
    STRING,
    Attributes,
    Cycle,
    Dialect,
    Dim,
    FrozenMap,
    Graph,
    InputError,
    Op,
    OpKind,
    Port,
    Symbolic,
    Tensor,
    TensorType,
    Type,
    Value,
    dim_named,
    infer,
    is_static,
    map_dims,
    protos,
    require_text,
    stable_order,
    unknown,
    without_shape,
)

from .branches import with_failing_branch

Scope = MutableMapping[str, Value | None]
MAX_NESTING = 24
_CONSTANT_DTYPES = {"value_float": FLOAT, "value_int": INT64, "value_string": STRING}


class _Undefined(InputError):
    pass


class Reader:
    """Resolves names to values. An inner graph sees its own names first, then outer ones."""

    def __init__(
        self,
        dialect: Dialect,
        tensor: Callable[[TensorProto], Tensor] = protos.read_tensor,
        named: Callable[[str], Dim] = dim_named,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.dialect, self.tensor, self.named = dialect, tensor, named
        self.arguments = arguments or {}  # the caller's attributes, inside a function
        self.depth = 0
        self.pinned = False  # whether the user has fixed what the file leaves open
        self._faults: dict[Op, str] = {}
        self._attributes: dict[bytes, Attributes] = {}

    def graph(
        self,
        proto: GraphProto,
        types: Mapping[str, Type | None],
        outer: Scope | None = None,
        fixed: Mapping[str, Tensor] | None = None,
    ) -> Graph:
        """`types` has the graph's inputs. An initializer among them is a default. Those in `fixed` are constants."""
        require_text(proto.name, *(info.name for info in (*proto.input, *proto.output)))
        local: dict[str, Value | None] = {}
        for weight in proto.initializer:
            notes = _notes(weight, TensorProto)
            _define(local, Value.constant(self.tensor(weight), weight.name, notes))
        for sparse in proto.sparse_initializer:
            _define(local, Value.constant(protos.read_sparse(sparse), sparse.values.name))
        inputs, defaults = _read_inputs(proto, types, fixed, local)
        scope = local if outer is None else ChainMap(local, outer)
        hints = {info.name: info for info in (*proto.value_info, *proto.output)}
        ops = self.nodes(proto.node if outer is None else _sorted(proto.node), local, scope, hints)
        outputs = []
        for info in proto.output:
            if (value := scope.get(info.name)) is None:
                raise _Undefined(f"output {info.name!r} of graph {proto.name!r} is never defined")
            outputs.append(value)
        annotated = [
            local.get(entry.value)
            for annotation in proto.quantization_annotation
            for entry in annotation.quant_parameter_tensor_names
        ]
        rest = GraphProto(
            doc_string=proto.doc_string or None,
            metadata_props=proto.metadata_props,
            quantization_annotation=proto.quantization_annotation,
        )
        return Graph(
            tuple(inputs),
            tuple(ops),
            tuple(outputs),
            tuple(Port(info.name, info.SerializeToString()) for info in proto.output),
            proto.name or "graph",
            FrozenMap(defaults),
            tuple(value for value in annotated if value and value.tensor),
            rest.SerializeToString(),
        )

    def nodes(
        self, nodes: Sequence[NodeProto], local: Scope, scope: Scope, hints: Mapping[str, Any]
    ) -> list[Op]:
        ops: list[Op] = []
        for position, node in enumerate(nodes):
            try:
                self._node(node, local, scope, hints, ops)
            except _Undefined:  # nearly every file is in order, so sorting waits for the need
                for later in _sorted(nodes[position:]):
                    self._node(later, local, scope, hints, ops)
                break
        return ops

    def _node(
        self, node: NodeProto, local: Scope, scope: Scope, hints: Mapping[str, Any], ops: list[Op]
    ) -> None:
        kind, names = self.dialect.kind(node.op_type, node.domain, node.overload), node.output[:]
        try:
            inputs = tuple([scope[name] if name else None for name in node.input[:]])
        except KeyError as missing:
            raise _Undefined(f"{_describe(node)} reads {missing}, which is never defined") from None
        attrs = self._read_attributes(node, kind, inputs, scope) if node.attribute else NO_ATTRIBUTES
        if kind.type == "Constant" and kind.standard and (tensor := _constant(attrs)) and names:
            _define(local, Value.constant(tensor, names[0], _notes(node, TensorProto)))
            return
        while len(names) > 1 and not names[-1] and not _counts_its_results(kind, attrs):
            names.pop()
        try:
            inferred, fault = infer(kind, inputs, attrs, len(names), self.dialect)
        except InputError as error:
            raise InputError(f"{_describe(node)} is invalid: {error}") from None
        outputs: list[Value | None] = []
        for slot, name in enumerate(names):
            (type_, content), value = inferred[slot], None
            if name:
                type_, notes = (
                    self._declared(hints[name], type_, kind, inputs) if name in hints else (type_, b"")
                )
                value = Value(name, type_, None, content, notes)
                _define(local, value)
            outputs.append(value)
        notes = _notes(node, NodeProto)
        if getattr(node, "device_configurations", None):  # since onnx 1.18
            notes += NodeProto(device_configurations=node.device_configurations).SerializeToString()
        ops.append(Op(kind, inputs, tuple(outputs), attrs, str(node.name), None, notes))
        if fault:
            self._faults[ops[-1]] = fault

    def _declared(
        self, hint: Any, type_: Type | None, kind: OpKind, inputs: tuple[Value | None, ...]
    ) -> tuple[Type | None, bytes]:
        """A result's type and notes. Ops of other domains are often typed only by what the file declares."""
        if type_ is None or (kind.domain and type_ == without_shape(type_)):
            type_ = self._hinted(hint.type, inputs) or type_
        return type_, _notes(hint, onnx.ValueInfoProto)

    def _hinted(self, declared: onnx.TypeProto, inputs: Iterable[Value | None]) -> Type | None:
        """The declared type of a result that cannot be inferred."""
        type_ = protos.read_type(declared, self.named)
        varies = any(value and not is_static(value.known_shape or ()) for value in inputs)
        if varies and isinstance(type_, TensorType) and is_static(type_.shape or ()):
            return map_dims(type_, lambda _: unknown())  # left from before inputs became dynamic
        if self.depth:  # a name inside a loop may stand for a new size in each iteration
            return map_dims(type_, lambda d: unknown() if isinstance(d, Symbolic) else d)
        return type_

    def _read_attributes(
        self, node: NodeProto, kind: OpKind, inputs: tuple[Value | None, ...], scope: Scope
    ) -> Attributes:
        attributes = node.attribute[:]
        nested = [p for p in attributes if p.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS)]
        key = b"" if nested else b"".join([proto.SerializeToString() for proto in attributes])
        if key in self._attributes:
            return self._attributes[key]
        items = self._plain_attributes(node, kind)
        if not nested:
            return self._attributes.setdefault(key, Attributes(items))
        holder = Op(kind, inputs, (), Attributes(items))
        for proto in nested:
            given = self.arguments.get(proto.ref_attr_name) if proto.ref_attr_name else proto.g
            if proto.type == AttributeProto.GRAPH and isinstance(given, GraphProto):
                items[proto.name] = self._body(given, holder, scope)
            elif proto.graphs:
                items[proto.name] = tuple(self._body(g, holder, scope) for g in proto.graphs)
        if kind.code == "If" and self._has_failing_branches() and inputs and inputs[0]:
            items = with_failing_branch(items, inputs[0], self._faults, self.dialect)
        return Attributes({proto.name: items[proto.name] for proto in attributes if proto.name in items})

    def _has_failing_branches(self) -> bool:
        """Pinning a shape can make the branch that is not taken invalid."""
        return bool(self.pinned and self._faults) and self.dialect.opset >= 8

    def _plain_attributes(self, node: NodeProto, kind: OpKind) -> dict[str, Any]:
        """All but the graphs, whose types are only checked."""
        items: dict[str, Any] = {}
        for proto in node.attribute:
            require_text(proto.name)
            wanted = kind.attribute_types.get(proto.name, proto.type)
            given = self.arguments.get(proto.ref_attr_name)
            if not (_fits(given, wanted) if proto.ref_attr_name else wanted == proto.type):
                raise InputError(f"{_describe(node)}: attribute {proto.name!r} has the wrong type")
            if proto.ref_attr_name:
                if not isinstance(given, GraphProto | None):
                    items[proto.name] = given
            elif proto.type not in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                items[proto.name] = protos.read_attribute(proto, self.tensor)
        return items

    def _body(self, proto: GraphProto, holder: Op, scope: Scope) -> Graph:
        if self.depth >= MAX_NESTING:
            raise InputError(f"graphs are nested more than {MAX_NESTING} deep")
        weights = {weight.name for weight in proto.initializer}
        formals = [info for info in proto.input if info.name not in weights]
        declared = [protos.read_type(info.type, lambda _: unknown()) for info in formals]
        definition = holder.definition
        given = definition.body_inputs(holder, declared) if definition.body_inputs else declared
        fits = len(given) == len(declared)
        types = [found or hint for found, hint in zip(given, declared, strict=True)] if fits else declared
        self.depth += 1
        try:
            for attempt in range(3):
                body = self.graph(proto, dict(zip((f.name for f in formals), types, strict=True)), scope)
                wider = definition.widened_inputs and definition.widened_inputs(holder, body)
                if not wider:
                    break
                # Deep in a nest, or after one widening, give up on shapes: retries multiply.
                give_up = attempt > 0 or self.depth > 3
                types = wider[:2] + [without_shape(t) for t in wider[2:]] if give_up else wider
            return body
        finally:
            self.depth -= 1


def _counts_its_results(kind: OpKind, attrs: Attributes) -> bool:
    return not kind.standard or bool(attrs.graphs) or kind.type in ("Split", "BatchNormalization")


def _fits(argument: Any, wanted: int) -> bool:
    """Whether what a call gives can stand for an attribute that is one number or string."""
    single = {AttributeProto.INT: int, AttributeProto.FLOAT: int | float, AttributeProto.STRING: str}
    return argument is None or wanted not in single or isinstance(argument, single[wanted])  # type: ignore[index]


def _define(local: Scope, value: Value) -> None:
    if value.name in local or type(value.name) is not str:
        require_text(value.name)
        raise InputError(f"value {value.name!r} is defined twice")
    local[value.name] = value


def _describe(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def _notes(proto: Any, message: Any) -> bytes:
    if not (proto.doc_string or proto.metadata_props):
        return b""
    kept = message(doc_string=proto.doc_string or None, metadata_props=proto.metadata_props)
    return bytes(kept.SerializeToString())


def _constant(attrs: Attributes) -> Tensor | None:
    if len(attrs) != 1:
        return None
    ((name, item),) = attrs.items()
    if isinstance(item, Tensor):
        return item
    dtype = _CONSTANT_DTYPES.get(name.removesuffix("s"))
    return Tensor.of(item if isinstance(item, int | float | str | tuple) else (), dtype) if dtype else None


def nested_graphs(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def _names_read(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in nested_graphs(node):
        own = {info.name for info in graph.input} | {weight.name for weight in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = {info.name for info in graph.output}.union(*map(_names_read, graph.node))
        names |= read - own
    return names


def _sorted(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    made_by = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = [[made_by[name] for name in sorted(_names_read(n)) if name in made_by] for n in nodes]
    try:
        return [nodes[i] for i in stable_order(needs)]
    except Cycle as cycle:
        path = " -> ".join(_describe(nodes[i]) for i in cycle.members[:8])
        raise InputError(f"the graph has a cycle: {path}") from None


def _read_inputs(
    proto: GraphProto,
    types: Mapping[str, Type | None],
    fixed: Mapping[str, Tensor] | None,
    local: dict[str, Value | None],
) -> tuple[list[Value], dict[Value, Tensor]]:
    """The inputs and their defaults. It defines them in `local`."""
    inputs, defaults = [], {}
    for info in proto.input:
        if fixed and info.name in fixed:
            local[info.name] = Value.constant(fixed[info.name], info.name)
        elif info.name in types:
            default = local.pop(info.name, None)
            type_ = types[info.name] or (without_shape(default.type) if default else None)
            inputs.append(Value(info.name, type_, notes=info.SerializeToString()))
            if default is not None and default.tensor is None:
                raise InputError(f"input {info.name!r} is declared twice")
            if default is not None and default.tensor is not None:
                defaults[inputs[-1]] = default.tensor
            local[info.name] = inputs[-1]
    return inputs, defaults
