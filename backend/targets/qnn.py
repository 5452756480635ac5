"""Qualcomm's NPU: a table, and the real compiler and simulator if `onnxruntime-qnn` is installed."""

from __future__ import annotations

from collections import Counter
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from onnxlower.ir import InputError, Module

from ..runtime.execution import serialised
from ..runtime.executor import ExecutionError
from ..runtime.importing import onnxruntime
from ..runtime.process import Died, isolated
from ..runtime.vendors import qnn_session
from .table import TableHandler
from .target_file import BUILT_IN_FOLDER, read_target


class QnnHandler(TableHandler):
    def __init__(self) -> None:
        table = read_target(BUILT_IN_FOLDER / "qnn.toml")
        super().__init__(**{each.name: getattr(table, each.name) for each in fields(table) if each.init})

    def ask_backend(self, module: Module) -> list[str]:
        if find_spec("onnxruntime_qnn") is None:
            raise InputError('Qualcomm\'s compiler is not installed: pip install ".[qnn]"')
        try:
            with serialised(module) as model:
                left = Counter(isolated(_left_to_the_host, model))  # the compiler can end its process
        except (Died, ExecutionError) as error:
            return [f"it does not compile: {error}"]
        return [f"it leaves {count} {op_type} to the CPU" for op_type, count in left.most_common()]


def _left_to_the_host(model: Path | bytes) -> list[str]:
    onnxruntime()
    try:
        return qnn_session(str(model) if isinstance(model, Path) else model)[1]
    except Exception as error:  # the runtime's own classes do not pickle
        raise ExecutionError(str(error)) from None
