"""What holds of a backend whatever the op: opsets, ranks, types, precision, and the edges of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from random import Random
from typing import Any

import numpy as np
import onnx

from onnxlower.ir import static

from ..backend import Clause, Denial, Layout, Measure
from ..ir import (
    BFLOAT16,
    BOOL,
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    KNOWN_OPSET,
    NEWEST_OPSET,
    OLDEST_REWRITTEN_OPSET,
    PLAIN,
    Declined,
    DType,
    GraphBuilder,
    InputError,
    Value,
)
from ..testing.cases import Case
from ..testing.instances import CaseBuilder, Style, dialect_with
from .prober import Behaviour, Prober, Verdict
from .probes import ProbeSpace
from .sizes import longest

Build = Callable[[CaseBuilder, Value], Value]


def _partner(b: CaseBuilder, x: Value) -> Value:
    """A second input, with the first one's values in another order."""
    return b.captured(np.array(np.flip(b.feed["x0"])).reshape(static(x.shape)))


_IMAGE = (1, 2, 3, 4)
_BASICS: dict[str, Build] = {
    "Add": lambda b, x: b.add(x, _partner(b, x)),
    "Relu": lambda b, x: b.op("Relu", x),
    "Mul": lambda b, x: b.mul(x, _partner(b, x)),
    "Max": lambda b, x: b.op("Max", x, _partner(b, x)),
    "Sigmoid": lambda b, x: b.op("Sigmoid", x),
    "Conv": lambda b, x: b.op("Conv", x, np.ones((2, 2, 1, 1))),
}
_NEWEST = min(KNOWN_OPSET, NEWEST_OPSET)
# The oldest that has all that lowerings use. Older ones are claimed only for a backend that has nothing newer.
_RICH_OPSET = 13
_MAX_RANK, _MAX_DIM = 7, 70_000  # beyond any model's rank, and past a limit of 65,535
_TIED_LENGTH = 200  # a short row may be sorted by insertion, which is stable


@dataclass
class Survey:
    prober: Prober
    opset: int = 0
    real: DType = FLOAT
    basics: list[Build] = field(default_factory=list)
    bounds: ProbeSpace = field(default_factory=lambda: ProbeSpace((0, 0), Layout(), ()))
    settings: dict[str, Any] = field(default_factory=dict)  # keys of the target file
    computed_as: dict[DType, DType] = field(default_factory=dict)
    casts: dict[tuple[DType, DType], Verdict] = field(default_factory=dict)
    denials: list[tuple[str, Denial]] = field(default_factory=list)

    def run(self) -> Survey:
        self._find_basics()
        opsets = self._opsets()
        self.bounds = ProbeSpace(opsets, self._layout(), self._dtypes())
        self._edges()
        self._open_dimensions()
        self._arithmetic()
        self._ties()
        for source, destination in product(self.bounds.dtypes, repeat=2):
            if source is not destination:
                self.casts[source, destination] = self._cast(source, destination)
        return self

    def least_case(self) -> Case:
        return self._case(self.basics[0], self._sample())

    def _case(self, build: Build, array: Any, opset: int = 0) -> Case:
        b = CaseBuilder(dialect_with("", opset or self.opset), Random(0), Style())
        return b.case([build(b, b.captured(array))])

    def _verdict(self, build: Build, array: Any, opset: int = 0, exact: bool = False) -> Verdict:
        try:
            return self.prober(self._case(build, array, opset), exact)
        except Declined:
            return Verdict(Behaviour.UNKNOWN)

    def _sample(self, shape: Sequence[int] = _IMAGE, dtype: DType | None = None) -> Any:
        dtype = dtype or self.real
        numbers = np.resize([1.5, 0, -2.75, 7, 1, -0.25, 100.5], shape)
        return np.asarray(np.abs(numbers) if dtype.bounds[0] == 0 else numbers).astype(dtype.numpy)

    def _takes(self, shape: Sequence[int], opset: int = 0) -> bool:
        return any(self._verdict(each, self._sample(shape), opset).right for each in self.basics)

    def _find_basics(self) -> None:
        complaints = []
        known_half, self.prober.half = self.prober.half, True
        opsets = dict.fromkeys(
            each
            for each in (13, 17, 11, 18, 21, 9, *range(OLDEST_REWRITTEN_OPSET, _NEWEST + 1))
            if each <= _NEWEST
        )
        for self.real, self.opset in product((FLOAT, FLOAT16), opsets):
            verdicts = {build: self._verdict(build, self._sample()) for build in _BASICS.values()}
            complaints += [each.message for each in verdicts.values() if each.failed]
            if basics := [build for build, each in verdicts.items() if each.right][:2]:
                self.basics, fine = basics, self._sample() * (1 + 2.0**-13)
                self.prober.half = known_half or (self.real is FLOAT and self._loses_digits(fine))
                self.settings |= {"half_precision": True} if self.prober.half else {}
                return
        raise InputError(
            f"the executor runs none of {', '.join(_BASICS)} in any opset: {next(iter(complaints), '')}"
        )

    def _loses_digits(self, fine: Any) -> bool:
        exact = [each for each in self.basics if self._verdict(each, self._sample(), exact=True).right]
        return any(self._verdict(each, fine, exact=True).failed for each in exact[:1])

    def _opsets(self) -> tuple[int, int]:
        def reach(opsets: range) -> int:
            return [self.opset, *takewhile(lambda each: self._takes(_IMAGE, each), opsets)][-1]

        high = reach(range(self.opset + 1, _NEWEST + 1))
        low = reach(range(self.opset - 1, min(_RICH_OPSET, high) - 1, -1))
        self.opset = low = max(low, min(_RICH_OPSET, high))
        case = self.least_case()
        for version in range(onnx.IR_VERSION, 3, -1):
            verdict = self.prober(Case(replace(case.module, ir_version=version), case.feeds))
            if verdict.right:
                break
            self.settings |= {"max_ir_version": version - 1} if verdict.failed else {}
        return low, high

    def _layout(self) -> Layout:
        def shape(rank: int) -> tuple[int, ...]:
            return (1, 2, 3, 2, 2, 2, 2)[:rank] if rank != 1 else (3,)

        high = [4, *takewhile(lambda rank: self._takes(shape(rank)), range(5, _MAX_RANK + 1))][-1]
        low = [4, *takewhile(lambda rank: self._takes(shape(rank)), range(3, -1, -1))][-1]
        layout = Layout(
            low, None if high == _MAX_RANK else high, "free" if self._takes((2, 2, 3, 4)) else "one"
        )

        def takes_long(size: int) -> bool:
            return self._takes((1, 1, 2, size)) or self._takes((1, size, 2, 1))

        return layout if takes_long(_MAX_DIM) else replace(layout, max_dim=longest(takes_long, 4, _MAX_DIM))

    def _dtypes(self) -> list[DType]:
        """Those that can enter or leave a model at all."""
        uses: list[Build] = [
            *self.basics,
            lambda b, x: b.op("Cast", x, to=self.real),
            lambda b, x: b.op("Transpose", x, perm=(0, 1, 3, 2)),
            lambda b, x: b.op("Where", x, *(b.captured(self._sample() * n) for n in (1, 2))),
            lambda b, x: b.op("Gather", self._sample((128, 4)), b.op("Reshape", x, shape=[24])),
            lambda b, x: b.op("DequantizeLinear", x, np.float32(0.5), b.constant(0, x.dtype)),
        ]
        candidates = sorted(PLAIN - {BFLOAT16})
        return [
            each
            for each in candidates
            if any(self._verdict(use, self._sample(dtype=each)).right for use in uses)
        ]

    def _edges(self) -> None:
        def between_reshapes(b: CaseBuilder, x: Value) -> Value:
            return b.op("Reshape", self.basics[0](b, b.op("Reshape", x, shape=_IMAGE)), shape=x.shape)

        odd = [
            shape
            for shape in ((24,), (2, 3, 4), (2, 1, 2, 1, 3, 1, 2))
            if self.bounds.layout.refusal("", shape)
        ]
        if self.bounds.layout != Layout() and all(
            self._verdict(between_reshapes, self._sample(each)).right for each in odd
        ):
            self.settings["adapters"] = "Reshape"
        view = self._verdict(lambda b, x: b.op("Reshape", x, shape=(1, 6, 4, 1)), self._sample())
        if view.failed and self._verdict(between_reshapes, self._sample((2, 3, 4))).right:
            self.settings["bare_outputs"] = False
        if self._verdict(lambda b, x: b.constant(self._sample()), self._sample()).failed:
            self.settings["constant_outputs"] = False
            ways: dict[tuple[str, str], Build] = {
                ("Identity", "input"): lambda b, x: b.op("Identity", self._sample()),
                ("Reshape", "data"): lambda b, x: b.op("Reshape", self._sample((24,)), shape=_IMAGE),
            }
            for (code, role), build in ways.items():
                if self._verdict(build, self._sample()).failed:
                    self.denials.append((code, Denial((Clause(Measure(role, "state"), "==", "constant"),))))

    def _open_dimensions(self) -> None:
        """A batch and a length, with a Reshape by sizes that it has to read at run time."""
        b = GraphBuilder(dialect_with("", self.opset))
        x = b.input("x0", self.real, ("batch", "length", 4))
        try:
            mixed = b.op("MatMul", b.op("Sigmoid", x), self._sample((4, 6)))
            sizes = b.op("Slice", b.op("Shape", x), starts=[0], ends=[2])
            heads = b.op("Reshape", mixed, b.op("Concat", sizes, [2, 3], axis=0))
            module = b.module({"y": b.op("Softmax", b.op("Transpose", heads, perm=(0, 2, 3, 1)), axis=3)})
        except Declined:
            return
        cases = (Case(module, ({"x0": self._sample(shape)},)) for shape in ((3, 5, 4), (1, 2, 4)))
        if all(self.prober(each).right for each in cases):
            self.settings["open_dimensions"] = True

    def _arithmetic(self) -> None:
        """Integers that are computed in a narrower type, or as floats."""
        for dtype in (each for each in (INT64, INT32) if each in self.bounds.dtypes):
            small = self._sample(dtype=dtype)
            if not self._verdict(_BASICS["Add"], small).right:
                continue
            for bits, narrow in ((11, FLOAT16), (24, FLOAT), (31, INT32))[: 2 + (dtype is INT64)]:
                if self._verdict(_BASICS["Add"], small + (1 << bits), exact=True).result is Behaviour.WRONG:
                    self.computed_as[dtype] = narrow
                    break

    def _ties(self) -> None:
        """Drawn floats seldom tie, so probes would blame a TopK that is not stable on their shapes."""

        def failed(results: int) -> bool:
            b = CaseBuilder(dialect_with("", self.opset), Random(0), Style())
            rows = b.captured(self._sample((1, 1, 2, _TIED_LENGTH)))
            return self.prober(b.case(b.multi("TopK", 2, rows, k=_TIED_LENGTH // 3)[:results])).failed

        if failed(2) and not failed(1):
            self.bounds = replace(self.bounds, orders_ties=False)
            read = Clause(Measure("Indices", "use"), "==", "read")
            self.denials.append(("TopK", Denial((read,), "ties come out in another order")))

    def _cast(self, source: DType, destination: DType) -> Verdict:
        array = self._sample(dtype=source)
        array = np.abs(array) if destination.bounds[0] == 0 and BOOL not in (source, destination) else array
        return self._verdict(lambda b, x: b.op("Cast", x, to=destination), array)
