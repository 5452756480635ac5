"""`check_rule`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from random import Random

from ...backend import (
    BackendHandler,
    Cause,
    Died,
    ExecutionError,
    Feed,
    Target,
    execute,
    get_executor,
    get_target,
    isolated,
    misevaluated,
)
from ...frontend import ModelSource
from ...ir import (
    ASSUMPTIONS,
    KNOWN_OPSET,
    NEWEST_OPSET,
    OLDEST_REWRITTEN_OPSET,
    UNQUANTIZED,
    Declined,
    InputError,
    Module,
    Trait,
    giving_up,
    verify,
)
from ...passes import ALL_RULES, Rule, RuleSet, Run, precision_lost, rewrite, with_opset
from ...validation import Options, Outcome, checker_fault, compare_models, inner_values, restyled
from ..cases import Case, module_of
from ..generator import generate
from ..instances import with_true_ranges
from .matches import Match
from .sweeps import can_sweep, swept

# The bound of a user's rule that rounds and states none, in ULPs.
USUAL_BOUND = 16
# For rules that ask a target what to do.
_TARGETS = ("dla", "dla-orin", "qnn", "ascend-910b", "ascend-950")
_BASELINES = ("onnxruntime", "reference")
_OPSETS = range(OLDEST_REWRITTEN_OPSET, min(KNOWN_OPSET, NEWEST_OPSET) + 1)
_DRAWS_PER_INSTANCE = 12
_STYLES = ("large", "tiny", "offset", "ties", "edges", "spread", "negative", "extremes")


@dataclass
class RuleCheck:
    """What `check_rule` covered."""

    rule: str
    drawn: int = 0  # models on which the rule was tried
    compared: int = 0  # those on which it fired, and that could be run
    swept: int = 0  # values that were checked against float64
    steps: float = 0.0  # the largest error among those, in ULPs
    declines: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        sweeps = f"; {self.swept:,} values swept, off by at most {self.steps:.2g} ULPs" if self.swept else ""
        return f"{self.rule}: right on {self.compared} of {self.drawn} models, where it fired{sweeps}"


def check_rule(
    rule: Rule,
    *,
    count: int = 60,
    seed: int = 0,
    examples: Iterable[Module | ModelSource] = (),
    target: Target | None = None,
) -> RuleCheck:
    """Assert that a rule keeps results, on up to `count` drawn instances of its pattern and on `examples`.

    A rule that does not round has to be exact, and one that does is held to its `within`. It has to fire.
    """
    __tracebackhide__ = True
    if not isinstance(rule, Rule):
        raise InputError(f"check_rule needs a function that is marked with @rule, not {rule!r}")
    checker, rng = _Checker(rule), Random(f"{rule.name} {seed}")
    chosen = None if target is None else get_target(target)
    # Some rules see an op only while it is in another version than the model's opset has.
    opsets = _OPSETS if rule.mends == {Cause.OPSET} else ()
    for example in examples:
        for opset in (None, *opsets):
            checker.check(Case(module_of(example), ()), chosen, opset)
    enough = checker.found.compared + count
    for case, handler in instances(rule, rng, count * _DRAWS_PER_INSTANCE, chosen):
        if checker.found.compared >= enough:
            break
        checker.check(case, handler, rng.choice(opsets) if opsets and rng.random() < 0.5 else None)
    if not checker.found.compared:
        reasons = [f"{times} times: {reason}" for reason, times in checker.found.declines.most_common(5)]
        verdict = (
            f"{rule.name} never fired on a model that runs, of {checker.found.drawn}; give it `examples`"
        )
        raise AssertionError("\n".join([verdict, *reasons]))
    return checker.found


def instances(
    rule: Rule, rng: Random, draws: int, target: BackendHandler | None = None
) -> Iterator[tuple[Case, BackendHandler | None]]:
    """Models with feeds and grants, each with a target or none."""
    handlers = [target] if target else [None, None, *map(get_target, _TARGETS)]
    for turn in range(draws):
        if turn % 16 == 15:  # the fuzzer has the longer chains that exporters write
            case = generate(f"{rule.name} {rng.random()}", max_steps=2)
        else:
            try:
                match = Match(rule, rng, turn)
            except Declined:
                continue
            case = match.made()
            if not match.surely_valid and not _runs(case):
                continue
            if rng.random() < 0.3:
                case = with_true_ranges(case)
            else:
                others = (
                    restyled(case.feeds[0], match.free, style, rng.getrandbits(32))
                    for style in rng.sample(_STYLES, 3)
                )
                case = Case(
                    case.module.granting(assume=ASSUMPTIONS if rng.random() < 0.2 else ()),
                    (*case.feeds, *others),
                )
        yield case, rng.choice(handlers)


def _runs(case: Case) -> bool:
    """In another process, since an op that makes no sense may crash the runtime."""
    try:
        isolated(execute, case.module, case.feeds[0])
    except (ExecutionError, Died):
        return False
    return True


def _clips(module: Module, feed: Feed) -> bool:
    """Whether a quantizer is at the end of its range, which leaving it out does not claim to keep."""
    steps = [op.output for op in module.graph.ops if op.has(Trait.QUANTIZES) and op.output.dtype.is_integer]
    try:
        seen = inner_values(module, steps, feed, get_executor("onnxruntime"))
    except ExecutionError:
        return True
    return any((array == end).any() for value, array in seen.items() for end in value.dtype.bounds)


def applied(
    rule: Rule,
    module: Module,
    handler: BackendHandler | None,
    declines: Counter[str],
    opset: int | None = None,
) -> tuple[Module, Run]:
    """The rule wherever it matches, but not on its own results. Or else where it helps to move to `opset`."""
    run = Run(module, None if opset else handler)
    if opset:
        rivals = {each.name for each in ALL_RULES if not module.op_counts().keys().isdisjoint(each.codes)}
        run.own_rules, run.disabled = (rule,), frozenset(rivals - {rule.name})
        try:
            result = with_opset(module, run, opset)
        except Declined:
            return module, Run(module)
    else:
        result = rewrite(
            module,
            run,
            RuleSet(rule),
            fold_and_cse=False,
            lowering=True,
            once=True,
            on_decline=lambda _, __, why: declines.update([why.reason]),
        )
    return giving_up(result, precision_lost(run.journal)), run


class _Checker:
    def __init__(self, rule: Rule) -> None:
        self.rule, self.found = rule, RuleCheck(rule.name)
        self.bound = USUAL_BOUND if rule.within is None else rule.within
        self.sweeps: Counter[object] = Counter()

    def check(self, case: Case, handler: BackendHandler | None, opset: int | None) -> None:
        __tracebackhide__ = True
        self.found.drawn += 1
        result = case.module
        try:
            result, run = applied(self.rule, case.module, handler, self.found.declines, opset)
            fault = (
                self._fault(case, result, run.journal.rounding.keys())
                if run.journal.fired[self.rule.name]
                else ""
            )
        except InputError as error:
            fault = str(error)
        if fault:
            shown = f"it turns\n{case.module}\ninto\n{result}\nwith {case.module.grants}, for {handler and handler.name}"
            raise AssertionError(f"{self.rule.name}: {fault}\n{shown}")

    def _fault(self, case: Case, result: Module, rounding: Collection[str]) -> str:
        """A move between opsets can need other rules too, so not all that are `rounding` are this one."""
        before, rounds = case.module, bool(rounding)
        verify(result)
        if self.rule.name in rounding and self.rule.is_built_in and self.rule.within is None:
            return "it rounds, and states no bound"
        if message := checker_fault(before, result):
            return f"the result fails the ONNX checker: {message}"
        if UNQUANTIZED in result.grants.precision and case.feeds:
            case = Case(before, tuple(feed for feed in case.feeds if not _clips(before, feed)))
            if not case.feeds:
                return ""
        held = result.granting(exact=not rounds)
        return self._sweep_fault(before, result, rounds) or self._run_fault(case, held)

    def _sweep_fault(self, before: Module, after: Module, rounds: bool) -> str:
        if not can_sweep(before, after) or after.grants.precision:
            return ""
        form = (
            *(op.code for op in before.graph.ops),
            *(value.dtype for value in before.graph.inputs),
            bool(before.grants.ranges),
        )
        self.sweeps[form] += 1
        if self.sweeps[form].bit_count() > 1:  # the same form again teaches less and less
            return ""
        try:
            sweep = swept(before, after, rounds, self.rule.floor, self.found.drawn)
        except (Declined, ValueError):  # an op that takes only scalars there
            return ""
        self.found.swept += sweep.values
        self.found.steps = max(self.found.steps, sweep.steps)
        if sweep.steps <= (self.bound if rounds else 0):
            return ""
        return f"{sweep.where}: " + (
            f"{sweep.steps:.3g} ULPs off, beyond {self.bound:g}"
            if rounds
            else "it does not declare that it rounds"
        )

    def _run_fault(self, case: Case, result: Module) -> str:
        """A rule by itself may make an op for which onnxruntime has no kernel, and either runtime may be wrong."""
        options = Options(case.feeds, ulps=self.bound, timeout=math.inf, locates=False)
        found = compare_models(case.module, result, options)
        if found.outcome is Outcome.MISMATCH:
            feeds = [found.feed] if found.feed else case.feeds
            others = [
                compare_models(
                    case.module, result, replace(options, feeds=feeds, baseline=each, executor="reference")
                )
                for each in _BASELINES
            ]
            if any(others):
                found = next(filter(None, others))
            elif found.feed is None:  # onnxruntime does not load the result
                if misevaluated(result):
                    return ""
                found = others[0]
        self.found.compared += bool(found)
        return f"{found.cause}\nfor {found.feed}" if found.outcome is Outcome.MISMATCH else ""
