"""Brings a model of opset 6 or below to opset 7, the oldest whose operators are defined here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnxlower.ir import (
    OLDEST_REWRITTEN_OPSET,
    Declined,
    Dialect,
    DType,
    Graph,
    GraphBuilder,
    Module,
    Op,
    Value,
    refined,
    require,
)

from ..engine import Run

Settings = dict[str, Any]
# Hints for the runtimes of the time. They change no result.
_HINTS = ("consumed_inputs", "output_sequence")
# Values that the oldest versions left out, or spelt otherwise.
_OLD_DEFAULTS: dict[str, Settings] = {"Concat": {"axis": 1}, "GRU": {"direction": "forward"}}


def upgraded(module: Module, run: Run) -> Module:
    """A model that cannot be upgraded stays as it is, with a note that says why."""
    if not 0 < module.opset < OLDEST_REWRITTEN_OPSET:
        return module
    upgrade = _Upgrade(module.dialect.with_opsets({"": OLDEST_REWRITTEN_OPSET}))
    try:
        graph = upgrade.copied(module.graph)
    except Declined as declined:
        run.note("stayed", f"the model stays in opset {module.opset}: {declined.reason}")
        return module
    run.note("upgraded", f"the model had opset {module.opset}")
    run.adopt(module := replace(module, graph=graph, dialect=upgrade.dialect))
    return module


class _Upgrade(GraphBuilder):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self.values: dict[Value, Value] = {}

    def copied(self, graph: Graph) -> Graph:
        outer, self.ops = self.ops, []
        for op in graph.ops:
            try:
                self._copy(op)
            except Declined as declined:
                raise Declined(f"{op.kind.type} {op.label!r}: {declined.reason}") from None
        inner, self.ops = self.ops, outer
        return replace(graph, ops=tuple(inner), outputs=tuple(self.values.get(v, v) for v in graph.outputs))

    def _copy(self, op: Op) -> None:
        inputs = [value and self.values.get(value, value) for value in op.inputs]
        attrs = op.attrs.with_graphs(self.copied)
        require(op.kind.function is None, "it is a function of the model's own")
        if op.kind.domain or not op.kind.standard:
            self.emit(op.kind, inputs, attrs, len(op.outputs))
        else:
            changed = op.kind.defaults if op.kind.type == "Selu" else {}  # its constants gained digits
            settings = _OLD_DEFAULTS.get(op.kind.type, {}) | {**changed, **attrs}
            self._restate(op, inputs, {name: item for name, item in settings.items() if name not in _HINTS})
        made = self.ops.pop()
        outputs = [
            old and refined(old, (new.type, new.content), ())
            for old, new in zip(op.outputs, made.results, strict=True)
        ]
        self.values.update((old, new) for old, new in zip(op.outputs, outputs, strict=True) if old and new)
        self.ops.append(Op(made.kind, made.inputs, tuple(outputs), made.attrs, op.name, None, op.notes))

    def _restate(self, op: Op, inputs: list[Any], settings: Settings) -> None:
        code, version = op.kind.type, op.kind.version
        if "is_test" in op.kind.attribute_types:
            # Exporters often left the flag out. Without further results, runtimes then ran it as at inference.
            require(settings.pop("is_test", 0) or len(op.results) == 1, "it is in training mode")
        self._broadcast_explicitly(op, inputs, settings)
        if code == "Cast" and isinstance(settings["to"], str):
            settings["to"] = DType.parse(settings["to"])
        elif code == "Pad" and version < 2:
            settings["pads"] = settings.pop("paddings")
        elif code == "Split" and len(inputs) > 1:
            settings["split"] = inputs.pop()
        elif code == "Tile" and version < 6:
            axis, count = inputs.pop().scalar, inputs.pop().scalar
            require(None not in (axis, count), "its count or axis is not a constant")
            settings["repeats"] = [
                int(count) if each == int(axis) % inputs[0].rank else 1 for each in range(inputs[0].rank)
            ]
        elif code == "Upsample":
            settings["scales"] = (1, 1, settings.pop("height_scale"), settings.pop("width_scale"))
            settings["mode"] = settings.get("mode", "nearest").removeprefix("bi")
        elif code in ("LpPool", "GlobalLpPool") and version < 2:
            require(settings.get("p", 2) % 1 == 0, "its p has a fraction")
        self.multi(code, len(op.outputs), *inputs, **settings)

    def _broadcast_explicitly(self, op: Op, inputs: list[Any], settings: Settings) -> None:
        if settings.pop("broadcast", 0) and op.kind.type != "Gemm" and "axis" in settings:
            inputs[1] = self._from_axis(inputs[1], inputs[0], settings["axis"])
        if "broadcast" in op.kind.attribute_types:
            settings.pop("axis", None)
        if op.kind.type == "PRelu" and inputs[1].rank == 1 and inputs[0].rank > 2:
            inputs[1] = self._from_axis(inputs[1], inputs[0], 1)

    def _from_axis(self, operand: Value, full: Value, axis: int) -> Value:
        """An operand whose axes were matched from `axis` on, for broadcasting that matches from the end."""
        missing = full.rank - axis % max(full.rank, 1) - operand.rank
        if missing <= 0 or not operand.rank:
            return operand
        return self.op("Unsqueeze", operand, axes=range(operand.rank, operand.rank + missing))
