"""Any target, with some nodes set aside for its host."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from onnxlower.ir import Op

from ..handler import BackendHandler
from ..legality import Surroundings
from ..refusals import Refusal
from ..workloads import source_node


class Hosting(BackendHandler):
    """It refuses none of these nodes, so lowering leaves them as they are."""

    def __init__(self, base: BackendHandler, hosted: Collection[str]) -> None:
        self.base, self.hosted = base, hosted

    def __getattribute__(self, name: str) -> Any:
        """All else is the base's, which may override any method."""
        own = name in ("base", "hosted", "refusals") or name.startswith("__")
        return object.__getattribute__(self, name) if own else getattr(self.base, name)

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        return () if source_node(op) in self.hosted else self.base.refusals(op, around)
