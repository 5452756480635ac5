"""Functions as executors, in a child process."""

import dataclasses
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import model

import onnxlower
from onnxlower import InputError
from onnxlower.backend import Crashed, get_executor

RUNTIMES = Path(__file__).parents[1] / "support/runtimes.py"
TOY = f"{RUNTIMES}:toy"
EXP, FEED = model("float[2] x", "y = Exp(x)", opset=17), {"x": np.ones(2, np.float32)}


@pytest.mark.parametrize("name", [f"{RUNTIMES}:pid", "runtimes:pid", f"{RUNTIMES}:pid@{sys.prefix}"])
def test_the_child_is_kept_between_calls(name):
    first, second = (onnxlower.execute(EXP, FEED, name)[0] for _ in "12")
    assert first[0] == second[0] > 0


def test_a_crash_or_a_hang_costs_one_call():
    for name, timed_out in (("crashes", False), ("hangs", True)) * 2:
        with pytest.raises(Crashed) as caught:
            onnxlower.execute(
                EXP, FEED, replace(get_executor(f"{RUNTIMES}:{name}"), seconds=0.2 if timed_out else 60)
            )
        assert caught.value.timed_out == timed_out


def test_another_dtype_and_axes_of_size_1_are_no_difference():
    assert onnxlower.validate(EXP, EXP, executor=f"{RUNTIMES}:widens", inputs=FEED)


def test_a_refusal_is_not_a_mismatch_but_a_wrong_value_is():
    refused, wrong = (
        model("float[8] x", body, opset=17) for body in ("y = Sin(x)", "y = LeakyRelu<alpha=0.5>(x)")
    )
    assert onnxlower.validate(refused, refused, executor=TOY).outcome is onnxlower.Outcome.NOT_PROVEN
    assert onnxlower.validate(wrong, wrong, executor=TOY).outcome is onnxlower.Outcome.MISMATCH


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{RUNTIMES}", "needs its function"),
        (f"{RUNTIMES}:absent", "absent"),
        ("absent.py:run", "no file"),
        ("no_such_module:run", "no_such_module"),
        (f"{RUNTIMES}:returns_a_list", "dict of arrays"),
        (f"{TOY}@nowhere", "neither a Python"),
        ("tracked", "did you mean 'tract'"),
    ],
)
def test_a_mistake_is_named(name, words):
    with pytest.raises(InputError, match=words):
        onnxlower.execute(EXP, FEED, name)


def test_diff_reduce_and_replay_find_the_op_that_a_runtime_gets_wrong(tmp_path, cli):
    body = "a = Exp(x) b = Sub(x, a) c = LeakyRelu<alpha=0.5>(b) d = Mul(c, c) y = Add(d, x)"
    onnxlower.save(model("float[8] x", body, opset=17), path := tmp_path / "m.onnx")
    status, printed = cli("diff", path, path, "--executor", TOY)
    assert status == 1 and "made by LeakyRelu" in printed
    assert cli("reduce", path, "-o", tmp_path / "small.onnx", "--executor", TOY)[0] == 0
    assert onnxlower.load(tmp_path / "small.onnx").op_counts() == {"LeakyRelu": 1}


def test_the_fuzzer_tests_a_runtime(tmp_path, cli):
    status, printed = cli(
        "fuzz", "--executor", f"{RUNTIMES}:crashes", "--count", 1, "--jobs", 1, "-o", tmp_path
    )
    assert status == 1 and "1 crash" in printed
    assert cli("replay", next(tmp_path.iterdir()), "--executor", f"{RUNTIMES}:crashes")[0] == 1


def test_qnn_is_one_executor_whichever_python_runs_it():
    here, there = get_executor("qnn"), get_executor(f"qnn@{sys.executable}")
    assert dataclasses.replace(here, name="") == dataclasses.replace(there, name="")


def test_qnn_refuses_what_it_would_leave_to_the_cpu():
    pytest.importorskip("onnxruntime_qnn")
    with pytest.raises(onnxlower.ExecutionError):
        onnxlower.execute(model("float[1,4] x", "y=Softsign(x)"), {"x": np.ones((1, 4), np.float32)}, "qnn")
