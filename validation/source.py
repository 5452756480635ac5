"""The model as its file has it, so that the importer is checked too, with what `--shape`, `--fix` and `--layout` change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxlower.backend import ExecutionError, Feed, get_executor, run_file
from onnxlower.frontend import open_model
from onnxlower.ir import Array, Module, TensorType, dim_named, is_quantizer, protos

from .bounds.estimate import ErrorBound
from .bounds.instrument import half_results
from .compare import Difference, Tolerance, distance
from .preparing import ACCURACY_LEVEL, lent_draws

# Between two runs of the same ops. Where values are stored in float16 or quantized, a cut moves them more.
_SLACK, _COARSE_SLACK = Tolerance(), Tolerance(3e-2, coarse=True)
_Change = tuple[int, int, int]  # an axis, with its old size and its new one


@dataclass(frozen=True)
class Source:
    """A file, and the arguments of `load` that changed it. Here numpy does their work, around the file as it is."""

    file: Path
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    fix: Mapping[str, Any] = field(default_factory=dict)
    layouts: Mapping[str, Any] = field(default_factory=dict)

    def differences(self, changed: Module, feed: Feed, results: Sequence[Any]) -> list[Difference]:
        """Of the `results` of the `changed` model. Raises ExecutionError if the file cannot run at its sizes."""
        names, random = [port.name for port in changed.graph.ports], lent_draws(changed)
        given = self._results(feed, self._with_channels(names, results, -1, 1))
        coarse = half_results(changed) or any(map(is_quantizer, changed.graph.walk()))
        with ExitStack() as stack:
            bound = ErrorBound(
                changed, get_executor("onnxruntime"), stack, None, slack=_COARSE_SLACK if coarse else _SLACK
            )
            skipped = [value in random for value in changed.graph.outputs]
            return bound.differences(feed, names, results, self._with_channels(names, given, 1, -1), skipped)

    def _with_channels(self, names: Iterable[str], arrays: Iterable[Any], at: int, to: int) -> list[Any]:
        pairs = zip(names, arrays, strict=True)
        return [np.moveaxis(each, at, to).copy() if name in self.layouts else each for name, each in pairs]

    def _results(self, feed: Feed, like: Sequence[Any]) -> list[Any]:
        own = dict(zip(feed, self._with_channels(feed, feed.values(), -1, 1), strict=True))
        if not (self.shapes or self.fix):
            return self._run(own)
        declared = {
            each.name: protos.read_type(each.type, dim_named)
            for each in open_model(self.file, True)[0].graph.input
        }
        types = {name: type_ for name, type_ in declared.items() if isinstance(type_, TensorType)}
        own |= self._fixed(types, own)
        return self._at_other_sizes(own, _batches(types, own), like)

    def _run(self, feed: Feed) -> list[Any]:
        return run_file(self.file, feed, ACCURACY_LEVEL)

    def _fixed(self, types: Mapping[str, TensorType], feed: Feed) -> dict[str, Array]:
        sizes, fixed = dict(self.dims), {}
        for name in feed.keys() & types.keys():
            sizes |= zip(map(str, types[name].shape or ()), np.shape(feed[name]), strict=False)
        for name, given in self.fix.items():
            array = np.asarray(given).astype(types[name].dtype.numpy)
            declared = [
                dim if isinstance(dim, int) else sizes.get(str(dim), 1) for dim in types[name].shape or ()
            ]
            fixed[name] = array if array.ndim else np.full(self.shapes.get(name, declared), array)
        return fixed

    def _at_other_sizes(self, feed: Feed, batches: Mapping[str, _Change], like: Sequence[Any]) -> list[Any]:
        """A batch goes through sample by sample. Any other size goes through as it is, if the file's ops take it."""
        counts = {new // old for _, old, new in batches.values()}
        if all(old > 1 for _, old, _ in batches.values()):  # a larger first axis need not be a batch
            with suppress(ExecutionError) if batches else nullcontext():
                results = self._run(feed)
                if list(map(_shape, results)) == list(map(_shape, like)):
                    return results
        if len(counts) != 1 or not (count := counts.pop()):
            raise ExecutionError("the file does not run at these sizes")
        parts = {name: np.split(feed[name], count, axis) for name, (axis, _, _) in batches.items()}
        runs = [
            self._run({**feed, **{name: each[i].copy() for name, each in parts.items()}})
            for i in range(count)
        ]
        return [_joined(samples, each) for each, *samples in zip(like, *runs, strict=True)]


def _shape(item: Any) -> object:
    return getattr(item, "shape", None)


def _batches(types: Mapping[str, TensorType], feed: Feed) -> dict[str, _Change]:
    """The inputs that have grown along an axis of size 1, or by a whole factor along their first."""
    found: dict[str, _Change] = {}
    for name in feed.keys() & types.keys():
        for axis, (old, new) in enumerate(zip(types[name].shape or (), np.shape(feed[name]), strict=False)):
            if isinstance(old, int) and old != new and (old == 1 or (old and not axis and not new % old)):
                found.setdefault(name, (axis, old, new))
    return found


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
