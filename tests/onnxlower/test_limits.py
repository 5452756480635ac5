"""Small models that ask for endless work, and commands that are stopped or cannot speak."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, model

import onnxlower
import onnxlower.testing
from onnxlower.backend.runtime import process
from onnxlower.validation import session, validator

X = "float[1,1,2,2] x"
posix = pytest.mark.skipif(sys.platform != "linux", reason="it uses signals and /dev/full")


def loop(inner, depth=0, trips="@1000", source="x", result="y"):
    formals = f"(int64 i{depth}, bool c{depth}, float[1,1,2,2] v{depth}) => (bool d{depth}, float[1,1,2,2] r{depth})"
    return f'{result} = Loop({trips}, "", {source}) <body = b{depth} {formals} {{ d{depth} = Identity(c{depth}) {inner} }}>'


ENDLESS = model(X, loop("r0 = Sin(v0)", trips="@1000000000000"))


def command(*words, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "onnxlower", *map(str, words)], stderr=subprocess.PIPE, text=True, **options
    )


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        (X, loop(loop("r1 = Sin(v1)", 1, source="v0", result="r0")), "the model's loops"),
        (
            X,
            "s0 = Sin(x) "
            + " ".join(loop(f"r{n} = Sin(v{n})", n, source=f"s{n}", result=f"s{n + 1}") for n in range(80))
            + " y = Sin(s80)",
            "the model's loops",
        ),
        ("float[1,1000000000] x", "y = Hardmax(x)", "more than"),
        ("int64[2] x", "y = OneHot(x, @1000000000, W(2))", "moderate size"),
        ("int64 x", "a = Range(@0, @1000000000000, @1) y = Add(a, x)", "more than"),
    ],
    ids=["nested loops", "many loops", "hardmax", "one-hot", "range"],
)
def test_past_a_limit_the_node_stays_with_the_cause(inputs, body, words):
    report = onnxlower.lower(model(inputs, body), "dla").report
    assert words in str([each.declines for each in report.illegal])


def test_calls_that_double_and_a_rank_beyond_numpy_are_refused():
    head = '<domain:"local", opset_import:["":21, "local":1]>'
    functions = [f"{head} f{n + 1} (a) => (c) {{ b = local.f{n}(a) c = local.f{n}(b) }}" for n in range(17)]
    with pytest.raises(onnxlower.InputError, match="expands to more than"):
        model(X, f"y = local.f17(x) FUNCTIONS {head} f0 (a) => (b) {{ b = Sin(a) }} {' '.join(functions)}")
    for inputs, body in (
        (f"float{[1] * 65} x", "y = Relu(x)"),
        (f"float{[1] * 20} x", f"y = Unsqueeze(x, {list(range(45))})"),
    ):
        with pytest.raises(onnxlower.InputError, match="rank 65"):
            model(inputs, body)


def test_a_long_chain_of_recipes_does_not_recurse():
    casts = " ".join(f"c{n + 1} = Cast<to={(10, 1)[n % 2]}>(c{n})" for n in range(1200))
    module = model("float[4096] x", f"c0 = Floor(W(4096)) {casts} y = Add(x, c1200)")
    assert_same(module, onnxlower.pipeline("simplify")(module), styles=["plain"])


@pytest.mark.parametrize("forks", [sys.platform == "linux", False])
@pytest.mark.parametrize("executor", [None, "reference"])
def test_validation_gives_up_and_says_so(monkeypatch, forks, executor):
    monkeypatch.setattr(process, "can_fork", lambda: forks)
    found = onnxlower.validate(ENDLESS, ENDLESS, baseline=executor, timeout=0.3)
    assert found.outcome is onnxlower.Outcome.NOT_PROVEN and "gave up after 0.3 s" in found.cause


@posix
def test_a_result_on_which_the_runtime_crashes_is_a_mismatch(monkeypatch):
    monkeypatch.setattr(process, "can_fork", lambda: True)
    monkeypatch.setattr(
        session.Session,
        "run_result",
        lambda self, feed: self.clock.doing(validator.Doing.RESULT)(os._exit)(9),
    )
    module = model(X, "y = Sin(x)")
    found = onnxlower.validate(module, module)
    assert found.outcome is onnxlower.Outcome.MISMATCH and "crashed on the result" in found.cause


def test_inputs_too_large_to_draw_are_not_drawn():
    module = model("float[8192,8192] x", "y = Relu(x)")
    assert "too many to draw" in onnxlower.validate(module, module).cause


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_command_inside_the_runtime(tmp_path, number):
    onnxlower.save(ENDLESS, path := tmp_path / "m.onnx")
    words = [
        "opt",
        path,
        "-o",
        tmp_path / "o.onnx",
        "--passes",
        "simplify",
        "--print-after",
        "ir",
        "--timeout",
        600,
    ]
    process = command(
        *words,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process.stdout.readline()
    time.sleep(1)
    process.send_signal(number)
    assert process.communicate(timeout=60)[1] == "onnxlower: interrupted\n" and os.listdir(tmp_path) == [
        "m.onnx"
    ]


@posix
def test_a_tool_that_times_out_takes_its_children_along(tmp_path):
    tool = f"sh -c 'sleep 600 & echo $! > {tmp_path}/pid; wait' {{input}} {{output}}"
    case = onnxlower.testing.Case(model(X, "y = Sin(x)"), ())
    assert onnxlower.testing.Subject(command=tool, timeout=1).judge(case)[0].kind == "timeout"
    time.sleep(0.2)
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()


@posix
def test_a_full_or_closed_standard_output_gives_no_traceback():
    with open("/dev/full", "w") as full:
        assert (
            command("passes", stdout=full).communicate()[1]
            == "onnxlower: cannot write the output: No space left on device\n"
        )
    assert command("passes", preexec_fn=lambda: os.close(1)).communicate()[1] == ""


def test_a_damaged_feed_and_a_malformed_branch_are_named(tmp_path, cli):
    onnxlower.save(model(X, "y = Sin(x)"), path := tmp_path / "m.onnx")
    np.savez_compressed(feed := tmp_path / "feed.npz", x=np.ones((1, 1, 2, 2)))
    feed.write_bytes(feed.read_bytes()[:55] + b"\xff" * 20 + feed.read_bytes()[75:])
    status, printed = cli("diff", path, path, "--inputs", feed)
    assert status == 2 and "cannot read the inputs" in printed
    with pytest.raises(onnxlower.InputError, match="2 outputs"):
        model(
            f"{X}, bool c",
            "y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b, d) { b = Sin(x) d = Cos(x) }>",
        )
