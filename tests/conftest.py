import gc
import importlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already fill the cores
pytest.register_assert_rewrite("helpers")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log)  # the long tests stand together


def pytest_collection_finish():
    importlib.import_module("onnx.reference.ops")  # or each validation's own process imports it again
    gc.freeze()


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status and all that it printed."""
    from onnxlower.cli import main

    def call(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return call


def pytest_configure():
    """A background job ignores Ctrl-C and nohup ignores SIGHUP, and the commands under test would inherit that."""
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: None)
