"""Opens a model for a benchmark."""

from pathlib import Path
from typing import Any

import numpy as np

import onnxlower


def load_pinned(path: Path) -> tuple[onnxlower.Module, dict[str, Any]]:
    """The model, pinned to the feed in the `.npz` beside it. Integer inputs get that feed's range."""
    feed = dict(np.load(path.with_suffix(".npz"))) if path.with_suffix(".npz").exists() else {}
    module = onnxlower.load(path, shapes={name: array.shape for name, array in feed.items()})
    ranges = {name: (0, max(1, int(array.max()))) for name, array in feed.items() if array.dtype.kind == "i"}
    return module.granting(ranges), feed
