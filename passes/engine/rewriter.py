"""What a rule works with: it looks backwards, asks what is proved, and records what it relied on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from onnxlower.backend import BackendHandler, Cause, Refusal
from onnxlower.ir import (
    BOOL,
    FINITE,
    FLOAT,
    INT64,
    KNOWN_OPSET,
    NEWEST_OPSET,
    PLAIN,
    Attributes,
    Declined,
    Dialect,
    DType,
    Function,
    GraphBuilder,
    Misspelt,
    NeedsOpset,
    Op,
    Operand,
    OpKind,
    Origin,
    Range,
    Symbolic,
    Trait,
    Value,
    element_dtype,
    evaluate,
    flag,
    is_bridge,
    is_foldable,
    is_static,
    may_round,
    standard_kind,
    static,
)

from .context import Run
from .graph_editor import Site
from .journal import Note
from .target_info import TargetInfo
from .transaction import Transaction

# What a node costs in a file, at the least. Folding one away earns this back.
_NODE_BYTES = 48
# A lowering may make constants of this size outside the folding budget.
_FREE_BYTES = 1 << 20
_MAX_VALUES_SEARCHED = 512  # for a hint, which is not worth a walk of the whole graph
MAX_OPS_PER_OP = 200_000  # a lowering of one op that is larger would be of no use to a backend


class Rewriter(GraphBuilder):
    """Makes typed ops, folding those that read only constants. Nothing counts until a rule returns."""

    def __init__(self, opset: int | Dialect = 21, run: Run | None = None) -> None:
        super().__init__(opset)
        self.run = run or Run(self.module({}))
        self.transaction = Transaction(self.run)
        self.root: Op | None = None
        self.asked: tuple[Op, list[Refusal]] | None = None  # as the legaliser has found them
        self.borrows = False  # whether an op that the opset lacks is made in its newest version instead
        self.faithful = (
            False  # whether each value made is one that the model computes, and so is covered by grants
        )
        self.lowering = run is None  # whether its constants are needed, rather than an optimisation
        self.assumptions_used: set[str] = set()
        self.notes: list[Note] = []
        self.rounded = False
        self.growth = 0
        self.functions: list[Function] = []

    def start(self, root: Op, rule: str, lowering: bool) -> None:
        """Forget the last attempt, and begin one to replace `root`."""
        if self.ops or self.assumptions_used or self.notes or self.functions:
            self.ops, self.assumptions_used, self.notes, self.functions = [], set(), [], []
        self.root, self._rule, self.lowering = root, rule, lowering
        self.rounded, self.faithful, self.growth, self._origin = False, False, 0, None
        self.dialect = self.run.dialect

    def _name(self, what: str) -> str:
        if self.root is None:
            return what
        if self._origin is None:
            node, rules = self.root.origin or (self.root.label, ())
            self._origin = Origin(node, (*rules, self._rule))
        return f"{self._origin.node}/{what}"

    # Looking backwards

    def producer(self, value: Value | None, *codes: str) -> Op | None:
        """The op that makes `value`, if it is one of `codes`, or any op when none are given."""
        op = self.transaction.producer(value) if value else None
        return op if op and (not codes or op.kind.code in codes) else None

    def is_shared(self, value: Value) -> bool:
        """Whether something else reads the value too. This may decide what pays, never what is right."""
        return self.transaction.is_shared(value)

    def is_read(self, value: Value) -> bool:
        """Whether an op reads the value, or it is an output."""
        return self.transaction.is_read(value)

    def discard(self, value: Value) -> None:
        """Say that nothing will read this result of a new op, for a target that takes the op only then."""
        self.transaction.discarded.add(value)

    def readers(self, value: Value) -> list[Op]:
        """The first few ops that read the value. Like `is_shared`, it is only advice."""
        return [each.op for each in self.transaction.readers(value) if isinstance(each, Site)]

    def earliest_reader(self, value: Value) -> Op | None:
        """Of the ops that read the value, and whose results can be read here."""
        here, readers = self.transaction.node, self.transaction.readers(value)
        sites = [each for each in readers if isinstance(each, Site) and here and each.precedes(here)]
        return min(sites, key=lambda each: each.position).op if sites else None

    def unreshaped(self, value: Value) -> Value:
        """The earliest value with the same elements in the same order."""
        while (op := self.transaction.producer(value)) and op.has(Trait.RESHAPES):
            value = op.input
        return value

    @property
    def subject(self) -> Op | None:
        """The op of the graph that is being replaced. The root may be a part of its lowering."""
        return self.transaction.node.op if self.transaction.node else self.root

    def first_producer(self, value: Value) -> Op | None:
        """The op that made the value at first, though it may since have been lowered."""
        return self.transaction.ranges.first_producer(value)

    def is_input(self, value: Value) -> bool:
        return value in self.run.editor.inputs

    def size_source(self, dim: Symbolic) -> Value | None:
        """A value that has this size, and can be read here."""
        found = self.transaction.size_source(dim)
        return found[0] if found else None

    def chose_double(self, op: Op) -> bool:
        """Whether a lowering brought float64 into this op, since its source had none."""
        return op.origin is not None and op.origin.node in self.run.labels_without_double

    @property
    def unrolled_sizes(self) -> list[int]:
        return self.run.unrolled_sizes

    # Facts

    def range(self, value: Value) -> Range:
        """What is proved of a value. The grants behind it are reported if the rule fires."""
        found = self.transaction.range(value)
        self.assumptions_used |= found.assumptions_used
        return found

    def bounds(self, value: Value) -> Range:
        """The same, for a choice on which the result's being right does not rest."""
        return self.transaction.range(value)

    def ideal(self, op: Op) -> Range:
        """The range of its result in exact arithmetic, before it wraps or rounds."""
        return self.transaction.ranges.ideal(op)

    def relies_on(self, found: Range) -> None:
        self.assumptions_used |= found.assumptions_used

    def vouch(self, value: Value, found: Range) -> Value:
        """The rule has proved this range of a value that it made, so that the value can be lowered in turn."""
        if value in self.transaction.made:
            self.transaction.ranges.narrow(
                value, found._replace(assumptions_used=frozenset(self.assumptions_used))
            )
        return value

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If this declines, the rule has not relied on what it asked."""
        before = set(self.assumptions_used)
        try:
            yield
        except Declined:
            self.assumptions_used = before
            raise

    @contextmanager
    def without_borrowing(self) -> Iterator[None]:
        """Ops are made in the model's opset, or not at all."""
        borrows, self.borrows = self.borrows, False
        try:
            yield
        finally:
            self.borrows = borrows

    def assumes(self, fact: str) -> bool:
        granted = fact in self.run.grants.assumptions
        if granted:
            self.assumptions_used.add(f"--assume {fact}")
        return granted

    def rounds(self) -> None:
        """Declare that the rewrite may change rounding. Declines under `--exact`, and before an exact decision."""
        if self.root and self.root.has(Trait.CORRECTLY_ROUNDED) and not self.root.has(Trait.QUANTIZES):
            self.require_undecided()
        self.narrows()

    def narrows(self) -> None:
        """Declare that the rewrite gives up precision which the user or the target has given up already."""
        if self.run.grants.exact:
            raise Declined("it may change rounding", "drop --exact")
        self.rounded = True

    @property
    def decides(self) -> bool:
        """Whether every runtime gives the op's result alike, and a decision or an integer depends on its last bit."""
        return self.root is not None and any(map(self.transaction.is_decisive, self.root.results))

    def require_undecided(self) -> None:
        if self.decides:
            raise Declined("it would round a value that is exact, and on which a decision depends")

    def note(self, topic: str, text: str) -> None:
        self.notes.append(Note(topic, text))

    def range_hint(self, value: Value) -> str:
        """Advice that names an unbounded input whose values flow into `value`, if there is one."""
        known = self.run.range_hints
        seen, pending, hint = {value}, [value], ""
        for each in islice(pending, _MAX_VALUES_SEARCHED):
            if hint := known.get(each, ""):
                break
            if op := self.producer(each):
                sources = op.operands[:1] if op.has(Trait.REARRANGES) else op.operands
                pending += [v for v in sources if v not in seen and v.tensor is None]
                seen.update(sources)
            elif (
                each.tensor is None
                and each.name not in self.run.grants.ranges
                and element_dtype(each.type) is not BOOL
            ):
                hint = f"bound the input with {flag('--range', f'{each.name}=LO:HI')}"
                break
        known[value] = hint
        return hint

    def require_finite(self, *values: Value, infinite_ok: bool = False) -> None:
        for value in values:
            found = self.range(value)
            if found.may_be_nan or (found.may_be_infinite and not infinite_ok):
                what = "NaN" if infinite_ok else "NaN or infinite"
                granted = FINITE in self.run.grants.assumptions
                hint = (
                    ""
                    if granted
                    else ", or ".join(filter(None, ["try --assume finite", self.range_hint(value)]))
                )
                raise Declined(f"{value.name!r} may be {what}", hint)

    def require_fit(self, dtype: DType, *values: Value) -> None:
        """Decline unless `dtype` holds every element exactly."""
        for value in values:
            if not self.fits(value, dtype):
                found = self.transaction.range(value)
                raise Declined(
                    f"{value.name!r} is {found}, which {self.precision(dtype)} does not hold",
                    self.range_hint(value),
                )

    def fits(self, value: Value, dtype: DType) -> bool:
        """Whether every element stays the same in `dtype`, as that is really computed."""
        real = self.precision(dtype)
        if dtype.holds(value.dtype) and real.holds(self.precision(value.dtype)):
            return True
        return self._holds(real, value)

    def _holds(self, dtype: DType, value: Value) -> bool:
        if dtype.holds(value.dtype):
            return True
        return dtype in PLAIN and self.transaction.range(value).fits(dtype) and bool(self.range(value))

    # The target

    @property
    def handler(self) -> BackendHandler | None:
        return self.run.handler

    def precision(self, of: Value | DType) -> DType:
        """The type in which it is really computed. Every bound and every proof of exactness is for that one."""
        return self.run.precision(of.dtype if isinstance(of, Value) else of)

    @property
    def real(self) -> DType:
        """The float type in which booleans and integers are carried."""
        return self.target.real

    @property
    def target(self) -> TargetInfo:
        return self.run.target

    @property
    def can_widen(self) -> bool:
        """Whether an op can escape half precision by a Cast to float32."""
        return self.real is FLOAT and self.run.precision.widens

    @property
    def is_legalising(self) -> bool:
        """Whether the legaliser has asked for this op, so that it will legalise what the rule makes in turn."""
        return self.asked is not None and self.asked[0] is self.root

    def is_constant(self, value: Value) -> bool:
        """Whether the target knows the value when it builds the model."""
        return self.handler is not None and self.handler.is_constant(value, self.transaction)

    def refusals_of(self, value: Value) -> list[Refusal]:
        """The target's, of the op just made."""
        op = self.producer(value)
        return list(self.handler.refusals(op, self.transaction)) if op and self.handler else []

    @property
    def refusals(self) -> list[Refusal]:
        """The target's refusals of the op that the rule is to replace."""
        if self.asked is not None and self.asked[0] is self.root:
            return self.asked[1]
        return list(self.handler.refusals(self.root, self.transaction)) if self.handler and self.root else []

    def accepts(self, value: Value, *causes: Cause) -> bool:
        """Whether the target refuses the op just made for none of these causes, or for none at all."""
        return not any(not causes or each.cause in causes for each in self.refusals_of(value))

    # Making ops

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        if dtype is INT64 and type(data) in (list, tuple) and is_static(data):
            return self.transaction.constants.vector(tuple(data))
        return self.transaction.constants.interned(super().constant(data, dtype))

    def multi(self, code: str, count: int, /, *operands: Operand, **parameters: Any) -> list[Value]:
        try:
            return super().multi(code, count, *operands, **parameters)
        except NeedsOpset as lack:
            newest = standard_kind(code, min(KNOWN_OPSET, NEWEST_OPSET))
            if not self.borrows or newest is None or newest.deprecated or isinstance(lack, Misspelt):
                raise
            return self._make(newest, count, operands, parameters)

    _namesake: Op | None = None

    def emit(
        self, kind: OpKind, inputs: Sequence[Value | None], attrs: Attributes, count: int = 1
    ) -> list[Value]:
        if self.root is not None:
            self.run.ops_left -= 1
            if self.run.ops_left < 0 or len(self.ops) > MAX_OPS_PER_OP:
                raise Declined("rewriting has made as many ops as it may")
        op = self._typed(kind, tuple(inputs), attrs, count)
        if (constants := self.fold(op)) is not None:
            return constants
        self.include(replace(op, name=self._namesake.name) if self._namesake else op)
        return op.results

    def like(self, op: Op, *inputs: Value | None, **changes: Any) -> list[Value]:
        """A neighbour that is made again, as a Conv is that takes in what follows it, keeps its name."""
        self._namesake = (
            op if self.root and op is not self.root and op.name and op.code != self.root.code else None
        )
        try:
            return super().like(op, *inputs, **changes)
        finally:
            self._namesake = None

    def _is_derived(self) -> bool:
        root = self.root
        return root is not None and (not self.faithful or any(value.derived for value in root.results))

    def include(self, op: Op) -> None:
        """Add an op that is already typed."""
        self.ops.append(op)
        self.transaction.add(op)

    def call(self, function: Function, *operands: Value) -> Value:
        """Call a model-local function, which is added to the model."""
        self.functions.append(function)
        self.dialect = self.dialect.with_function(function)
        return self.emit(self.dialect.kind(function.name, function.domain), operands, Attributes())[0]

    def fold(self, op: Op) -> list[Value] | None:
        """The results as constants, if they are known and the file can afford them."""
        first = op.outputs[0] if len(op.outputs) == 1 else None
        if first is not None and first.content is not None and is_static(first.content):
            return [self.transaction.constants.with_content(first)]
        for value in op.inputs:
            if value is not None and value.tensor is None:
                return None
        if not is_foldable(op):
            return None
        constants, key = self.transaction.constants, (op.kind, op.attrs.key, op.inputs, len(op.outputs))
        if (known := constants.results_of(key)) is None and (made := self._evaluated(op)) is not None:
            known = constants.folded[key] = list(map(constants.canonical, made))
        return known

    def _evaluated(self, op: Op) -> list[Value] | None:
        growth = self._growth(op)
        if growth is None or (growth > 0 and self.growth + growth > self.run.budget):
            return None
        if (self.run.grants.exact and may_round(op)) or (tensors := evaluate(op)) is None:
            return None
        self.growth += growth
        if op.origin and is_bridge(op) and (source := op.input).tensor and source.tensor.size > 1:
            return [
                Value.constant(tensors[0], source.name, op.output.notes, derived=True)
            ]  # it is still that weight
        return [
            Value.constant(tensor, v.name, v.notes) for tensor, v in zip(tensors, op.results, strict=True)
        ]

    def _growth(self, op: Op) -> int | None:
        """The bytes by which folding the op would grow the file, or None if that is not known."""
        made = 0
        for value in op.results:
            shape = value.known_shape
            if shape is None or not is_static(shape):
                return None
            size = math.prod(static(shape))
            made += (size * value.dtype.bits + 7) // 8
        if self.lowering:
            # A target may need a weight or a mask in another type, whatever that costs.
            converts = op.has(Trait.CONVERTS) or (op.has(Trait.UNARY) and op.input.dtype is BOOL)
            if made <= _FREE_BYTES or converts:
                return 0
        tensors = {value: value.tensor for value in op.operands if value.tensor}
        freed = sum(tensor.nbytes for value, tensor in tensors.items() if not self.is_shared(value))
        return made - freed - _NODE_BYTES
