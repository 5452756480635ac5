"""The child process of an executor: worker.py SOURCE FUNCTION

It may run in a vendor's old environment, so it needs only numpy and imports nothing of this package. Each
request and answer is a line of JSON. Arrays are .npy files beside the log, since pickles do not cross versions.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Answer = dict[str, Any]
_END = 160
SECONDS = "#seconds"  # among an executor's results: how long the run took, without the loading
_TIMED_RUNS, _TIMED_SECONDS = 200, 0.1  # it is timed until either is reached


def imported(source: str) -> Any:
    if not source.lower().endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    name = f"executor_{Path(source).stem}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if Path(source).parent != Path(__file__).parent:
        sys.path.insert(0, str(Path(source).parent))
    spec.loader.exec_module(module)
    return module


def refusal(error: BaseException) -> Answer:
    """Its cause may stand first or last, so a long message loses its middle. A backtrace is left to the log."""
    traceback.print_exc()
    message = re.split(r"(?im)^\s*(?:stack backtrace|backtrace|stack trace)\b", str(error))[0]
    message = re.sub(r"(?m)^Traceback \(most recent call last\):\n(?:[ \t].*\n)*", "", message)
    message = " ".join(message.split())
    if len(message) > 2 * _END:
        message = f"{message[:_END]} ... {message[-_END:]}"
    return {"error": message or type(error).__name__}


def answered(call: Callable[[Path, dict[str, Any]], Any], request: dict[str, Any]) -> Answer:
    import numpy as np

    folder, wanted = Path(request["folder"]), request["outputs"]
    feed = {name: np.load(folder / f"in{slot}.npy") for slot, name in enumerate(request["inputs"])}
    try:
        results = call(Path(request["model"]), feed)
    except (Exception, SystemExit) as error:
        return refusal(error)
    if not hasattr(results, "keys"):
        return {"misuse": f"it has to return a dict of arrays by output name, not a {type(results).__name__}"}
    for slot, name in enumerate(wanted):
        if name not in results:
            return {"error": f"it gave no result for {name!r}"}
        array = np.asarray(results[name])
        np.save(folder / f"out{slot}.npy", array.astype(str) if array.dtype == object else array)
    return {"seconds": float(results[SECONDS])} if SECONDS in results else {}


def least_seconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def apart(work: Callable[[], Answer]) -> Answer:
    """Vendors' tools crash, keep state and litter their folder. Where a fork is safe, it spares importing them again."""
    folder, home = tempfile.mkdtemp(dir=os.environ["TMPDIR"]), os.getcwd()
    os.chdir(folder)
    try:
        return _in_a_fork(work, Path(folder, "answer.json")) if sys.platform == "linux" else work()
    finally:
        os.chdir(home)
        shutil.rmtree(folder, ignore_errors=True)


def _in_a_fork(work: Callable[[], Answer], reply: Path) -> Answer:
    if not (child := os.fork()):
        try:
            reply.write_text(json.dumps(work()))
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return json.loads(reply.read_text()) if reply.exists() else {"status": status}


def main(source: str, name: str) -> None:
    with suppress(ValueError):
        sys.path.remove(str(Path(__file__).parent))
    answers = os.dup(1)
    os.dup2(2, 1)  # what the runtime prints must not end up among the answers
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(answer: Answer) -> None:
        os.write(answers, f"{json.dumps(answer)}\n".encode())

    try:
        importlib.import_module("numpy")
        module = imported(source)
        function = getattr(module, name)
        built_in = Path(source).parent == Path(__file__).parent
        send({"version": module.prepare(name) if built_in else ""})
    except (Exception, SystemExit) as error:
        send(refusal(error))
        return

    def serve(request: dict[str, Any]) -> Answer:
        if not built_in:
            return answered(function, request)
        names, device = request["outputs"], request["device"]

        def call(model: Path, feed: dict[str, Any]) -> dict[str, Any]:
            run = function(str(model), feed, names, device)
            results = dict(zip(names, run() or (), strict=False))
            return results | {SECONDS: least_seconds(run)} if request.get("timed") else results

        def convert() -> Answer:
            try:
                function(request["model"], None, names, device)
            except (Exception, SystemExit) as error:
                return refusal(error)
            for file in Path().glob("net.*"):
                shutil.move(file, Path(request["folder"], file.name))
            return {}

        return apart(lambda: answered(call, request) if "inputs" in request else convert())

    for line in requests:
        send(serve(json.loads(line)))


if __name__ == "__main__":
    main(*sys.argv[1:])
