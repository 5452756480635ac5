"""Executors that are a function in a child process: a user's own, or one that asks a vendor's runtime."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxlower.frontend import open_model
from onnxlower.ir import DType, InputError, note_read

from .executor import Capabilities, Crashed, ExecutionError, Feed, Runner
from .process import Child
from .vendors import VENDORS, Vendor

_HERE = Path(__file__).parent
_START_SECONDS = 300
# Otherwise glibc maps each large tensor afresh, and the time of a small model is that of its page faults.
_REUSED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 26)}
_VENDOR = re.compile(rf"({'|'.join(VENDORS)})(?:\{{device=([\w.:-]+)\}})?")
# A worker serves any thread, so there are only as many as there are runs at one time. A device may allow one.
_idle: dict[tuple[Any, ...], list[_Worker]] = defaultdict(list)


@dataclass(frozen=True)
class External:
    """`name` is `FILE.py:FUNCTION`, `module:function` or a vendor's. `{device=NAME}` and `@PYTHON` may follow."""

    name: str
    source: str
    function: str
    python: str = sys.executable
    seconds: float = 600  # for one run
    half_precision: bool = False
    device: str = ""

    @property
    def vendor(self) -> Vendor | None:
        return VENDORS.get(self.function) if Path(self.source).parent == _HERE else None

    @property
    def capabilities(self) -> Capabilities:
        simulated = self.vendor is not None and self.vendor.simulated
        return Capabilities(self.half_precision, approximates=True, contained=True, simulated=simulated)

    def open(self, model: Path | bytes) -> Runner:
        proto = open_model(model, mapped=True)[0] if isinstance(model, Path) else onnx.load_from_string(model)
        inputs, outputs = [each.name for each in proto.graph.input], list(proto.graph.output)

        def run(feed: Feed) -> list[Any]:
            given = {name: feed[name] for name in inputs if name in feed}
            with self._worker() as worker:
                results = worker.run(model, given, [each.name for each in outputs], self)[0]
            return [_as_declared(*pair) for pair in zip(results, outputs, strict=True)]

        with self._worker():  # one that does not start is the user's mistake, and no refusal
            return run

    def seconds_to_run(self, model: Path | bytes, feed: Feed, outputs: list[str]) -> float | None:
        """Without the loading. None for a simulator, and for a function that does not tell."""
        if self.vendor and not self.vendor.timed:
            return None
        with self._worker() as worker:
            return worker.run(model, feed, outputs, self, timed=True)[1]

    def convert(self, model: Path | bytes) -> dict[str, bytes]:
        """What a vendor's converter makes of the model, by suffix. Raises ExecutionError."""
        assert self.vendor is not None
        with self._worker() as worker:
            return worker.convert(model, self, self.vendor.files)

    @property
    def version(self) -> str:
        with self._worker() as worker:
            return worker.version

    @property
    def fingerprint(self) -> str:
        """It changes with the user's file."""
        file = Path(self.source).parent != _HERE and self.source.lower().endswith(".py")
        return hashlib.sha256(Path(self.source).read_bytes()).hexdigest()[:16] if file else ""

    @contextmanager
    def _worker(self) -> Iterator[_Worker]:
        idle = _idle[self.source, self.function, self.python, self.fingerprint, os.getpid()]
        try:
            worker = idle.pop()
        except IndexError:
            worker = _Worker(self)
        try:
            yield worker
        finally:
            if worker.stop.alive:
                idle.append(worker)


def external_executor(name: str) -> External | None:
    """None if the name has neither of these forms."""
    spec, python = name, sys.executable
    for at in (at for at, letter in enumerate(name) if letter == "@"):  # a path may have one too
        if _VENDOR.fullmatch(name[:at]) or (name[:at].rpartition(":")[2].isidentifier() and ":" in name[:at]):
            spec, python = name[:at], _interpreter(name[at + 1 :])
            break
    if found := _VENDOR.fullmatch(spec):
        vendor, device = VENDORS[found[1]], found[2]
        if device and not vendor.device:
            raise InputError(f"the executor {found[1]} has no devices to choose from")
        half = vendor.half_precision or (found[1] == "openvino" and device not in (None, vendor.device))
        return External(
            name,
            str(_HERE / "vendors.py"),
            found[1],
            python,
            half_precision=half,
            device=device or vendor.device,
        )
    source, colon, function = spec.rpartition(":")
    if spec.lower().endswith(".py"):
        raise InputError(f"the executor needs its function too, as in {spec}:run")
    if not colon:
        return None
    if source.lower().endswith(".py"):
        if not Path(source).expanduser().is_file():
            raise InputError(f"there is no file {source}")
        source = str(Path(source).expanduser().resolve())
        note_read(Path(source), "the executor")
    return External(name, source, function, python)


def _interpreter(given: str) -> str:
    """An interpreter, or the folder of an environment. Links stay, since an environment's Python is one."""
    path = Path(given).expanduser()
    for each in (path / "bin/python", path / "Scripts/python.exe", path / "python.exe", path):
        if found := shutil.which(each):
            return os.path.abspath(found)
    raise InputError(f"{given} is neither a Python nor the folder of an environment")


def _as_declared(array: Any, declared: onnx.ValueInfoProto) -> Any:
    """Several runtimes have no way to keep a dtype, or an axis of size 1."""
    tensor = declared.type.tensor_type
    sizes = [each.dim_value for each in tensor.shape.dim]
    if tensor.HasField("shape") and all(each.HasField("dim_value") for each in tensor.shape.dim):
        if [n for n in sizes if n != 1] == [n for n in array.shape if n != 1] or (
            0 in sizes and not array.size
        ):
            array = array.reshape(sizes)
    if not tensor.elem_type:
        return array
    dtype = DType(tensor.elem_type)
    with np.errstate(all="ignore"), suppress(ValueError, TypeError):
        converted = array.astype(dtype.numpy)
        return converted if dtype.is_float or np.array_equal(converted, array) else array
    return array


class _Worker(Child):
    def __init__(self, executor: External) -> None:
        self.name, self.folder = executor.name, Path(tempfile.mkdtemp(prefix="onnxlower-"))
        self.log = self.folder / "log"
        environment = {
            **_REUSED_MEMORY,
            **os.environ,
            "TMPDIR": str(self.folder),
            "ONNXLOWER_LOG": str(self.log),
        }
        # This process's path finds the user's modules, but would bring its packages into another environment.
        environment["PYTHONPATH"] = os.pathsep.join(sys.path) if executor.python == sys.executable else ""
        with self.log.open("ab") as log:
            command = [executor.python, "-u", _HERE / "worker.py", executor.source, executor.function]
            super().__init__(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, text=True
            )
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        try:
            self.version = str(self._answer("", _START_SECONDS)["version"])
        except ExecutionError as error:
            self.stop()
            raise InputError(f"the executor {self.name} does not start: {error}") from None

    def run(
        self, model: Path | bytes, feed: Feed, outputs: list[str], executor: External, timed: bool = False
    ) -> tuple[list[Any], float | None]:
        for slot, (name, item) in enumerate(feed.items()):
            if not isinstance(item, np.ndarray | np.generic) or item.dtype.type.__module__ != "numpy":
                raise ExecutionError(
                    f"input {name!r} is not an array of one of numpy's own types", unsupported=True
                )
            np.save(self.folder / f"in{slot}.npy", item.astype(str) if item.dtype == object else item)
        answer = self._ask(model, executor, inputs=list(feed), outputs=outputs, timed=timed)
        return [np.load(self.folder / f"out{slot}.npy") for slot in range(len(outputs))], answer.get(
            "seconds"
        )

    def convert(self, model: Path | bytes, executor: External, suffixes: Sequence[str]) -> dict[str, bytes]:
        try:
            self._ask(model, executor, outputs=[])
            files = {suffix: self.folder / f"net{suffix}" for suffix in suffixes}
            return {suffix: file.read_bytes() for suffix, file in files.items() if file.is_file()}
        finally:
            for file in self.folder.glob("net.*"):
                file.unlink()

    def _ask(self, model: Path | bytes, executor: External, **more: Any) -> dict[str, Any]:
        if isinstance(model, bytes):
            (self.folder / "model.onnx").write_bytes(model)
        path = model.absolute() if isinstance(model, Path) else self.folder / "model.onnx"
        os.truncate(self.log, 0)
        request = {"model": str(path), "folder": str(self.folder), "device": executor.device, **more}
        return self._answer(f"{json.dumps(request)}\n", executor.seconds)

    def _answer(self, request: str, seconds: float) -> dict[str, Any]:
        process = self.process
        assert process.stdin and process.stdout
        with self.within(seconds) as expired:
            with suppress(OSError):
                process.stdin.write(request)
                process.stdin.flush()
            line = process.stdout.readline()
        if not line:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)  # for its own status
            self.stop()
        answer: dict[str, Any] = json.loads(line) if line else {"status": process.returncode}
        if expired.is_set():
            self.stop()
            raise Crashed(f"it gave no answer in {seconds:g} s", timed_out=True)
        if "status" in answer:
            raise Crashed(f"its process ended with status {answer['status']}")
        if "misuse" in answer:
            raise InputError(f"the executor {self.name}: {answer['misuse']}")
        if "error" in answer:
            raise ExecutionError(answer["error"], unsupported=True)
        return answer
