"""A batch changes. The graph is typed with a symbol for it, which proves that no op mixes the samples.

Each value then has the symbol in at most one axis, perhaps merged with other sizes. A Reshape can often put it
in several places. If a later op would mix the samples, the Reshape's next place is tried.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from onnxlower.ir import (
    INT64,
    Declined,
    Dialect,
    Dim,
    Graph,
    GraphBuilder,
    InputError,
    Op,
    Shape,
    Symbolic,
    TensorType,
    Trait,
    Value,
    equation,
    map_dims,
    parameter_operand,
    picked,
    product,
    quotient,
    require,
    resized,
    slices,
    symbol,
)

from .retyping import Retyper
from .tallies import Tallies

_BATCH = symbol("the batch")
_MAX_RETRIES, _TO_THE_END = 4, 2**63 - 1  # retries for each op
# Of the ops without `coupled_axes`: those in which a size that reaches the result was not summed over,
_PRODUCTS = frozenset(
    "Gemm Dropout OneHot FusedMatMul FusedGemm QGemm QLinearAdd QLinearMul GatherBlockQuantized".split()
)
# and those that take the first axis as a batch.
_BATCHED = frozenset(
    """Attention RotaryEmbedding MaxUnpool Resize Upsample AffineGrid MultiHeadAttention GroupQueryAttention
    SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization QLinearSigmoid QLinearLeakyRelu
    QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool QLinearConv QLinearConcat Binarizer Imputer Scaler Normalizer
    LinearRegressor LinearClassifier SVMRegressor SVMClassifier TreeEnsemble TreeEnsembleRegressor TreeEnsembleClassifier""".split()
)


class _Place(NamedTuple):
    """Where the batch is in a value: in which axis, and how many elements of that axis are between two samples."""

    axis: int
    stride: Dim
    chosen_by: Op | None = None


class _Refused(InputError):
    blamed: Op | None = None


def rebatched(graph: Graph, dialect: Dialect, axes: Mapping[str, int], old: int, new: int) -> Graph:
    """The graph for another batch in these axes of its inputs."""
    inputs = [value for value in graph.inputs if value.name in axes]
    prover = _Prover(dialect, old, graph, axes)
    proved = prover.with_inputs(graph, {v.name: resized(v.shape, axes[v.name], _BATCH) for v in inputs})
    final = Retyper(dialect)
    for value in prover.shapes:
        final.new[value] = final.sizes(
            [_at(dim, new) for dim in value.content or () if dim is not None], value.name
        )
    return final.with_inputs(proved, {v.name: resized(v.shape, axes[v.name], new) for v in inputs})


def _has_batch(dim: Dim | None) -> bool:
    return isinstance(dim, Symbolic) and _BATCH.symbols[0] in dim.symbols


def _at(dim: Dim, batch: int) -> Dim:
    while _has_batch(dim):
        dim = (quotient(dim, _BATCH) or 0) * batch
    return dim


class _Prover(Retyper):
    def __init__(self, dialect: Dialect, old: int, graph: Graph, axes: Mapping[str, int]) -> None:
        super().__init__(dialect)
        self.old, self.outputs = old, set(graph.outputs)
        # The keys are values of the old graph.
        self.places = {value: _Place(axes[value.name], 1) for value in graph.inputs if value.name in axes}
        self.shapes: list[Value] = []  # that become constants once the batch is a number
        self._options: dict[Op, int] = {}
        self._taken: dict[Op, int] = {}
        self._tallies = Tallies(_has_batch)

    def ops(self, ops: Sequence[Op]) -> list[Op]:
        made: list[list[Op]] = []
        positions, retries = {op: at for at, op in enumerate(ops)}, _MAX_RETRIES * len(ops)
        first, furthest = None, -1
        while len(made) < len(ops):
            try:
                made.append(self.op(ops[len(made)]))
            except _Refused as refused:
                first, furthest = (
                    (refused, len(made)) if first is None or len(made) > furthest else (first, furthest)
                )
                blamed, retries = refused.blamed, retries - 1
                if blamed not in positions or not blamed or retries < 0 or not self._next_option(blamed):
                    raise first from None
                for op in ops[positions[blamed] : len(made)]:
                    self._forget(op, keep_choice=op is blamed)
                del made[positions[blamed] :]
        return [op for each in made for op in each]

    def _next_option(self, reshape: Op) -> bool:
        self._taken[reshape] = self._taken.get(reshape, 0) + 1
        return self._taken[reshape] < self._options[reshape]

    def _forget(self, op: Op, keep_choice: bool) -> None:
        if not keep_choice:
            self._taken.pop(op, None)
        for value in (value for each in op.walk() for value in each.results):
            self.new.pop(value, None)
            self.places.pop(value, None)

    def op(self, old: Op) -> list[Op]:
        made = super().op(old)
        if old.kind.function is not None:
            by_new = {self.new.get(value): place for value, place in self.places.items()}
            self.places |= {v: by_new[self.new[v]] for v in old.results if self.new.get(v, v) in by_new}
        try:
            if not old.kind.function:
                for op in made:
                    self._tallies.follow(op)
            public = (self.new.get(value, value) for value in old.results if value in self.outputs)
            require(not any(v in self._tallies for v in public), "an output would count the whole batch")
        except Declined as declined:
            raise self.refusal(old, declined.reason) from None
        return made

    def refusal(self, old: Op, reason: str) -> InputError:
        chosen = (
            self.places[value].chosen_by for value in (*old.results, *old.reads) if value in self.places
        )
        blamed = next(filter(None, chosen), None)
        what = f"{old.code} {old.label!r}: {reason}"
        if blamed not in (None, old) and blamed:
            what = f"{blamed.code} {blamed.label!r} has it baked in, and no other target suits {what}"
        error = _Refused(f"the batch cannot change: {what}")
        error.blamed = blamed
        return error

    def is_known(self, dim: Dim) -> bool:
        return isinstance(_at(dim, 1), int)

    def sizes(self, entries: Sequence[Dim], name: str) -> Value:
        self.shapes.append(Value(name, TensorType(INT64, (len(entries),)), None, tuple(entries)))
        return self.shapes[-1]

    def changed(self, old: Op, op: Op) -> list[Op]:
        made = self._proved(old, op)
        for before, after in zip(old.results, made[-1].results, strict=True):
            if before in self.outputs and before in self.places:
                axis, stride, _ = self.places[before]
                stacked = after.shape[axis] == _BATCH * stride and (stride == 1 or not axis)
                require(stacked, "the samples would be interleaved in an output")
        return made

    def _proved(self, old: Op, op: Op) -> list[Op]:
        sources = [*old.operands, *(value for graph in old.attrs.graphs for value in graph.outputs)]
        carriers = [value for value in sources if value in self.places]
        if op.has(Trait.READS_ONLY_SHAPE):
            return [self.typed(op)]
        if op.has(Trait.RESHAPES) and old.input in self.places:
            return [self._placed(old, op)]
        made = self._unbaked(old, op) if carriers else [op]
        made[-1] = op = self.typed(made[-1])
        sizes = {
            (self.new[value].shape[self.places[value].axis], self.places[value].stride) for value in carriers
        }
        require(len(sizes) < 2, "its operands hold the samples in different orders")
        size, stride = next(iter(sizes), (_BATCH, 1))
        for before, after in zip(old.results, op.results, strict=True):
            axes = [axis for axis, dim in enumerate(after.known_shape or ()) if _has_batch(dim)]
            if carriers or axes:
                require(after.known_shape is not None, "nothing is known of its result")
                require([after.shape[axis] for axis in axes] == [size], "it does not keep the samples apart")
                require(not op.has(Trait.COUNTS), "it counts the samples")
                chosen = next(filter(None, (self.places[value].chosen_by for value in carriers)), None)
                self.places[before] = _Place(axes[0], stride, chosen)
        require(not carriers or self._keeps_apart(old, op), "it would mix the samples")
        return made

    def _keeps_apart(self, old: Op, op: Op) -> bool:
        axes = [self.places[value].axis if value in self.places else None for value in old.operands]
        if op.code == "If":
            found = [
                [self.places.get(value, (None,))[0] for value in graph.outputs] for graph in old.attrs.graphs
            ]
            return axes == [None] and found[0] == found[1]
        if op.has(Trait.SCATTERS) and len(set(axes)) > 1:
            return False
        if op.code == "Einsum":
            return _einsum_keeps_apart(op, axes)
        if op.code == "Transpose" or op.kind.type in _PRODUCTS:
            return True
        if op.has(Trait.RECURRENT):
            return axes[0] == 1 - op.attr("layout", 0) and not op.optional(4)
        if op.code == "Slice" and axes[0] in (taken := slices(op)):
            return taken[axes[0]] == (0, _TO_THE_END, 1)
        if coupled := op.definition.coupled_axes:
            return axes[0] not in coupled(op)
        return op.kind.type in _BATCHED and set(axes) <= {0, None}

    def _unbaked(self, old: Op, op: Op) -> list[Op]:
        """The op, without the old batch in its other operands."""
        inputs, b = list(op.inputs), GraphBuilder(self.dialect)
        first = next(value for value in (*old.operands, *old.reads) if value in self.places)
        axis = self.places[first].axis
        size = self.new[first].shape[axis]
        was = _at(size, self.old)
        shared = range(len(inputs)) if op.code == "Concat" or (op.has(Trait.BROADCASTS) and was != 1) else ()
        for slot in (5, 6) if op.has(Trait.RECURRENT) else shared:
            value, at = op.optional(slot), axis - first.rank
            if (
                value is None
                or old.inputs[slot] in self.places
                or value.shape[at:][:1] != (was,)
                or value.rank < -at
            ):
                continue
            # Each sample gets the same of an operand that has none, such as a class token.
            if (
                self.old == 1
                and size == _BATCH * self.places[first].stride
                and op.attr("axis") not in (axis, at)
            ):
                counts = self.sizes(resized([1] * value.rank, at, _BATCH), f"{op.label}/batch")
                inputs[slot] = b.op("Expand" if was == 1 else "Tile", value, counts)
        if first is old.inputs[0]:
            self._resize_target(op, inputs, axis - first.rank, was, size)
        if op.code == "Slice" and isinstance(was, int) and (opened := self._to_the_end(op, axis, was)):
            return [opened]
        return [*b.ops, op.rewired(inputs)]

    def _resize_target(self, op: Op, inputs: list[Value | None], at: int, was: Dim | None, size: Dim) -> None:
        """Put the new batch into the shape that an Expand or Resize is given."""
        name = {"Expand": "shape", "Resize": "sizes"}.get(op.code, "")
        if name and (given := parameter_operand(op, name)) and not op.attr("axes"):
            entries = [dim for dim in given.content or () if dim is not None]
            if len(entries) == given.shape[0] and len(entries) >= -at and entries[at] == was:
                inputs[inputs.index(given)] = self.sizes(resized(entries, at, size), given.name)

    def _to_the_end(self, op: Op, axis: int, was: int) -> Op | None:
        """A Slice that took the whole of the old batch, made to take the whole of any."""
        taken = slices(op)
        if axis not in taken or picked(was, *taken[axis]) != range(was) or taken[axis][2] != 1:
            return None
        b = GraphBuilder(self.dialect)
        starts, ends, steps = zip(*(taken | {axis: (0, _TO_THE_END, 1)}).values(), strict=True)
        b.op(
            "Slice",
            op.input,
            starts=starts,
            ends=ends,
            axes=list(taken),
            steps=steps if set(steps) != {1} else None,
        )
        return replace(b.ops[0], outputs=op.outputs, name=op.name)

    def _placed(self, old: Op, op: Op) -> Op:
        source, place = op.input.shape, self.places[old.input]
        alone = self.typed(op.rewired([value and self._as_before(value) for value in op.inputs])).output.shape
        major = quotient(source[place.axis], _BATCH * place.stride)
        outer = product([*source[: place.axis], major or 0])
        options: list[tuple[Shape, _Place]] = []
        for axis, size in enumerate(alone):
            above = quotient(outer, product(alone[:axis]))
            if above and (stride := quotient(size, above * self.old)):
                options.append((resized(alone, axis, above * _BATCH * stride), _Place(axis, stride, old)))
        require(bool(options), f"its target {list(alone)} has no place for the batch")
        literal = None
        with suppress(Declined):
            literal = self.typed(op)
        said = literal and literal.output.known_shape
        computed = op.code == "Reshape" and any(map(_has_batch, op.operands[1].content or ()))

        def preference(option: tuple[Shape, _Place]) -> tuple[bool, ...]:
            shape, (axis, stride, _) = option
            lone, major, own = shape[axis] == _BATCH, shape[axis] == _BATCH * stride, shape == said
            return own and computed, lone, own and op.code != "Reshape", major, axis == place.axis

        options.sort(key=preference, reverse=True)
        self._options[old] = len(options)
        shape, found = options[self._taken.get(old, 0)]
        self.places[old.output] = (
            found if len(options) > 1 or shape != said else found._replace(chosen_by=place.chosen_by or old)
        )
        return literal if literal and shape == said else self.reshaped(op, shape)

    def _as_before(self, value: Value) -> Value:
        content = value.content and tuple(
            None if dim is None else _at(dim, self.old) for dim in value.content
        )
        return replace(value, type=map_dims(value.type, lambda dim: _at(dim, self.old)), content=content)


def _einsum_keeps_apart(op: Op, axes: list[int | None]) -> bool:
    terms, result, _ = equation(op)
    labels = {term[axis] for term, axis in zip(terms, axes, strict=True) if axis is not None}
    return len(labels) == 1 and labels <= set(result)
