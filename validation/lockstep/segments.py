"""Cuts two models into pairs of slices that end in the same values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from onnxlower.ir import FLOAT16, Module, Op, Trait, Value, element_dtype

from ..compare import Difference
from ..effort import work_of
from ..verdict import Place
from .cuts import Cut
from .slices import Slice

_NEARBY = 32  # ops; a result that computes a value again starts no further back
_WEIGHTS_AT_ONCE = 1 << 24  # bytes
_MUCH_SHARED = 16  # ops; two segments that have so many in common, and half of theirs, become one


@dataclass(eq=False)
class SegmentPair:
    """Both slices make the values of the `cuts`, in order. The original's may make more, for later ones."""

    original: Slice
    result: Slice
    cuts: tuple[Cut, ...]
    sources: tuple[Cut | None, ...]  # of what the result reads
    last_reads: list[Value] = field(default_factory=list)  # of the original: no later pair needs them
    last_result_reads: list[Value] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [cut.name for cut in self.cuts]

    @cached_property
    def work(self) -> float:
        return sum(
            work_of(op) for op in self.original.ops if op.has(Trait.CONTRACTS) or op is self.original.ops[-1]
        )

    @cached_property
    def narrowed(self) -> set[Value]:
        """The original's operands that the result reads in float16."""
        return {cut.original for cut in self.sources if cut and element_dtype(cut.result.type) is FLOAT16}

    @cached_property
    def is_unchanged(self) -> bool:
        """Whether the same ops read and make the same values."""
        mine, theirs = self.original, self.result
        if len(mine.ops) != len(theirs.ops) or any(cut.adapter for cut in self.cuts):
            return False
        if tuple(cut and cut.original for cut in self.sources) != mine.reads:
            return False
        if len(mine.makes) > len(self.cuts):
            mine = Slice(mine.module, mine.ops, mine.reads, mine.makes[: len(self.cuts)])
        return mine.is_like(theirs)

    def aligned(self, wants: Sequence[Any], gots: Sequence[Any]) -> list[Any]:
        return [cut.aligned(want, got) for cut, want, got in zip(self.cuts, wants, gots, strict=False)]

    def place(
        self, cut: Cut, difference: Difference, names: Mapping[object, str], operands: Sequence[Any]
    ) -> Place:
        mine, theirs = (
            next((op for op in part.ops if value in op.outputs), None)
            for part, value in ((self.original, cut.original), (self.result, cut.result))
        )
        rules = (rule for op in reversed(self.result.ops) if op.origin for rule in op.origin.rules)
        given = zip(self.original.reads, operands, strict=True)
        return Place(
            difference,
            mine.label if mine else cut.name,
            mine.code if mine else "the output",
            theirs.label if theirs else "",
            tuple(dict.fromkeys(rules)),
            {names.get(value, value.name): array for value, array in given},
        )


class Side:
    """Ops of one model, in running order."""

    def __init__(self, module: Module, ops: Sequence[Op]) -> None:
        self.module, self.ops = module, ops
        self.places = {value: place for place, op in enumerate(ops) for value in op.results}

    def behind(self, makes: Iterable[Value], stops: Callable[[Value, Op | None], bool]) -> set[int]:
        """The places of the ops that make these values. `stops` gets a value and its reader."""
        found: set[int] = set()
        pending: list[tuple[Value, Op | None]] = [(value, None) for value in makes]
        while pending:
            value, reader = pending.pop()
            place = self.places.get(value)
            if place is not None and place not in found and not stops(value, reader):
                found.add(place)
                pending += ((each, self.ops[place]) for each in self.ops[place].reads)
        return found

    def reads(self, places: Collection[int], makes: Iterable[Value]) -> tuple[Value, ...]:
        read = [*(value for place in sorted(places) for value in self.ops[place].reads), *makes]
        return tuple(dict.fromkeys(v for v in read if v.tensor is None and self.places.get(v) not in places))

    def slice(self, places: Collection[int], reads: tuple[Value, ...], makes: Iterable[Value]) -> Slice:
        return Slice(self.module, tuple(self.ops[place] for place in sorted(places)), reads, tuple(makes))

    def leading_to(self, value: Value) -> Slice:
        places = self.behind([value], lambda *_: False)
        return self.slice(places, self.reads(places, [value]), [value])

    def stretches(self, makes: Sequence[Value]) -> list[tuple[Slice, list[Value]]]:
        """All its ops as slices with few weights, each with the values that no later one reads."""
        groups, size = [list[int]()], 0
        for place, op in enumerate(self.ops):
            if size >= _WEIGHTS_AT_ONCE:
                groups, size = [*groups, []], 0
            groups[-1].append(place)
            size += sum(value.tensor.nbytes for value in op.operands if value.tensor)
        reads = [self.reads(set(each), makes if each is groups[-1] else ()) for each in groups]
        last = {value: number for number, read in enumerate(reads) for value in read if value in self.places}
        found = []
        for number, (places, read) in enumerate(zip(groups, reads, strict=True)):
            made = (value for place in places for value in self.ops[place].results if value in last)
            part = self.slice(places, read, makes if places is groups[-1] else made)
            found.append(
                (part, [value for value in read if last.get(value) == number and value not in makes])
            )
        return found

    def descends(self, value: Value, ancestors: Collection[Value]) -> bool:
        pending = [value]
        for _ in range(_NEARBY):
            if pending and (place := self.places.get(pending.pop(0))) is not None:
                pending += (each for each in self.ops[place].reads if each.tensor is None)
                if any(each in ancestors for each in self.ops[place].reads):
                    return True
        return False

    @cached_property
    def sizes(self) -> set[Value]:
        """The values that depend on shapes, and on no other data."""
        found: set[Value] = set()
        for op in self.ops:
            read = [value for value in op.reads if value.tensor is None]
            if op.has(Trait.READS_ONLY_SHAPE) or (read and found.issuperset(read)):
                found.update(op.results)
        return found

    @cached_property
    def foldable(self) -> set[Value]:
        """The values that depend on constants alone."""
        found: set[Value] = set()
        for op in self.ops:
            read = (value for value in op.reads if value.tensor is None)
            if found.issuperset(read) and not op.has(Trait.RANDOM):
                found.update(op.results)
        return found


@dataclass
class _Draft:
    cuts: list[Cut]
    mine: set[int]
    theirs: set[int]
    sources: dict[Value, Cut | None]


class _Planner:
    def __init__(self, original: Side, result: Side, given: Iterable[Cut]) -> None:
        self.original, self.result = original, result
        self.known = {cut.result: cut for cut in given}
        self.at_cuts = {cut.original for cut in self.known.values()}
        self.first_made: dict[int, _Draft] = {}  # by the place of each op of the original
        self.drafts: list[_Draft] = []

    def add(self, cuts: list[Cut]) -> None:
        draft = self._drafted(cuts)
        if self.drafts and _share_much(self.drafts[-1], draft):
            draft = self._drafted([*self._taken_back(), *cuts])
        self.drafts.append(draft)
        for cut in draft.cuts:
            self.known.setdefault(cut.result, cut)
            self.at_cuts.add(cut.original)
        for place in draft.mine:
            self.first_made.setdefault(place, draft)

    def _taken_back(self) -> list[Cut]:
        last = self.drafts.pop()
        for cut in last.cuts:
            self.at_cuts.discard(cut.original)
            if self.known.get(cut.result) is cut:
                del self.known[cut.result]
        self.first_made = {place: each for place, each in self.first_made.items() if each is not last}
        return last.cuts

    def _drafted(self, cuts: list[Cut]) -> _Draft:
        makes, original = [cut.result for cut in cuts], self.original
        theirs = self.result.behind(makes, lambda value, _: value in self.known)
        sources = {value: self.known.get(value) for value in self.result.reads(theirs, makes)}
        read = {cut.original for cut in sources.values() if cut}

        def stops(value: Value, reader: Op | None) -> bool:
            """What the result computes again is computed again here, so that its rounding counts."""
            if original.places[value] not in self.first_made:
                return False
            if value in read or value in original.sizes or (reader and reader.has(Trait.READS_ONLY_SHAPE)):
                return True
            if value in original.foldable:  # so the result has it among its own constants
                return False
            # A quantizer is left out if the result has no use for it.
            left_out = original.ops[original.places[value]].code == "QuantizeLinear"
            return value in self.at_cuts and not left_out and not original.descends(value, read)

        return _Draft(cuts, original.behind((cut.original for cut in cuts), stops), theirs, sources)

    def pairs(self) -> list[SegmentPair]:
        reads = [self.original.reads(each.mine, (cut.original for cut in each.cuts)) for each in self.drafts]
        more: dict[int, dict[Value, None]] = defaultdict(dict)
        for value in (value for each in reads for value in each if value not in self.at_cuts):
            if value in self.original.places:
                more[id(self.first_made[self.original.places[value]])][value] = None
        return [
            SegmentPair(
                self.original.slice(each.mine, read, [*(c.original for c in each.cuts), *more[id(each)]]),
                self.result.slice(each.theirs, tuple(each.sources), (cut.result for cut in each.cuts)),
                tuple(each.cuts),
                tuple(each.sources.values()),
            )
            for each, read in zip(self.drafts, reads, strict=True)
        ]


def _share_much(earlier: _Draft, later: _Draft) -> bool:
    """As the outputs of a model do that has kept no names. Apart, each would compute it all."""
    shared = len(earlier.mine & later.mine)
    return shared >= _MUCH_SHARED and 2 * shared > len(earlier.mine)


def segment_pairs(
    original: Side, result: Side, given: Sequence[Cut], cuts: Iterable[Cut], kept: Collection[Cut] = ()
) -> list[SegmentPair]:
    """In the original's order. The `given` values are there at the start, and stay, as the `kept` ones do."""
    groups: dict[int, list[Cut]] = defaultdict(list)
    for cut in cuts:
        groups[original.places.get(cut.original, len(original.ops))].append(cut)
    planner = _Planner(original, result, given)
    for place in sorted(groups):
        planner.add(groups[place])
    pairs = planner.pairs()
    mine = {v: pair for pair in pairs for v in (*pair.original.makes, *pair.original.reads)}
    theirs = {v: pair for pair in pairs for v in (*pair.result.makes, *pair.result.reads)}
    for value in mine.keys() & original.places.keys() - {cut.original for cut in kept}:
        mine[value].last_reads.append(value)
    for value in theirs.keys() & result.places.keys() - {cut.result for cut in kept}:
        theirs[value].last_result_reads.append(value)
    return pairs
