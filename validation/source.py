"""The model as its file has it, so that what `--shape`, `--fix` and `--layout` changed is checked too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from onnxlower.backend import ExecutionError, Feed, get_executor
from onnxlower.frontend import ModelSource, load
from onnxlower.ir import Array, Module, Op, live

from .bounds.estimate import ErrorBound
from .compare import Difference, Tolerance, distance
from .lockstep.slices import Sessions, Slice, Unloadable, inputs_of
from .preparing import comparable, shared_seeds

_BYTES_AT_ONCE = 1 << 26  # of weights


@dataclass(frozen=True)
class Source:
    """A model, and the arguments of `load` that changed it. Here numpy does their work, around the model as it is."""

    model: ModelSource
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    fix: Mapping[str, Any] = field(default_factory=dict)
    layouts: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def _as_it_is(self) -> Module:
        module = load(self.model)
        return comparable(module, shared_seeds(module, module)[0])

    def differences(self, changed: Module, feed: Feed, results: Sequence[Any]) -> list[Difference]:
        """Of the `results` of the `changed` model. Raises ExecutionError if the file cannot run at its sizes."""
        names, own = [port.name for port in changed.graph.ports], self._own_feed(feed)
        if not (self.fix or self.layouts or _resized_axes(self._as_it_is, own)):
            return []
        wanted = [
            np.moveaxis(each, -1, 1) if n in self.layouts else each
            for n, each in zip(names, results, strict=True)
        ]
        given = _at_other_sizes(self._as_it_is, own, wanted)
        given = [
            np.moveaxis(each, 1, -1) if n in self.layouts else each
            for n, each in zip(names, given, strict=True)
        ]
        with ExitStack() as stack:
            bound = ErrorBound(changed, get_executor("onnxruntime"), stack, None, slack=Tolerance())
            return bound.differences(feed, names, results, given)

    def _own_feed(self, feed: Feed) -> dict[str, Any]:
        own = {
            name: np.moveaxis(each, -1, 1) if name in self.layouts else each for name, each in feed.items()
        }
        inputs = self._as_it_is.graph.inputs
        sizes = dict(self.dims)
        for value in (value for value in inputs if isinstance(own.get(value.name), np.ndarray)):
            sizes |= zip(map(str, value.known_shape or ()), own[value.name].shape, strict=False)
        for value in (value for value in inputs if value.name in self.fix):
            array = np.asarray(self.fix[value.name]).astype(value.dtype.numpy)
            shape = self.shapes.get(value.name) or [
                d if isinstance(d, int) else sizes.get(str(d), 1) for d in value.known_shape or ()
            ]
            own[value.name] = array if array.ndim else np.full(shape, array)
        return own


def _resized_axes(module: Module, feed: Feed) -> dict[str, list[tuple[int, int, int]]]:
    """For each input that does not fit the file, its axes with the old size and the new one."""
    found = {}
    for value in (value for value in module.graph.inputs if isinstance(feed.get(value.name), np.ndarray)):
        sizes = enumerate(zip(value.known_shape or (), feed[value.name].shape, strict=False))
        if axes := [(axis, old, new) for axis, (old, new) in sizes if isinstance(old, int) and old != new]:
            found[value.name] = axes
    return found


def _at_other_sizes(module: Module, feed: Feed, like: Sequence[Any]) -> list[Any]:
    """A batch goes through sample by sample. Any other size goes through as it is, if the file's ops take it."""
    batches = {
        name: axes[0]
        for name, axes in _resized_axes(module, feed).items()
        if axes[0][1] == 1 or (not axes[0][0] and axes[0][1] and not axes[0][2] % axes[0][1])
    }
    counts = {new // old for _, old, new in batches.values()}
    if all(old > 1 for _, old, _ in batches.values()):  # a larger first axis need not be a batch
        with suppress(ExecutionError):
            results = streamed(module, feed)
            if list(map(np.shape, results)) == list(map(np.shape, like)):
                return results
    if len(counts) != 1 or not (count := counts.pop()):
        raise ExecutionError("the file does not run at these sizes")
    parts = {name: np.split(feed[name], count, axis) for name, (axis, _, _) in batches.items()}
    runs = [streamed(module, {**feed, **{n: each[i] for n, each in parts.items()}}) for i in range(count)]
    return [_joined(samples, each) for each, *samples in zip(like, *runs, strict=True)]


def _joined(samples: Sequence[Any], like: Any) -> Any:
    """Along the axis that grew. The model may have merged the batch with another axis, before it or after."""
    if not isinstance(like, np.ndarray) or samples[0].shape == like.shape:
        return samples[0]
    grown = [
        axis
        for axis, sizes in enumerate(zip(samples[0].shape, like.shape, strict=False))
        if len(set(sizes)) > 1
    ]
    if samples[0].size * len(samples) != like.size:
        raise ExecutionError("the file does not run at these sizes")
    axes = [grown[0], grown[0] + 1] if grown and samples[0].ndim == like.ndim else range(samples[0].ndim + 1)
    joined: list[Array] = [np.stack(samples, axis).reshape(like.shape) for axis in axes]
    return min(joined, key=lambda each: distance("", like, each).relative)


def streamed(module: Module, feed: Feed) -> list[Any]:
    """The outputs, computed with few weights in memory at a time, and with no regard to declared sizes."""
    graph, known = module.graph, inputs_of(module, feed)
    runtimes = [Sessions(get_executor(name)) for name in ("onnxruntime", "reference")]
    stretches = list(_stretches(live(graph.ops, graph.outputs)))
    last = {value: number for number, ops in enumerate(stretches) for op in ops for value in op.reads}
    last |= dict.fromkeys(graph.outputs, len(stretches))
    for number, ops in enumerate(stretches):
        reads = tuple(dict.fromkeys(value for op in ops for value in op.reads if value in known))
        part = Slice(
            module, ops, reads, tuple(v for op in ops for v in op.results if last.get(v, 0) > number)
        )
        operands = [
            np.asarray(each, order="C") if isinstance(each := known[v], np.ndarray) else each for v in reads
        ]
        try:
            results = runtimes[0].run(part, operands)
        except Unloadable:
            results = runtimes[1].run(part, operands)
        known = {v: each for v, each in known.items() if last.get(v, 0) > number} | dict(
            zip(part.makes, results, strict=True)
        )
    return [value.tensor.array() if value.tensor else known[value] for value in graph.outputs]


def _stretches(ops: Sequence[Op]) -> Iterator[tuple[Op, ...]]:
    start, size = 0, 0
    for end, op in enumerate(ops, 1):
        size += sum(value.tensor.nbytes for value in op.reads if value.tensor)
        if size >= _BYTES_AT_ONCE or end == len(ops):
            yield tuple(ops[start:end])
            start, size = end, 0
