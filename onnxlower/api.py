"""The jobs that combine the layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx

from .backend import BackendHandler, Feed, Piece, Plan, Target, get_target, make_pieces, make_plan
from .ir import FLOAT16, InputError, Module, Op, collector_paused
from .passes import (
    PassLike,
    Pipeline,
    RuleSource,
    Run,
    configured,
    illegal_ops,
    lowering_pipeline,
    padded,
    pipeline,
    real_dtype,
)
from .reports import Report, make_report

Observer = Callable[[str, Module, Module], None]


@dataclass(frozen=True)
class Result:
    """A new module, and the report of how it was made."""

    module: Module
    _original: Module = field(repr=False)
    _run: Run = field(repr=False)
    _passes: Pipeline = field(repr=False)

    @cached_property
    def report(self) -> Report:
        with collector_paused():
            return make_report(self._original, self.module, self._run, str(self._passes))

    def with_report(self, report: Report) -> Result:
        other = replace(self)
        other.__dict__["report"] = report
        return other


def _require_module(module: object) -> None:
    if not isinstance(module, Module):
        raise InputError(f"a Module is needed, not {type(module).__name__}; see onnxlower.load")


def run(
    module: Module,
    passes: str | PassLike,
    *,
    target: Target | None = None,
    after_each: Observer | None = None,
    before_each: Callable[[str], object] | None = None,
    rules: RuleSource | Iterable[RuleSource] = (),
    disable: Iterable[str] = (),
    opset: int | None = None,
    inputs: Sequence[Feed] = (),
) -> Result:
    """Run passes and keep their record. `after_each(name, before, after)` sees each pass's work.

    `inputs` are real feeds, for the passes that calibrate.
    """
    _require_module(module)
    steps = configured(pipeline(passes), rules, disable, opset)
    with collector_paused():
        state = Run(module, None if target is None else get_target(target))
        state.observers += [after_each] if after_each else []
        state.feeds = inputs
        state.on_start = before_each or state.on_start
        made = steps.apply(module, state)
        return Result(
            made if made.graph is module.graph else _for_inference(made, state), module, state, steps
        )


def _for_inference(module: Module, state: Run) -> Module:
    """Training graphs name the weights and values of the graph that they were written for."""
    rest = onnx.ModelProto.FromString(module.notes)
    if not rest.training_info:
        return module
    rest.ClearField("training_info")
    state.note("dropped", "training_info, which was about the graph as it was")
    return replace(module, notes=rest.SerializeToString())


def passes_for(handler: BackendHandler, fp16: bool = False, adapt_io: bool = False) -> Pipeline:
    steps = lowering_pipeline(fp16, half_first=real_dtype(handler) is FLOAT16)
    return steps >> pipeline("adapt-io") if adapt_io else steps


def pad(module: Module, bounds: Mapping[str, int] | None = None) -> Module:
    """One static module that gives this one's results at every size up to the `bounds`, as `--pad` and `--bound` do.

    It raises Declined, with the bounds to add as its hint, if one is missing or an op cannot be padded.
    """
    _require_module(module)
    with collector_paused():
        return padded(module, bounds or {})


def lower(
    module: Module,
    target: Target,
    *,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    assume: Iterable[str] = (),
    exact: bool = False,
    fp16: bool = False,
    adapt_io: bool = False,
    rules: RuleSource | Iterable[RuleSource] = (),
    disable: Iterable[str] = (),
    opset: int | None = None,
    pad: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> Result:
    """Rewrite a module for a target. Illegal ops are reported, not raised, and nothing is executed.

    `rules` are your own, or files of them, and compete with the built-in ones that are not in `disable`.
    With `opset` the result has exactly that one, or an InputError names the op that cannot.
    With `pad` or `bounds` it is first made static: see `pad`.
    """
    _require_module(module)
    handler = get_target(target)
    passes = passes_for(handler, fp16, adapt_io)
    granted = module.granting(ranges, assume, exact)
    granted = padded(granted, bounds or {}) if pad or bounds else granted
    return run(granted, passes, target=handler, rules=rules, disable=disable, opset=opset)


def check(module: Module, target: Target) -> Report:
    """Say which ops a target refuses, without changing any."""
    return run(module, "", target=target).report


def _refused(module: Module, handler: BackendHandler) -> set[Op]:
    _require_module(module)
    return {each.op for each in illegal_ops(module, handler)}


def plan(module: Module, target: Target) -> Plan:
    """The module as it is, in a form to execute. Lower it first to make every node legal."""
    handler = get_target(target)
    with collector_paused():
        return make_plan(module, handler, _refused(module, handler))


def partition(module: Module, target: Target) -> tuple[Piece, ...]:
    """Pieces that alternate between the target and its host. Run in order, they give the results."""
    handler = get_target(target)
    return make_pieces(module, handler, _refused(module, handler))


def best_of(
    module: Module,
    candidates: Iterable[str | PassLike],
    cost: Callable[[Module], float] | None = None,
    *,
    target: Target | None = None,
) -> list[tuple[float, Result]]:
    """Run each candidate on the same module, and rank them by `cost`: by default, the number of ops."""
    measure = cost or (lambda each: each.op_counts().total())
    results = [run(module, each, target=target) for each in candidates]
    return sorted(((measure(each.module), each) for each in results), key=lambda pair: pair[0])
