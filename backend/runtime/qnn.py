"""Qualcomm's compiler and simulator, if `onnxruntime-qnn` is installed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from onnxlower.ir import InputError

from .importing import onnxruntime
from .interface import ExecutionError, Feed, Runner
from .sandbox import Died, isolated

# The Snapdragon X Elite. Without a model the compiler refuses some graphs, and gets others wrong.
SOC_MODEL = "60"


T = TypeVar("T")


@dataclass(frozen=True)
class Simulator:
    """Computes what the NPU would, at about float16 precision."""

    name: str = "qnn"
    half_precision = True

    def open(self, model: Path | bytes) -> Runner:
        _in_child(_left_to_the_host, model, True)
        return lambda feed: _in_child(_simulate, model, dict(feed))


def _in_child(function: Callable[..., T], *arguments: Any) -> T:
    """The compiler can end the process that it runs in."""
    if find_spec("onnxruntime_qnn") is None:
        raise InputError('Qualcomm\'s compiler is not installed: pip install ".[qnn]"')
    try:
        return isolated(function, *arguments)
    except (Died, RuntimeError) as error:
        raise ExecutionError(str(error), unsupported=True) from None


@cache
def _plugin() -> tuple[Any, Any]:
    runtime, plugin = onnxruntime(), import_module("onnxruntime_qnn")
    runtime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return plugin, next(each for each in runtime.get_ep_devices() if each.ep_name == plugin.get_ep_name())


@lru_cache(maxsize=1)
def _session(model: Path | bytes, optimise: bool) -> Any:
    runtime, (plugin, device) = onnxruntime(), _plugin()
    options = runtime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = {
        "backend_path": plugin.get_qnn_htp_path(),
        "soc_model": SOC_MODEL,
        "offload_graph_io_quantization": "0",
    }
    options.add_provider_for_devices([device], settings)
    try:
        return runtime.InferenceSession(
            str(model) if isinstance(model, Path) else model, options, enable_fallback=False
        )
    except Exception as error:  # the runtime's own classes do not pickle
        raise RuntimeError(str(error)) from None


def _left_to_the_host(model: Path | bytes, optimise: bool) -> list[str]:
    parts = _session(model, optimise).get_provider_graph_assignment_info()
    return [
        node.op_type
        for part in parts
        if part.ep_name != _plugin()[0].get_ep_name()
        for node in part.get_nodes()
    ]


def _simulate(model: Path | bytes, feed: Feed) -> list[Any]:
    try:
        return list(_session(model, True).run(None, feed))
    except Exception as error:
        raise RuntimeError(str(error)) from None


def left_to_the_host(model: Path | bytes) -> list[str]:
    """The types of the ops that the compiler declines."""
    return _in_child(_left_to_the_host, model, True)
