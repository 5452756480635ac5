"""The one place that imports onnxruntime."""

import os
from typing import Any


def onnxruntime() -> Any:
    """The module, imported only when it is needed, and without its telemetry."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
