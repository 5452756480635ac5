"""The one place that imports onnxruntime."""

import os
from contextlib import suppress
from functools import cache
from typing import Any

# For every process that is started. A variable that the user has set wins.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


def onnxruntime() -> Any:
    """The module, imported only when it is needed, and without its telemetry."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


@cache
def newest_loaded_opset() -> int:
    """onnxruntime loads an opset only some time after onnx has released it."""
    schemas = onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return int(max(each.since_version for each in schemas if not each.domain))


def share_one_arena() -> None:
    """For the small sessions of a process that will end soon. From malloc, their tensors would leave it full of holes."""
    runtime = onnxruntime()
    memory = runtime.OrtMemoryInfo(
        "Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # the user's program has registered its own
        runtime.create_and_register_allocator(memory, runtime.OrtArenaCfg({}))
