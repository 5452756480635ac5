"""onnxruntime's calibration, and its insertion of quantizers."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..backend import Feed, exported_names, onnxruntime, save, to_proto
from ..frontend import load
from ..ir import FLOAT, Graph, GraphBuilder, Module, Op, Value, element_dtype
from .schemes import Scheme


@contextmanager
def _quantization() -> Iterator[Any]:
    """It logs advice for its own command line."""
    onnxruntime()
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield import_module("onnxruntime.quantization")
    finally:
        logging.disable(before)


def with_names(module: Module) -> Module:
    """Each op and each value has a name of its own, by which the quantizer is told of it."""
    graph, names, changes = module.graph, exported_names(module.graph), dict[Value, Value]()
    ops, taken = [], set[str]()
    for op in graph.ops:
        name = names.get(op) or names[op.results[0]]
        taken.add(name := name if name not in taken else f"{name} {len(taken)}")
        changes |= {value: replace(value, name=names[value]) for value in op.results}
        op = op.substituted(changes)
        ops.append(replace(op, name=name, outputs=tuple(value and changes[value] for value in op.outputs)))
    return module.with_graph(
        replace(graph, ops=tuple(ops), outputs=tuple(changes.get(v, v) for v in graph.outputs))
    )


class _Reader:
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


class Calibration:
    """The least and the greatest of each float tensor, by name."""

    def __init__(self, module: Module, feeds: Sequence[Feed], folder: Path) -> None:
        save(module, folder / "float.onnx")
        with _quantization() as tools:
            calibrator = tools.create_calibrator(folder / "float.onnx", None, str(folder / "watched.onnx"))
            calibrator.collect_data(_Reader(feeds))
            self.found = calibrator.compute_data()

    def extent(self, value: Value) -> tuple[float, float] | None:
        if value.name not in self.found:
            return None
        low, high = self.found[value.name].range_value
        return float(low.min()), float(high.max())


def with_quantizers(
    module: Module, calibration: Calibration, scheme: Scheme, spared: Collection[Op]
) -> Module:
    """The result's ops know nothing of where they came from."""
    graph, copies = _with_copies(module, spared)
    with _quantization() as tools:
        extents = {
            **calibration.found.data,
            **{copy: calibration.found[name] for copy, name in copies.items()},
        }
        ranges = tools.calibrate.TensorsData(
            calibration.found.calibration_method,
            {
                name: tuple(end * np.float32(scheme.headroom) for end in each.range_value)
                for name, each in extents.items()
            },
        )
        activations = tools.QuantType["Q" + str(scheme.activations).replace("int", "Int").replace("u", "U")]
        chosen = [op for op in module.graph.ops if op not in spared and _has_floats(op)]
        options = {
            "ActivationSymmetric": scheme.symmetric,
            "QuantizeBias": scheme.bias,
            "ForceQuantizeNoInputCheck": True,
        }
        quantizer = tools.QDQQuantizer(
            to_proto(module.with_graph(graph)),
            scheme.per_channel,
            scheme.reduced_range,
            tools.QuantType.QInt8,
            activations,
            ranges,
            [op.name for op in chosen] or ["none"],
            [],
            sorted({op.kind.type for op in chosen}) or ["none"],
            options,
        )
        quantizer.quantize_model()
    proto: onnx.ModelProto = quantizer.model.model
    tools.onnx_model.ONNXModel(proto).topological_sort()
    return _without_copies(load(proto), copies)


def _has_floats(op: Op) -> bool:
    if not (op.operands and op.outputs[0] and op.kind.standard) or op.attrs.graphs:
        return False
    return element_dtype(op.input.type) is FLOAT and op.code not in ("Cast", "Shape", "Size")


def _with_copies(module: Module, spared: Collection[Op]) -> tuple[Graph, dict[str, str]]:
    """It quantizes a tensor for all its readers. So where one that is spared reads it too, the others get a copy."""
    graph, b, copies = module.graph, GraphBuilder(module.dialect), dict[Value, Value]()
    kept = {value for op in spared for value in op.operands if value.tensor is None}
    kept |= {value for value in graph.outputs if graph.producer(value) in spared}
    kept = {value for value in kept if graph.producer(value) in spared or value in graph.inputs}
    for op in graph.ops:
        shared = (
            [] if op in spared else [v for v in op.operands if v in kept and element_dtype(v.type) is FLOAT]
        )
        for value in (value for value in shared if value not in copies):
            b.op("Identity", value)
            copies[value] = Value(f"{value.name} copy", value.type)
            b.ops[-1] = replace(b.ops[-1], outputs=(copies[value],), name=copies[value].name)
        b.ops.append(op.rewired([copies[v] if v in shared else v for v in op.inputs]))
    return replace(graph, ops=tuple(b.ops)), {copy.name: value.name for value, copy in copies.items()}


def _without_copies(module: Module, copies: Mapping[str, str]) -> Module:
    graph = module.graph
    changes = {op.output: op.input for op in graph.ops if op.name in copies}
    return module.with_graph(
        replace(graph, ops=tuple(op for op in graph.ops if op.name not in copies)).substituted(changes)
    )
