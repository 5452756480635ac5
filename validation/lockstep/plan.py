"""What stays the same from one feed to the next: the cuts, and the segments between them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

from onnxlower.backend import Feed, exported_names
from onnxlower.ir import Module, Value

from ..interfaces import Interface
from .cuts import Cut, corresponding
from .edges import cheapest_of_each
from .segments import SegmentPair, Side, segment_pairs
from .slices import inputs_of


class Plan:
    def __init__(self, original: Module, result: Module) -> None:
        self.original, self.result = original, result
        self._interface = Interface(original, result)
        self._padded = self._interface.padding is not None
        self._cuts: dict[tuple[Value, Value], Cut] = {}
        self._dropped: set[Cut] = set()
        self._pairs: list[SegmentPair] | None = None
        self.with_edges: dict[SegmentPair, Hashable] = {}  # those that stand for all that behave as they do
        mine, theirs = original.graph, result.graph
        inputs, entries = {value.name: value for value in mine.inputs}, self._interface.recipe or {}
        sources = {each["name"]: each["from"] for each in entries.get("inputs", ())}
        pairs = ((inputs.get(sources.get(value.name, value.name)), value) for value in theirs.inputs)
        self.inputs = [Cut(own, value, value.name, is_padded=self._padded) for own, value in pairs if own]
        outputs = {port.name: value for port, value in zip(theirs.ports, theirs.outputs, strict=True)}
        adapters = {each["name"]: each for each in entries.get("outputs", ())}
        self.outputs = [
            Cut(
                value, outputs[each["from"] if each else name], name, True, True, each, is_padded=self._padded
            )
            for (name, _), value in zip(mine.ports, mine.outputs, strict=True)
            for each in [adapters.get(name)]
        ]

    @cached_property
    def names(self) -> dict[object, str]:
        return exported_names(self.original.graph)

    def start(self, feed: Feed) -> tuple[dict[Value, Any], dict[Value, Any]]:
        """The inputs of the original and of the result."""
        return inputs_of(self.original, feed), inputs_of(self.result, self._interface.fed(feed))

    @property
    def pairs(self) -> list[SegmentPair]:
        if self._pairs is None:
            mine, theirs = (Side(each, each.graph.ops) for each in (self.original, self.result))
            self._pairs = self.between(mine, theirs, self.inputs, self.outputs)
        return self._pairs

    def between(
        self,
        original: Side,
        result: Side,
        given: Sequence[Cut],
        ends: Sequence[Cut],
        kept: Collection[Cut] = (),
    ) -> list[SegmentPair]:
        """The segments that lead from the `given` cuts to the `ends`."""
        needed = [
            Side(side.module, [side.ops[place] for place in sorted(side.behind(values, lambda *_: False))])
            for side, values in ((original, [c.original for c in ends]), (result, [c.result for c in ends]))
        ]
        taken = {(cut.original, cut.result) for cut in ends}
        pairs = dict.fromkeys(corresponding(needed[0].ops, needed[1].ops))
        inner = [cut for each in pairs if each not in taken and (cut := self.cut(*each)) not in self._dropped]
        made = segment_pairs(needed[0], needed[1], given, [*inner, *ends], kept)
        self.with_edges |= cheapest_of_each(made)
        return made

    def cut(self, mine: Value, theirs: Value) -> Cut:
        if (mine, theirs) not in self._cuts:
            recorded = theirs.transposes if theirs is not mine and not mine.transposes else ()
            self._cuts[mine, theirs] = Cut(
                mine, theirs, mine.name, transposes=recorded, is_padded=self._padded
            )
        return self._cuts[mine, theirs]

    def drop(self, cuts: Iterable[Cut]) -> bool:
        """These pairs of values turned out not to correspond. False if there is nothing to drop."""
        fresh = {cut for cut in cuts if self._cuts.get((cut.original, cut.result)) is cut} - self._dropped
        if fresh:
            self._dropped |= fresh
            self._pairs, self.with_edges = None, {}
        return bool(fresh)
