"""The commands that look for faults: `diff`, `fuzz`, `reduce` and `replay`."""

from __future__ import annotations

from argparse import Namespace
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from .. import testing
from ..backend import ExecutionError, claim, require_ours, save
from ..frontend import load
from ..ir import InputError, printable
from ..testing.campaign import judged, shrunk
from ..testing.cases import Case, is_own_feed, write_feed
from ..testing.diffing import diff_with
from ..testing.subjects import COMPARED
from ..validation import STYLES, Options, draw_feeds
from .loading import changed_source, given_feeds, open_model, refutes_a_grant


def diff(arguments: Namespace) -> int:
    first = open_model(arguments, arguments.a)
    feeds = given_feeds(arguments, first)
    if refutes_a_grant(first, feeds):
        return 1
    options = Options(
        feeds or (),
        arguments.seed,
        baseline=arguments.baseline,
        executor=arguments.executor,
        timeout=arguments.timeout,
        source=changed_source(arguments, arguments.a, first),
    )
    found = diff_with(first, load(arguments.b), options, arguments.tolerance, arguments.fp16)
    print(printable(str(found)))
    return 0 if found else 1


def _subject(arguments: Namespace) -> testing.Subject:
    if arguments.tool is not None and arguments.target is not None:
        raise InputError("--command cannot be combined with --target")
    subject = testing.Subject(
        arguments.passes,
        arguments.target,
        arguments.tool,
        arguments.timeout,
        arguments.executor,
        arguments.fp16,
    )
    subject.check()
    return subject


def _cluster(address: str, stack: ExitStack) -> Executor:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--scheduler needs dask: pip install ".[dask]"') from None
    try:
        executor: Executor = stack.enter_context(Client(address, timeout=15)).get_executor(pure=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a scheduler at {address}: {error}") from None
    return executor


def fuzz(arguments: Namespace) -> int:
    subject, folder = _subject(arguments), Path(arguments.output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    with ExitStack() as stack:
        executor = _cluster(arguments.scheduler, stack) if arguments.scheduler else None
        bar = stack.enter_context(tqdm(total=arguments.count, disable=None, leave=False, unit="case"))
        campaign = testing.fuzz(
            subject,
            count=arguments.count,
            seed=arguments.seed,
            folder=folder,
            executor=executor,
            jobs=arguments.jobs,
            progress=bar.update,
        )
    print(printable(str(campaign)))
    return 0 if campaign else 1


def reduce(arguments: Namespace) -> int:
    subject, output = _subject(arguments), Path(arguments.output)
    module = open_model(arguments, arguments.model)
    try:
        drawn = (next(draw_feeds(module, style, 0)) for style in STYLES)
        case = Case(module, tuple(given_feeds(arguments, module) or drawn))
    except ExecutionError as error:
        raise InputError(f"{error}; give --inputs") from None
    claim(output)
    claim(output.with_suffix(".npz"))
    require_ours(output.with_suffix(".npz"), is_own_feed(output.with_suffix(".npz")))
    fault, _ = judged(subject, case)
    if fault is None:
        print("the model does not fail, so there is nothing to reduce")
        return 1
    small = shrunk(subject, case, fault, seconds=1800)
    save(small.module, output)
    write_feed(small.feeds[0], output.with_suffix(".npz"))
    print(printable(f"{fault.kind}: {fault.message}"))
    print(f"reduced {case.size} nodes to {small.size}; wrote {output} and {output.with_suffix('.npz')}")
    return 0


def replay(arguments: Namespace) -> int:
    fault, fired = judged(_subject(arguments), Case.load(arguments.finding))
    if fault is None and not fired[COMPARED]:
        print("nothing was compared: a model does not run, or no feed counts")
        return 1
    print(printable(f"{fault.kind}: {fault.message}" if fault else "it no longer fails"))
    return int(fault is not None)
