"""A graph that can be edited in place, and the worklist of the ops that an edit may have affected.

Passes see immutable graphs. Between the first and the last of them the same editor lives on, so a
pass costs what it changes: an op on which some rules have failed is not tried again with them until
something that they looked at is different.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush

from onnxlower.backend import Refusal
from onnxlower.ir import Graph, Op, Symbolic, Value, is_static

# Positions sort in running order. What replaces the op at (3, LAST) stands at (3, 0, LAST), (3, 1, LAST)
# and so on, and what it holds at (3, NESTED, graph, index, LAST). So nothing is ever renumbered.
Position = tuple[int, ...]
_LAST, _NESTED = 1 << 29, -1  # parts of a position that sort after and before every index
# With more readers than this, one more or less changes no rule's mind.
MAX_READERS = 32


@dataclass(eq=False, slots=True)
class Block:
    """One graph, the main one or a nested one. It reads its own outputs."""

    graph: Graph  # as it last was
    holder: Site | None
    nodes: dict[Position, Site] = field(default_factory=dict)
    changed: bool = False


@dataclass(eq=False, slots=True)
class Site:
    """The place of one op."""

    op: Op
    position: Position
    block: Block
    generation: int = 0  # how many rewrites lie between it and an op that its pass began with
    nested: tuple[Block, ...] = ()
    tried: tuple[Hashable, ...] = ()  # what has been tried on it in vain since it was last invalidated
    outdated: bool = False  # an operand has been replaced, or a nested graph has changed
    alive: bool = True
    refusals: list[Refusal] | None = None  # the target's, once it has been asked

    def precedes(self, other: Site) -> bool:
        """Whether its results are defined wherever the other one runs."""
        return self.position < other.position and encloses(self.block, other.block)


def encloses(outer: Block, inner: Block) -> bool:
    while inner is not outer and inner.holder is not None:
        inner = inner.holder.block
    return inner is outer


class GraphEditor:
    def __init__(self, graph: Graph) -> None:
        self.definers: dict[Value, Site] = {}
        self.readers: dict[Value, dict[Site | Block, int]] = {}  # with how often each reads it
        self.equal_ops: dict[Hashable, Site] = {}  # for merging equal ops
        self._replaced: dict[Value, Value] = {}
        self._formals: dict[Value, Block] = {}
        self._sized: dict[
            str, dict[Symbolic, dict[Value, int]]
        ] = {}  # by symbol: who has a size, on which axis
        # Nodes to wake when a value's producer changes, and when its readers do.
        self._watching_producer: dict[Value, set[Site]] = {}
        self._watching_readers: dict[Value, set[Site]] = {}
        self._pruned = False
        self._waiting: dict[Position, Site] = {}
        self._heap: list[Position] = []  # of those
        self._blocks: list[Block] = []
        self.inputs = frozenset(graph.inputs)
        self.main = self._opened(graph, None, ())

    def __del__(self) -> None:
        """Sites and blocks refer to each other, so they would keep the weights until a full collection."""
        for block in self._blocks:
            block.nodes, block.holder = {}, None

    # Questions

    def current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def nodes(self, block: Block | None = None) -> Iterator[Site]:
        for node in (block or self.main).nodes.values():
            for nested in node.nested:
                yield from self.nodes(nested)
            yield node

    def use_count(self, value: Value) -> int:
        """0, 1, or 2 for any more."""
        readers = self.readers.get(value, {})
        return min(2, sum(readers.values()) if len(readers) < 2 else 2)

    def is_output(self, value: Value) -> bool:
        return any(isinstance(reader, Block) for reader in self.readers.get(value, ()))

    def sizes_with(self, symbol: str) -> Iterable[Symbolic]:
        return self._sized.get(symbol, {}).keys()

    def size_source(self, dim: Symbolic, at: Site) -> tuple[Value, int] | None:
        """A value that is defined before a node and has this size, with the axis."""
        for value, axis in self._sized.get(dim.symbols[0], {}).get(dim, {}).items():
            definer = self.definers.get(value)
            if definer.precedes(at) if definer else encloses(self._formals[value], at.block):
                return value, axis
        return None

    # The worklist

    def enqueue(self, node: Site) -> None:
        if node.position not in self._waiting:
            self._waiting[node.position] = node
            heappush(self._heap, node.position)

    def next(self) -> Site | None:
        """The earliest node that waits, so that an op's operands are always done before it."""
        while self._heap:
            node = self._waiting.pop(heappop(self._heap))
            if node.alive:
                return node
        return None

    def next_after_pruning(self) -> Site | None:
        self.prune()
        return self.next()

    def watch(self, node: Site, producers_of: Iterable[Value], readers_of: Iterable[Value]) -> None:
        for value in producers_of:
            if value not in node.op.inputs:  # the readers of a value are woken anyway
                self._watching_producer.setdefault(value, set()).add(node)
        for value in readers_of:
            self._watching_readers.setdefault(value, set()).add(node)

    def invalidate(self, node: Site) -> None:
        if node.alive:
            node.tried, node.refusals = (), None
            self.enqueue(node)

    def _wake_readers(self, value: Value) -> None:
        for reader in self.readers.get(value, ()):
            if type(reader) is Site:
                self.invalidate(reader)
        for node in self._watching_producer.pop(value, ()):
            self.invalidate(node)

    def _readers_changed(self, value: Value) -> None:
        if value in self._watching_readers and len(self.readers.get(value, ())) <= MAX_READERS:
            for node in self._watching_readers.pop(value):
                self.invalidate(node)

    # Edits

    def put(self, node: Site, ops: list[Op], aliases: dict[Value, Value]) -> list[Site]:
        """Let some ops, or some values that exist already, take a node's place."""
        stem = node.position[:-1]
        added = [self._added(op, (*stem, index, _LAST), node.block) for index, op in enumerate(ops)]
        for each in added:
            each.generation = node.generation + 1
            self.enqueue(each)
            for block in each.nested:
                self._pruned = False
                for inner in self.nodes(block):
                    self.enqueue(inner)
        for old, new in aliases.items():
            self.replace(old, new)
        for value in node.op.outputs:
            if value is not None and value not in aliases:
                self._wake_readers(value)
        self._remove(node)
        return added

    def replace(self, old: Value, new: Value) -> None:
        """Make all that read one value read another. Each op is brought up to date on its turn."""
        self._replaced[old] = new = self.current(new)
        self._wake_readers(old)
        for reader, count in self.readers.pop(old, {}).items():
            self._read(new, reader, count)
            if isinstance(reader, Site):
                reader.outdated = True
            else:
                self._touch(reader)

    def update(self, node: Site, op: Op) -> None:
        """Put in the op as it is on the current operands. Its results may have become better typed."""
        old, node.op, node.outdated = node.op, op, False
        self._touch(node.block)
        for before, after in zip(old.outputs, op.outputs, strict=True):
            if before is not None and after is not None and after is not before:
                self._undefine(before, node)
                self._define(after, node)
                self.replace(before, after)
            elif after is not None:
                self._wake_readers(after)

    def relabel(self, node: Site, op: Op) -> None:
        """Put in an op that reads, makes and means the same, so that no neighbour need notice."""
        node.op = op
        self._touch(node.block)

    def prune(self) -> None:
        """Remove the ops on which no output depends."""
        if self._pruned:  # since then, each edit has removed what it stranded
            return
        for node in list(self.nodes()):
            if node.alive and self._is_dead(node):
                self._remove(node)
        self._pruned = True

    def frozen(self, block: Block) -> Graph:
        if block.changed:
            ops = tuple(block.nodes[position].op for position in sorted(block.nodes))
            outputs = tuple(map(self.current, block.graph.outputs))
            block.graph, block.changed = replace(block.graph, ops=ops, outputs=outputs), False
        return block.graph

    def _opened(self, graph: Graph, holder: Site | None, stem: Position) -> Block:
        block = Block(graph, holder)
        self._blocks.append(block)
        for value in graph.inputs:
            self._formals[value] = block
            self._note_sizes(value)
        for index, op in enumerate(graph.ops):
            self._added(op, (*stem, index, _LAST), block)
        for value in graph.outputs:
            self._read(self.current(value), block, 1)
            block.changed |= value in self._replaced
        return block

    def _added(self, op: Op, position: Position, block: Block) -> Site:
        node = block.nodes[position] = Site(op, position, block)
        for value in op.inputs:
            if value is not None:
                if value in self._replaced:
                    value, node.outdated = self.current(value), True
                self._read(value, node, 1)
        if op.attrs.graphs:
            stem = (*position[:-1], _NESTED)
            node.nested = tuple(
                self._opened(each, node, (*stem, i)) for i, each in enumerate(op.attrs.graphs)
            )
            node.outdated |= any(each.changed for each in node.nested)
        for value in op.outputs:
            if value is not None:
                self._define(value, node)
        return node

    def _define(self, value: Value, node: Site) -> None:
        if value not in self.definers:
            self._note_sizes(value)
        self.definers[value] = node

    def _undefine(self, value: Value, node: Site) -> None:
        if self.definers.get(value) is node:  # else its replacement has taken the value over
            del self.definers[value]
            if self._sized:
                for _, dim, symbol in _open_sizes(value):
                    self._sized[symbol][dim].pop(value, None)

    def _note_sizes(self, value: Value) -> None:
        if not is_static(value.known_shape or ()):
            for axis, dim, symbol in _open_sizes(value):
                self._sized.setdefault(symbol, {}).setdefault(dim, {}).setdefault(value, axis)

    def _read(self, value: Value, reader: Site | Block, count: int) -> None:
        readers = self.readers.setdefault(value, {})
        readers[reader] = readers.get(reader, 0) + count
        if value in self._watching_readers:
            self._readers_changed(value)

    def _is_dead(self, node: Site) -> bool:
        return self.readers.keys().isdisjoint(node.op.outputs)

    def _remove(self, first: Site) -> None:
        """Take a node out, and in turn the nodes that only it needed."""
        self._touch(first.block)
        pending = [first]
        while pending:
            node = pending.pop()
            if not node.alive:
                continue
            node.alive, node.block.changed = False, True
            del node.block.nodes[node.position]
            if node.block.holder and node.block.holder.alive:
                self._touch(node.block)
            for value in node.op.results:
                self._undefine(value, node)
            pending += self._unread(node, node.op.inputs)
            for block in node.nested:
                pending += [*block.nodes.values(), *self._unread(block, block.graph.outputs)]

    def _unread(self, reader: Site | Block, values: Iterable[Value | None]) -> list[Site]:
        """Withdraw a reader, and return the nodes that this leaves dead."""
        dead = []
        for given in filter(None, values):
            value = self.current(given)
            readers = self.readers.get(value)
            if readers is not None and readers.pop(reader, 0):
                if not readers:
                    del self.readers[value]
                    if (definer := self.definers.get(value)) and self._is_dead(definer):
                        dead.append(definer)
                self._readers_changed(value)
        return dead

    def _touch(self, block: Block) -> None:
        block.changed = True
        if block.holder is not None:
            block.holder.outdated = True
            self.invalidate(block.holder)


def _open_sizes(value: Value) -> Iterator[tuple[int, Symbolic, str]]:
    for axis, dim in enumerate(value.known_shape or ()):
        if isinstance(dim, Symbolic):
            yield from ((axis, dim, symbol) for symbol in dim.symbols)
