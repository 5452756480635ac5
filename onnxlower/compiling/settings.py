"""How a model is to be read and lowered."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..api import passes_for
from ..backend import BackendHandler, Feed
from ..frontend import ModelSource, load
from ..ir import InputError, Module, TensorType, is_static, unknown_name
from ..passes import PassLike, Pipeline, RuleSource, configured, pipeline
from ..validation import Source, conformed, read_inputs

OPSETS = {"int8": 13, "int16": 21}  # the first with a scale for each channel, and with 16 bits
FilePath = str | os.PathLike[str]
Inputs = Feed | FilePath | Sequence[Feed | FilePath]


@dataclass(frozen=True)
class Settings:
    """The fields are the arguments of `compile`."""

    model: Module | ModelSource
    passes: str | PassLike | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    fix: Mapping[str, Any] = field(default_factory=dict)
    layouts: Mapping[str, Any] = field(default_factory=dict)
    freeze_weights: bool = False
    pad: bool = False
    bounds: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    assume: Iterable[str] = ()
    exact: bool = False
    fp16: bool = False
    adapt_io: bool = False
    opset: int | None = None
    rules: RuleSource | Iterable[RuleSource] = ()
    disable: Iterable[str] = ()
    quantize: str | None = None
    keep_float: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.passes is not None and (self.fp16 or self.adapt_io):
            raise InputError("with passes of your own, name to-fp16 and adapt-io among them")
        if self.quantize not in (None, *OPSETS):
            raise unknown_name("width", str(self.quantize), OPSETS)
        if self.quantize and (self.fp16 or self.exact or self.passes is not None):
            raise InputError(
                "--quantize rounds a model that was lowered in float32: drop --fp16, --exact and --passes"
            )
        if self.quantize and self.opset and self.opset < OPSETS[self.quantize]:
            raise InputError(f"--quantize {self.quantize} needs opset {OPSETS[self.quantize]}")
        if self.keep_float and not self.quantize:
            raise InputError("--keep-float spares a node from --quantize, which is not given")

    @property
    def padded(self) -> bool:
        return self.pad or bool(self.bounds)

    def opened(self) -> Module:
        module = self.model
        if not isinstance(module, Module):
            module = load(
                module,
                self.shapes,
                self.dims,
                fix=self.fix,
                layouts=self.layouts,
                freeze_weights=self.freeze_weights,
            )
        elif self.shapes or self.dims or self.fix or self.layouts or self.freeze_weights:
            raise InputError(
                "shapes, dims, fix, layouts and freeze_weights apply as a model is read: give them to load"
            )
        return module.granting(self._unfixed(self.ranges), self.assume, self.exact)

    def _unfixed(self, by_input: Mapping[str, Any]) -> dict[str, Any]:
        """An input that is fixed is no input any more."""
        return {name: item for name, item in by_input.items() if name not in self.fix}

    def feeds(self, module: Module, inputs: Inputs) -> list[Feed]:
        given = [inputs] if isinstance(inputs, Mapping | str | os.PathLike) else list(inputs)
        files = [each for each in given if not isinstance(each, Mapping)]
        arrays = [self._unfixed(each) for each in given if isinstance(each, Mapping)]
        return [*read_inputs(module, *files, fixed=self.fix), *(conformed(module, each) for each in arrays)]

    def pinned(self, module: Module, feeds: Sequence[Feed], handler: BackendHandler | None) -> Settings:
        """For a target with static shapes, an open input gets the shape that it has in every feed."""
        if (
            not (handler and handler.static_shapes)
            or handler.open_dimensions
            or self.padded
            or isinstance(self.model, Module)
        ):
            return self
        tensors = [value for value in module.graph.inputs if isinstance(value.type, TensorType)]
        seen = {
            value.name: {np.shape(feed[value.name]) for feed in feeds if value.name in feed}
            for value in tensors
            if value.known_shape is None or not is_static(value.shape)
        }
        if not seen or any(len(each) != 1 for each in seen.values()):
            return self
        shapes = {name: _as_stored(each.pop(), name in self.layouts) for name, each in seen.items()}
        return replace(self, shapes={**self.shapes, **shapes})

    def original_file(self, module: Module) -> Path | None:
        """Where it can be, the file itself is the original, so that the importer is held to account too."""
        if (
            isinstance(self.model, str | os.PathLike)
            and module.source
            and Path(self.model).suffix.lower() == ".onnx"
        ):
            return Path(self.model)
        return None

    def source(self, module: Module) -> Source | None:
        """For a module that was changed as it was read from a file."""
        if not isinstance(self.model, str | os.PathLike) or module.source:
            return None
        return Source(Path(self.model), self.shapes, self.dims, self.fix, self.layouts)

    def steps(self, handler: BackendHandler | None) -> Pipeline:
        if self.passes is None:
            if handler is None:
                raise InputError("give a target to lower for, or passes to run")
            first = pipeline("simplify,prepare-quantization" if self.quantize else "")
            return self._configured(first >> passes_for(handler, self.fp16, self.adapt_io))
        steps = pipeline(self.passes)
        if self.layouts and "simplify" in map(str, steps):
            # so that their Transposes meet those that they cancel
            steps >>= pipeline("choose-layouts,simplify")
        return self._configured(steps)

    def plainer(self) -> list[Pipeline]:
        """The passes that change a model less than lowering does, and still do what the flags ask."""
        asked = [name for name, wanted in (("to-fp16", self.fp16), ("adapt-io", self.adapt_io)) if wanted]
        simplest = ["simplify", "choose-layouts", "simplify"] if self.layouts else ["simplify"]
        return [self._configured(pipeline(",".join(each))) for each in ([*simplest, *asked], asked)]

    def with_quantizers_opset(self, lowered: Module) -> Settings:
        """The lowering first has its choice, since a later opset may let it fuse more."""
        needed = OPSETS.get(self.quantize or "", 0)
        return replace(self, opset=needed) if lowered.opset < needed else self

    def _configured(self, steps: Pipeline) -> Pipeline:
        return configured(steps, self.rules, self.disable, self.opset)


def _as_stored(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    """A shape is pinned before the layout changes."""
    return (shape[0], shape[-1], *shape[1:-1]) if channels_last else shape
