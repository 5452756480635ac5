"""Takes chosen ops apart, whatever the target."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxlower.backend import BackendHandler, Cause, Refusal, Surroundings
from onnxlower.ir import DType, Module, Op

from ..engine import Legality, RuleSet, Run, TargetInfo, legalise
from ..rules.catalogue import DECOMPOSITIONS


class _Refusing(BackendHandler):
    def __init__(self, chosen: Callable[[Op], bool]) -> None:
        self.chosen = chosen

    def is_dtype_supported(self, op: str, role: str, dtype: DType) -> bool:
        return "." not in op

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        if self.chosen(op):
            yield Refusal(Cause.OP, "it is to be taken apart")


def decomposed(module: Module, run: Run, chosen: Callable[[Op], bool]) -> Module:
    """An op stays where no rule can say it by others. Every value keeps its name."""
    target, run.target = run.target, TargetInfo(_Refusing(chosen))
    try:
        return legalise(
            module, run, Legality(run.handler), DECOMPOSITIONS, RuleSet(), borrow=True, fold_and_cse=False
        )
    finally:
        run.target = target
