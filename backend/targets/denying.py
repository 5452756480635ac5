"""Any target, less some forms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from onnxlower.ir import Op

from ..handler import BackendHandler
from ..legality import Surroundings
from ..refusals import Refusal
from .predicates import Denial, Scene


class Denying(BackendHandler):
    def __init__(self, base: BackendHandler, denials: Sequence[tuple[str, Denial]]) -> None:
        self.base, self.denied = base, denials

    def __getattribute__(self, name: str) -> Any:
        """All else is the base's, which may override any method."""
        own = name in ("base", "denied", "refusals") or name.startswith("__")
        return object.__getattribute__(self, name) if own else getattr(self.base, name)

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        scene = Scene(around, lambda value: self.is_constant(value, around))
        more = (
            each for code, denial in self.denied if code == op.code for each in denial.refusals(op, scene)
        )
        return (*self.base.refusals(op, around), *more)
