"""Decides whether a rewritten module computes what the original does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxlower.backend import (
    Chain,
    Died,
    ExecutionError,
    Executor,
    Feed,
    Target,
    contained,
    get_target,
    has_own_ops,
)
from onnxlower.ir import HALF, HALF_THROUGHOUT, NO_SIGNED_ZEROS, HasModule, Module, giving_up, module_of

from .bounded import feeds_within_bounds
from .compare import Tolerance, worst
from .effort import is_heavy
from .fidelity import is_its_file
from .inputs.files import as_feeds, conformed
from .interfaces import Incompatible, Interface
from .lockstep.trial import Lockstep
from .options import Options, capabilities_of, takes_segments
from .preparing import comparable, shared_seeds, without_saturation
from .session import Refused
from .source import Source
from .timeout import Doing, Timeout, default_seconds
from .verdict import Outcome, Validation
from .whole import Large, Small, in_onnxruntime, is_plain_chain


def as_granted(original: Module, result: Module, executor: str | Executor | None = None) -> Module:
    """The original with what the user granted to either model, and with the precision of the executor."""
    names = {value.name for value in original.graph.inputs}
    ranges = {name: bounds for name, bounds in result.grants.ranges.items() if name in names}
    granted = original.granting(ranges, result.grants.assumptions, result.grants.exact)
    of_the_executor = (HALF, HALF_THROUGHOUT) if capabilities_of(executor).half_precision else ()
    return giving_up(granted, [*result.grants.precision, *of_the_executor])


def validate(
    original: Module | HasModule,
    result: Module | HasModule,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    seed: int = 0,
    executor: str | Executor | None = None,
    baseline: str | Executor | None = None,
    tolerance: Tolerance | None = None,
    styles: Sequence[str] | None = None,
    original_file: Path | None = None,
    timeout: float | None = None,
    target: Target | None = None,
) -> Validation:
    """Run both on `inputs`, or on drawn ones, and hold each element to the original's own rounding error.

    `baseline` runs the original and `executor` the result. By default both are onnxruntime with
    its optimiser off, or `onnx.reference` where that cannot load the original.
    With the `target` for which the result was lowered, it also runs as that computes.
    It gives up after `timeout` seconds, which by default grow with the size of the model.
    """
    options = Options(
        as_feeds(inputs),
        seed,
        styles,
        baseline,
        executor,
        tolerance,
        timeout=timeout,
        original_file=original_file,
    )
    return compare_models(
        module_of(original),
        module_of(result),
        options.for_target(None if target is None else get_target(target)),
    )


def compare_models(original: Module, result: Module, options: Options) -> Validation:
    on_the_cpu = all(capabilities_of(each).on_the_cpu for each in (options.baseline, options.executor))
    clock = Timeout(options.timeout or default_seconds(original, not on_the_cpu) * max(len(options.feeds), 1))
    work = partial(_compared, original, result, options, clock)
    if clock.seconds == math.inf:
        return work()
    picklable = not any(map(has_own_ops, (original, result)))  # their definitions stay in this process
    try:
        return contained(work, clock.seconds, clock.tick, movable=on_the_cpu, picklable=picklable)
    except (Died, MemoryError) as ending:
        return _cut_short(ending, clock)


def after_padding(padding: Validation, found: Validation) -> Validation:
    """One verdict for both steps."""
    if not found:
        return found
    earlier = {each.name: each for each in padding.outputs}
    outputs = tuple(worst([each, earlier.get(each.name, each)]) for each in found.outputs)
    set_aside = (*padding.set_aside, *found.set_aside)
    return replace(found, outputs=outputs, feeds=padding.feeds + found.feeds, set_aside=set_aside)


def _cut_short(ending: BaseException, clock: Timeout) -> Validation:
    crashed = isinstance(ending, Died) and not ending.timed_out
    if crashed:
        cause = (
            f"the runtime crashed on the {'result' if clock.last is Doing.RESULT else 'original'}: {ending}"
        )
    elif isinstance(ending, MemoryError):
        cause = "it gave up, for want of memory"
    else:
        cause = f"it gave up after {clock.seconds:g} s (see --timeout)"
    if crashed and clock.last is Doing.RESULT:
        return Validation(Outcome.MISMATCH, cause=cause)
    return Validation(Outcome.NOT_PROVEN, cause=cause)


def _compared(original: Module, result: Module, options: Options, clock: Timeout) -> Validation:
    if not original.graph.outputs:
        return Validation(Outcome.NOT_PROVEN, cause="the original has no outputs")
    original, tolerance = as_granted(original, result), options.tolerance
    if tolerance and NO_SIGNED_ZEROS in original.grants.assumptions:
        tolerance = replace(tolerance, signed_zeros=False)
    options = replace(
        options, feeds=[conformed(original, feed) for feed in options.feeds], tolerance=tolerance
    )
    try:
        (interface := Interface(original, result)).require_same_names()
        if interface.padding:
            feeds = feeds_within_bounds(interface, interface.padding, options, clock)
            options = replace(options, feeds=feeds, real_feeds=options.real_feeds and bool(options.feeds))
        if takes_segments(options.baseline) and takes_segments(options.executor):
            found = _in_onnxruntime(original, result, options, clock)
        else:
            found = _on_an_executor(original, result, options, clock)
        asks_a_backend = options.executor is not None and not is_plain_chain(options.executor)
        return (
            _also_in_half(found, original, result, options, clock)
            if found and options.half_backend and not asks_a_backend
            else found
        )
    except Incompatible as fault:
        return Validation(Outcome.MISMATCH, cause=str(fault))
    except ExecutionError as error:
        return Validation(Outcome.NOT_PROVEN, cause=str(error))


def _prepared(
    original: Module, result: Module, options: Options, seeded: bool = True
) -> tuple[Module, Module, Options]:
    """A file no longer stands for a module that this changes."""
    seeds = shared_seeds(original, result) if seeded else ({}, {})

    def prepared(module: Module, side: int, executor: str | Executor | None) -> Module:
        module = comparable(module, seeds[side])
        return without_saturation(module) if takes_segments(executor) else module

    mine, theirs = prepared(original, 0, options.baseline), prepared(result, 1, options.executor)
    if mine is not original:
        options = replace(options, original_file=None)
    if theirs is not result:
        options = replace(options, result_file=None)
    if isinstance(chain := options.executor, Chain):
        parts = [(prepared(part, 1, each), each) for part, each in chain.parts]
        options = replace(options, executor=replace(chain, parts=parts))
    return mine, theirs, options


def _in_onnxruntime(original: Module, result: Module, options: Options, clock: Timeout) -> Validation:
    file, source, as_read = options.original_file, options.source, original
    original, result, options = _prepared(original, result, options)
    if not is_heavy(result if Interface(original, result).padding else original):
        with ExitStack() as stack:
            try:
                small = Small(original, result, options, clock, stack)
            except Refused:
                raise
            except ExecutionError:  # some op has no kernel, so it gets a segment of its own
                pass
            else:
                if (
                    (found := small.verdict()).feeds
                    or found.outcome is Outcome.MISMATCH
                    or not small.lacked_a_kernel
                ):
                    return found
    if source is None and file is not None and not is_its_file(as_read, file):
        source = Source(file)
    return Lockstep(original, result, replace(options, source=source), clock).verdict()


def _on_an_executor(original: Module, result: Module, options: Options, clock: Timeout) -> Validation:
    """A fixed tolerance would hide much in a large model, so its lowering is checked in lockstep first."""
    heavy, chained = is_heavy(original), is_plain_chain(options.executor or "")
    lowering = None
    if heavy or chained or any(shared_seeds(original, result)):
        lowering = _in_onnxruntime(original, result, in_onnxruntime(options), clock)
        if lowering.outcome is Outcome.MISMATCH or (chained and not lowering):
            return lowering
        options = replace(options, source=None)
    # Another runtime draws other numbers from the same seed.
    original, result, options = _prepared(original, result, options, seeded=chained)
    original = as_granted(original, result, options.executor)
    with ExitStack() as stack:
        try:
            found = (Large if heavy else Small)(original, result, options, clock, stack).verdict()
        except (ExecutionError, Incompatible):
            if chained and lowering and lowering.compared < lowering.nodes:
                # a part has an op that nothing runs
                return lowering
            raise
    return replace(found, segments=lowering.segments) if found and lowering else found


def _also_in_half(
    found: Validation, original: Module, result: Module, options: Options, clock: Timeout
) -> Validation:
    """On the user's feeds, or on ordinary values: a backend in float16 was chosen for the magnitudes that occur."""
    options = replace(in_onnxruntime(options), styles=["plain"], source=None)
    original, result, options = _prepared(giving_up(original, [HALF, HALF_THROUGHOUT]), result, options)
    half = Lockstep(original, result, options, clock, in_half=True).verdict()
    if half.outcome is Outcome.MISMATCH:
        return replace(half, cause=f"in float16, as the backend computes, {half.cause}")
    outputs = tuple(
        worst(list(pair)) for pair in zip(found.outputs, half.outputs or found.outputs, strict=True)
    )
    aside = (f"in float16, {each}" for each in half.set_aside if each not in found.set_aside)
    return replace(
        found, outputs=outputs, segments=half.segments or found.segments, set_aside=(*found.set_aside, *aside)
    )
