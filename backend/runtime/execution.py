"""Ways to run a model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnxlower.ir import HasModule, Module, Port, Segment, Value, module_of, run_in_order, unknown_name

from ..export.exporter import to_proto
from ..export.writer import save
from .executor import Capabilities, ExecutionError, Executor, Feed, Runner, capabilities
from .external import external_executor
from .importing import onnxruntime
from .onnxruntime import OnnxRuntime
from .own_ops import has_own_ops, in_pieces
from .reference import Reference
from .vendors import VENDORS

_IN_MEMORY_BYTES = 1 << 24
_MAPPED_BYTES = 1 << 22


EXECUTORS: dict[str, Executor] = {
    each.name: each for each in (OnnxRuntime(), OnnxRuntime("onnxruntime-optimised", True), Reference())
}


def get_executor(executor: str | Executor) -> Executor:
    """An executor by name: a built-in one, `FILE.py:FUNCTION`, `module:function`, or a provider of onnxruntime."""
    if not isinstance(executor, str):
        return executor
    if executor in EXECUTORS:
        return EXECUTORS[executor]
    if found := external_executor(executor):
        return found
    providers = onnxruntime().get_available_providers()
    if executor not in providers:
        raise unknown_name("executor", executor, [*EXECUTORS, *VENDORS, *providers])
    return OnnxRuntime(executor, provider=executor)


def stored_bytes(module: Module) -> int:
    graph = module.graph
    tensors = [*(value.tensor for value in graph.captures if value.tensor), *graph.defaults.values()]
    return sum(tensor.nbytes for tensor in tensors)


@contextmanager
def serialised(module: Module) -> Iterator[Path | bytes]:
    """The module as bytes if it is small, else as a temporary file."""
    if stored_bytes(module) < _IN_MEMORY_BYTES:
        yield to_proto(module).SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save(module, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")


@dataclass(frozen=True)
class Chain(OnnxRuntime):
    """Runs a module as its parts, one after the other, each in onnxruntime or on a backend."""

    parts: Sequence[tuple[Module, Executor | None]] = ()

    @staticmethod
    def of(parts: Sequence[tuple[Module, Executor | None]]) -> Chain:
        return Chain(next((each.name for _, each in parts if each), OnnxRuntime.name), parts=parts)

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(next((each for _, each in self.parts if each), OnnxRuntime()))

    def opened(self, whole: Module, stack: ExitStack) -> Runner:
        """Where the parts were cut from a module with fewer outputs, those that make the others give them too."""
        wanted = dict(zip(whole.graph.ports, whole.graph.outputs, strict=True))
        parts = [(_also_giving(part, wanted), each) for part, each in self.parts]
        steps = [(Segment.by_names(part), opened(part, each or OnnxRuntime(), stack)) for part, each in parts]

        def run(feed: Feed) -> list[Any]:
            known = run_in_order(steps, dict(feed))
            if missing := [port.name for port in whole.graph.ports if port.name not in known]:
                raise ExecutionError(f"no part gives {missing[0]!r}")
            return [known[port.name] for port in whole.graph.ports]

        return run


def _also_giving(part: Module, wanted: Mapping[Port, Value]) -> Module:
    graph, given = part.graph, {port.name for port in part.graph.ports}
    more = {port: v for port, v in wanted.items() if port.name not in given and graph.producer(v)}
    outputs, ports = (*graph.outputs, *more.values()), (*graph.ports, *more)
    return part.with_graph(replace(graph, outputs=outputs, ports=ports)) if more else part


def opened(module: Module, executor: Executor, stack: ExitStack, file: Path | None = None) -> Runner:
    """A function that runs the module, for as long as the stack is open. A `file` that holds it is used instead."""
    if own_way := getattr(executor, "opened", None):  # it needs the module, and not only its bytes
        return cast(Runner, own_way(module, stack))

    def load(part: Module, chosen: Executor = executor, source: Path | None = None) -> Runner:
        worth_mapping = capabilities(chosen).is_onnxruntime and stored_bytes(part) >= _MAPPED_BYTES
        if worth_mapping and (runner := cast(OnnxRuntime, chosen).open_mapped(source or part)):
            return runner
        return chosen.open(source or stack.enter_context(serialised(part)))

    if has_own_ops(module):
        return in_pieces(module, load, lambda part: load(part, EXECUTORS["reference"]))
    return load(module, source=file)


class Outputs(list[Any]):
    """A model's results in order. They can also be read by name, as `outputs["logits"]`."""

    def __init__(self, names: Sequence[str], results: Sequence[Any]) -> None:
        super().__init__(results)
        self.names = tuple(names)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(str(unknown_name("output", key, self.names)))
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)

    def keys(self) -> tuple[str, ...]:
        return self.names

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.names, self, strict=True)


def execute(module: Module | HasModule, feed: Feed, executor: str | Executor = "onnxruntime") -> Outputs:
    """The outputs of a module for one feed: a list that can also be read by name."""
    module = module_of(module)
    arrays = {name: np.asarray(each) if isinstance(each, np.generic) else each for name, each in feed.items()}
    with ExitStack() as stack:
        results = opened(module, get_executor(executor), stack)(arrays)
    return Outputs([port.name for port in module.graph.ports], results)
