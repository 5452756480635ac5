"""Whether an op may stay, as one stage of lowering sees it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnxlower.backend import BackendHandler, Cause, Refusal, Surroundings
from onnxlower.ir import Dialect, Module, Op, Value, is_adapter

from .attempts import Rewrite
from .context import Run
from .graph_editor import Block, Site
from .transaction import Transaction

# An edge has a Cast and a Reshape or two. Following longer chains would make them cost their length squared.
_MAX_ADAPTERS = 16


def is_stale(op: Op, dialect: Dialect) -> bool:
    """Whether the op is in a version other than the one that the opset has."""
    kind = op.kind
    return kind.standard and dialect.kind(kind.type, kind.domain) is not kind


@dataclass(frozen=True, eq=False)
class Legality:
    """A target's refusals of some kinds. Staging them keeps layout out of the way until last.

    Without a handler only the opset is judged, and other `calls` are refused too, since their bodies would stay behind.
    """

    handler: BackendHandler | None
    causes: frozenset[Cause] = frozenset(Cause)
    calls: frozenset[tuple[str, str, str]] = frozenset()

    def all_refusals(self, op: Op, around: Surroundings) -> list[Refusal]:
        left_behind = self.handler is None and op.kind.function and op.kind.function.key not in self.calls
        if left_behind or is_stale(op, around.dialect):
            opset = around.dialect.opset
            return [Refusal(Cause.OPSET, f"opset {opset} has no such {op.kind.type}", limit=(opset, opset))]
        return list(self.handler.refusals(op, around)) if self.handler else []

    def refusals(self, op: Op, around: Surroundings) -> list[Refusal]:
        found = self.all_refusals(op, around)
        return found and [each for each in found if each.cause in self.causes]

    def of_node(self, node: Site, run: Run) -> list[Refusal]:
        """All the refusals of an op of the graph. The target is asked again only once the op is invalidated."""
        if self.handler is not run.target.handler or self.handler is None:
            return self.all_refusals(node.op, run)
        if node.refusals is None:
            node.refusals = self.all_refusals(node.op, run)
        return node.refusals

    def refuses(self, node: Site, run: Run) -> bool:
        found = self.of_node(node, run)
        return bool(found) and any(each.cause in self.causes for each in found)

    def refused(self, module: Module, run: Run) -> Iterator[Op]:
        run.focus(module)
        return (node.op for node in run.editor.nodes() if self.refuses(node, run))

    def is_legal(self, op: Op, transaction: Transaction) -> bool:
        return not self.refusals(op, transaction) or self.enters(op, transaction)

    def enters(self, op: Op, transaction: Transaction) -> bool:
        """Whether the op is one of the adapters behind an input, which are free."""
        source: Op | None = op
        for _ in range(_MAX_ADAPTERS):
            if source is None or not self._adapts(source):
                return False
            if source.input in transaction.run.editor.inputs:
                return self._may_adapt(source, transaction)
            source = transaction.producer(source.input)
        return False

    def _may_adapt(self, first: Op, transaction: Transaction) -> bool:
        if self.handler is None or self.handler.adapts_shared_inputs:
            return True
        return all(
            each is transaction.node or (isinstance(each, Site) and each.op is first)
            for each in transaction.readers(first.input)
        )

    def leaves(self, op: Op, transaction: Transaction) -> bool:
        """Whether the op is one of the adapters that feed only outputs."""
        if not self._adapts(op):
            return False
        pending: list[Value] = [op.output]
        for value in pending:
            for reader in transaction.readers(value):
                if isinstance(reader, Block):
                    if reader.holder is not None:
                        return False
                elif reader.block.holder is None and self._adapts(reader.op) and len(pending) < _MAX_ADAPTERS:
                    pending.append(reader.op.output)
                else:
                    return False
        return True

    def _adapts(self, op: Op) -> bool:
        return self.handler is not None and self.handler.is_adapter(op)

    def takes_all(self, op: Op, found: Rewrite, transaction: Transaction) -> bool:
        return all(self.is_legal(each, transaction) for each in found.ops)

    def allows(self, op: Op, found: Rewrite, transaction: Transaction) -> bool:
        """Clean-up never brings in an illegal op, but for one that was there: a bridge may only become bridges."""
        illegal = [each for each in found.ops if not self.is_legal(each, transaction)]
        if not illegal and (found.ops or not self._keeps_apart(op, found, transaction)):
            return True
        return bool(self.refusals(op, transaction)) and (not is_adapter(op) or all(map(is_adapter, illegal)))

    def _keeps_apart(self, op: Op, found: Rewrite, transaction: Transaction) -> bool:
        """Whether an op that changes nothing stands between two that the target refuses side by side."""
        if len(op.results) != 1 or (source := found.results[0]) is None or source.tensor is not None:
            return False
        readers = (each.op for each in transaction.readers(op.output) if isinstance(each, Site))
        return any(
            self.refusals(each.substituted({op.output: source}), transaction)
            and not self.refusals(each, transaction)
            for each in readers
        )
