"""The one place that imports onnxruntime."""

import os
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
