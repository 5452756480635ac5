"""A vendor's compiler without its device or simulator."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from onnxlower.ir import Module

from .execution import opened, serialised
from .executor import Capabilities, Runner
from .external import External, external_executor
from .onnxruntime import OnnxRuntime
from .vendors import VENDORS


@dataclass(frozen=True)
class CompilerOf:
    """As an executor, it refuses what the compiler does, and runs the rest in onnxruntime."""

    runtime: External
    capabilities = Capabilities(contained=True)

    @property
    def name(self) -> str:
        return self.runtime.name

    def compile(self, module: Module) -> None:
        """Raises ExecutionError."""
        with serialised(module) as model:
            self.runtime.convert(model)

    def open(self, model: Path | bytes) -> Runner:
        self.runtime.convert(model)
        return OnnxRuntime().open(model)

    def opened(self, module: Module, stack: ExitStack) -> Runner:
        self.compile(module)
        return opened(module, OnnxRuntime(), stack)


def installed_runtime(name: str) -> External | None:
    """The executor of a vendor, if this environment has its package."""
    runtime = external_executor(name) if name else None
    if runtime is None or runtime.vendor is None:
        return None
    try:
        metadata.version(VENDORS[runtime.function].package)
    except metadata.PackageNotFoundError:
        return None
    return runtime
