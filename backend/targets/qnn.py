"""Qualcomm's NPU: a table, and the real compiler and simulator if `onnxruntime-qnn` is installed."""

from __future__ import annotations

from collections import Counter
from dataclasses import fields

from onnxlower.ir import Module

from ..runtime.execution import serialised
from ..runtime.executor import ExecutionError
from ..runtime.qnn import left_to_the_host
from .table import TableHandler
from .target_file import BUILT_IN_FOLDER, read_target


class QnnHandler(TableHandler):
    def __init__(self) -> None:
        table = read_target(BUILT_IN_FOLDER / "qnn.toml")
        super().__init__(**{each.name: getattr(table, each.name) for each in fields(table) if each.init})

    def ask_backend(self, module: Module) -> list[str]:
        try:
            with serialised(module) as model:
                left = Counter(left_to_the_host(model))
        except ExecutionError as error:
            return [f"it does not compile: {error}"]
        return [f"it leaves {count} {op_type} to the CPU" for op_type, count in left.most_common()]
