"""Passes, and the ways to compose them."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnxlower.ir import (
    HALF,
    SINGLE,
    UNQUANTIZED,
    Declined,
    DType,
    FrozenMap,
    InputError,
    Misspelt,
    Module,
    Op,
    collector_paused,
    giving_up,
    unknown_name,
)

from ..engine import PassRecord, Rule, RuleSet, Run, rewrite
from ..engine.journal import Journal
from ..transforms.half import to_fp16
from ..transforms.upgrading import upgraded

MAX_ROUNDS = 32


def precision_lost(journal: Journal) -> list[str]:
    """What the user gave up by choosing a pass, or a target without float64. Validation allows for it."""
    narrowed = any(note.topic == "narrowed" for note in journal.notes)
    lost = {
        HALF: journal.fired["compute_in_half"],
        UNQUANTIZED: journal.fired["strip_16_bit_pair"],
        SINGLE: narrowed,
    }
    return [precision for precision, happened in lost.items() if happened]


class Pass:
    """A function from Module to Module. `a >> b` runs one after the other."""

    def apply(self, module: Module, run: Run) -> Module:
        raise NotImplementedError

    @property
    def narrows(self) -> bool:
        """Whether it turns float32 into float16, which the passes before it have to know."""
        return False

    def __call__(self, module: Module) -> Module:
        if not isinstance(module, Module):
            raise InputError(f"a pass takes a Module, not {type(module).__name__}; see onnxlower.load")
        with collector_paused():
            return self.apply(module, Run(module))

    def __rshift__(self, other: PassLike) -> Pipeline:
        return Pipeline((*_steps(self), *_steps(as_pass(other))))

    def __repr__(self) -> str:
        return f"<pass {self}>"


PassLike: TypeAlias = Pass | Rule | RuleSet | Callable[[Module], Module]


def _steps(each: Pass) -> tuple[Pass, ...]:
    return each.steps if isinstance(each, Pipeline) else (each,)


def _count(module: Module) -> int:
    return sum(len(graph.ops) for graph in module.graph.graphs())


@dataclass(frozen=True, repr=False)
class Step(Pass):
    """One named pass. Its options are the keyword parameters of `function(module, run, ...)`."""

    name: str
    function: Callable[..., Module]
    options: FrozenMap[str, Any] = field(default_factory=FrozenMap)

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]

    @property
    def narrows(self) -> bool:
        return self.function is to_fp16 and not self.options.get("lossless")

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}

    def with_options(self, **options: Any) -> Step:
        """The pass with other options. Text is converted to the type of the option's default."""
        defaults, chosen = self.defaults, dict(self.options)
        for spelt, given in options.items():
            if (name := spelt.replace("-", "_")) not in defaults:
                raise unknown_name(
                    f"option of {self.name}", spelt, (each.replace("_", "-") for each in defaults)
                )
            try:
                chosen[name] = _converted(given, defaults[name]) if isinstance(given, str) else given
            except (ValueError, KeyError):
                kind = type(defaults[name]).__name__
                raise InputError(f"option {spelt} of {self.name} has to be {kind}, not {given!r}") from None
        return replace(self, options=FrozenMap(chosen))

    def apply(self, module: Module, run: Run) -> Module:
        run.pass_name = str(self)
        run.on_start(run.pass_name)
        start, fired = time.perf_counter(), run.journal.fired.copy()
        result = self.function(upgraded(module, run), run, **self.options)
        result = giving_up(result, precision_lost(run.journal))
        seconds = time.perf_counter() - start
        record = PassRecord(
            str(self), seconds, _count(module), _count(result), dict(run.journal.fired - fired)
        )
        run.journal.passes.append(record)
        for observer in run.observers:
            observer(record.name, module, result)
        return result

    def __str__(self) -> str:
        return self.name + _spelt(self.options)


def _converted(text: str, default: Any) -> Any:
    if isinstance(default, bool):
        return {"true": True, "false": False, "1": True, "0": False}[text.lower()]
    if isinstance(default, DType):
        return DType.parse(text)
    return type(default)(text) if isinstance(default, int | float) else text


def _spelt(options: Mapping[str, Any]) -> str:
    pairs = ",".join(f"{name.replace('_', '-')}={item}" for name, item in options.items())
    return f"{{{pairs}}}" if pairs else ""


@dataclass(frozen=True, repr=False)
class Pipeline(Pass):
    """Passes in sequence. It can be indexed, sliced and iterated, to take it apart."""

    steps: tuple[Pass, ...] = ()

    @property
    def narrows(self) -> bool:
        return any(step.narrows for step in self.steps)

    def apply(self, module: Module, run: Run) -> Module:
        if self.narrows:
            run.compute_in(run.precision.before_narrowing(), module)
        for step in self.steps:
            module = step.apply(module, run)
        return module

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int | slice) -> Pass:
        return Pipeline(self.steps[index]) if isinstance(index, slice) else self.steps[index]

    def __str__(self) -> str:
        return ",".join(map(str, self.steps))


@dataclass(frozen=True, repr=False)
class Repeat(Pass):
    """Runs its body until that changes nothing."""

    body: Pass
    limit: int = MAX_ROUNDS

    @property
    def narrows(self) -> bool:
        return self.body.narrows

    def apply(self, module: Module, run: Run) -> Module:
        for _ in range(self.limit):
            before, module = module, self.body.apply(module, run)
            if module.graph is before.graph or module.same_as(before):
                return module
        run.note("pipeline", f"{self} still changed the model in its last round")
        return module

    def __str__(self) -> str:
        return f"repeat{_spelt({'max': self.limit} if self.limit != MAX_ROUNDS else {})}({self.body})"


@dataclass(frozen=True, repr=False)
class When(Pass):
    """Runs its body if the model has one of some ops (`"Where|Not"`), or passes a test."""

    condition: str | Callable[[Module], bool]
    body: Pass

    @property
    def narrows(self) -> bool:
        return self.body.narrows

    def apply(self, module: Module, run: Run) -> Module:
        test = self.condition
        holds = test(module) if callable(test) else not module.op_counts().keys().isdisjoint(test.split("|"))
        return self.body.apply(module, run) if holds else module

    def __str__(self) -> str:
        test = self.condition
        return f"when{_spelt({'test': reference(test)} if callable(test) else {'has': test})}({self.body})"


def reference(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


@dataclass(frozen=True)
class _Outside:
    """Runs a user's `function(module, **options)` as a step."""

    function: Callable[..., Module]

    def __call__(self, module: Module, run: Run, **options: Any) -> Module:
        if run.stopped:
            return module
        result = self.function(module, **options)
        if not isinstance(result, Module):
            raise InputError(
                f"pass {reference(self.function)} returned {type(result).__name__}, not a Module"
            )
        if result is not module:
            run.record(self.function.__name__, None)
            run.adopt(result)
        return result

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)


def module_pass(function: Callable[..., Module]) -> Step:
    """Make a pass of a function from Module to Module. Its keyword parameters become options."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise InputError(
            f"the pass {reference(function)} has to take just a module; a rule needs @rule(...)"
        ) from None
    return Step(reference(function), _Outside(function))


@dataclass(frozen=True)
class _Rules:
    rules: RuleSet

    def __call__(self, module: Module, run: Run) -> Module:
        def report(name: str, op: Op, declined: Declined) -> None:
            if isinstance(declined, Misspelt):
                raise InputError(f"rule {name}: {declined.reason}")
            advice = f"; {declined.hint}" if declined.hint else ""
            run.note("stayed", f"{op.code} {op.label!r}: {name} declined: {declined.reason}{advice}")

        return rewrite(module, run, self.rules, on_decline=report)


def as_pass(each: PassLike, name: str = "") -> Pass:
    if isinstance(each, Pass):
        return replace(each, name=name) if name and isinstance(each, Step) else each
    if isinstance(each, Rule | RuleSet):
        rules = RuleSet(each)
        return Step(
            name or "+".join(one.name if one.is_built_in else reference(one.function) for one in rules),
            _Rules(rules),
        )
    if not callable(each):
        raise InputError(f"{name or repr(each)} is not a pass, a rule or a function")
    return as_pass(module_pass(each), name)
