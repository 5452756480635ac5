"""Success means that it was checked, and no file of the user's is lost."""

import gzip
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import onnx
import pytest
from helpers import lowered, model
from small_targets import lacking, target_of

import onnxlower
from onnxlower.backend import io_recipe
from onnxlower.backend.runtime.deadline import Stopwatch
from onnxlower.backend.runtime.worker import refusal
from onnxlower.ir import Notice

EXECUTOR = """import os, time, onnxruntime
from pathlib import Path
HERE, calls = Path(__file__).parent, 0
def run(path, inputs):
    global calls
    calls += 1
    {}
    session = onnxruntime.InferenceSession(str(path))
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))
"""
CPU = ("--target", "onnxruntime")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxlower.save(model("float[2,3] x", "t=Tanh(x) y=Relu(t)"), "m.onnx")
    return tmp_path


def executor(line):
    with open("backend.py", "w") as file:
        file.write(EXECUTOR.format(line))
    return "--executor", "backend.py:run"


@pytest.mark.parametrize("command", ["compile", "split"])
@pytest.mark.parametrize(
    "line", ["raise RuntimeError('no kernel')", "os._exit(3)", "assert calls == 1", "time.sleep(600)"]
)
def test_a_result_that_the_executor_does_not_run_is_not_written(cli, command, line):
    status, printed = cli(
        command, "m.onnx", "-o", "out", *CPU, *executor(line), "--timeout", 3 if "sleep" in line else 600
    )
    assert status == 1 and "--repair" in printed and not os.path.exists("out")


def test_fuzzing_that_shows_nothing_fails(cli):
    assert cli("fuzz", "--count", 2, "--jobs", 1, "-o", "found", *executor("a_typo"))[0] == 1
    status, printed = cli("fuzz", "--count", 2, "--jobs", 1, "-o", "found", "--passes", "strip-qdq16")
    assert status == 1 and "0 changed" in printed


def test_a_replay_that_compares_nothing_fails(cli):
    onnxlower.testing.Case(onnxlower.load("m.onnx"), ({"x": np.ones((2, 3), np.float32)},)).save("case")
    assert cli("replay", "case", *executor("a_typo"))[0] == 1
    assert cli("replay", "case", *executor("pass"))[0] == 0


@pytest.mark.parametrize("command", ["compile", "split"])
@pytest.mark.parametrize("grant", [("--range", "x=0:1"), ("--assume", "finite")])
def test_the_users_own_inputs_refute_a_grant(cli, command, grant):
    np.savez("feed.npz", x=np.full((2, 3), np.inf, np.float32))
    status, printed = cli(
        command, "m.onnx", "-o", "out", *CPU, *grant, "--inputs", "feed.npz", "--no-validate"
    )
    assert status == 1 and "grant is false" in printed and not os.path.exists("out")


@pytest.mark.parametrize(("axis", "shape"), [(0, (8, 3)), (1, (2, 5))])
def test_a_changed_axis_that_mixes_is_told(axis, shape):
    proto = onnxlower.to_proto(model("float[2,3] x", f'["total"] s=ReduceSum(x,[{axis}]) y=Div(s,#2)'))
    with pytest.warns(Notice, match="'total'"):
        onnxlower.load(proto, shapes={"x": shape})


def test_waiting_for_a_core_uses_no_time(monkeypatch):
    class Starved:
        pid = 1
        children = cpu_times = staticmethod(lambda **_: ())

        def __init__(self, _):
            pass

        def status(self):
            return state

    now = iter(np.repeat(np.arange(0.0, 999, 100), [1, *[2] * 9]))
    monkeypatch.setattr("psutil.Process", Starved)
    monkeypatch.setattr(
        "onnxlower.backend.runtime.deadline.time", type("clock", (), {"monotonic": lambda: next(now)})
    )
    stopwatch, state = Stopwatch(1), "running"
    assert stopwatch.read() == 2
    state = "sleeping"
    assert stopwatch.read() == 102


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_a_hung_executor_and_leaves_nothing(folder, name):
    (temporary := folder / "temporary").mkdir()
    flags = executor(
        "(HERE / 'pid~').write_text(str(os.getpid())); (HERE / 'pid~').rename(HERE / 'pid'); time.sleep(600)"
    )
    words = [sys.executable, "-B", "-m", "onnxlower", "compile", "m.onnx", "-o", "out.onnx", *CPU, *flags]
    process = subprocess.Popen(words, env=os.environ | {"TMPDIR": str(temporary)}, stderr=subprocess.DEVNULL)
    while not (folder / "pid").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(getattr(signal, name))
    assert process.wait() != 0
    assert set(os.listdir()) - {"__pycache__"} == {
        "m.onnx",
        "backend.py",
        "temporary",
        "pid",
    } and not os.listdir(temporary)


def test_children_get_no_telemetry_unless_the_user_set_it(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "mine")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    _, name = executor(
        "assert (os.environ['OPENVINO_TELEMETRY_OPTOUT'], os.environ['ORT_DISABLE_TELEMETRY']) == ('1', 'mine')"
    )
    assert onnxlower.execute(onnxlower.load("m.onnx"), {"x": np.ones((2, 3), np.float32)}, name)[0].all()


def test_stored_facts_hold_only_for_the_same_model_and_grants(cli):
    table = str(list(range(100)))
    onnxlower.save(model("int64[100] n", f"a=Mul(n,{table}) y=Add(a,n)"), "n.onnx")
    assert cli("compile", "n.onnx", "-o", "out.onnx", "--target", "qnn", "--range", "n=0:9")[0] == 0
    assert cli("check", "out.onnx", "--target", "qnn")[0] == 0
    assert cli("check", "out.onnx", "--target", "qnn", "--range", "n=0:1000000000")[0] == 1
    proto = onnx.load("out.onnx")
    (weight,) = (each for each in proto.graph.initializer if each.dims == [100])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 10**7, weight.name))
    onnx.save(proto, "edited.onnx")
    assert cli("check", "edited.onnx", "--target", "qnn")[0] == 1


def test_the_steps_of_removed_adapters_stay_true(cli):
    assert cli("compile", "m.onnx", "-o", "bare.onnx", "--target", "dla", "--adapt-io")[0] == 0
    assert (
        cli(
            "compile",
            "bare.onnx",
            "-o",
            "half.onnx",
            "--target",
            "dla",
            "--adapt-io",
            "--fp16",
            "--no-validate",
        )[0]
        == 0
    )
    half = onnxlower.load("half.onnx")
    assert [list(step) for step in io_recipe(half)["inputs"][0]["steps"]] == [["reshape"], ["cast"]]
    assert onnxlower.testing.diff(onnxlower.load("m.onnx"), half, fp16=True)
    assert cli("opt", "bare.onnx", "-o", "out.onnx", "--passes", "", "--layout", "x=NHWC")[0] == 2


def test_a_plan_leaves_another_programs_weights(folder, cli):
    (folder / "m.bin").write_text("ncnn's")
    for _ in range(2):
        assert cli("plan", "m.onnx", *CPU, "-o", "m.json")[0] == 0
    data = json.loads((folder / "m.json").read_text())["data"]["file"]
    assert (folder / "m.bin").read_text() == "ncnn's" and {each.name for each in folder.glob("*.bin")} == {
        "m.bin",
        data,
    }


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("parts/part_0.onnx", ["split", "m.onnx", "-o", "parts", *CPU]),
        ("small.npz", ["reduce", "m.onnx", "-o", "small.onnx", "--passes", "simplify"]),
    ],
)
def test_a_name_that_the_user_did_not_type_is_not_replaced(folder, cli, name, words):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    assert cli(*words)[0] == 2 and (folder / name).read_text() == "mine"


@pytest.mark.parametrize("external", [False, True])
def test_a_split_that_fails_leaves_the_old_one(folder, monkeypatch, external):
    made = onnxlower.split(
        model("float[4,64] x", "a=MatMul(x,W(64,64)) b=Sin(a) y=MatMul(b,W(64,64))"), target_of("MatMul")
    )
    made.save("parts", external_data=external)
    before = {each.name: each.read_bytes() for each in (folder / "parts").iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr("onnxlower.backend.plans.manifest._put_manifest", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            made.save("parts", external_data=external)
    assert {each.name: each.read_bytes() for each in (folder / "parts").iterdir()} == before
    made.save("parts", external_data=external)
    assert set(os.listdir("parts")) == set(before) and onnxlower.load("parts/part_0.onnx")


def test_a_part_without_types_is_not_extracted(cli):
    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18, "acme" : 1]> g (float[2] x) => (float[2] y) {i=acme.Mystery(x) y=Relu(i)}'
    )
    onnx.save(proto, "odd.onnx")
    assert cli("extract", "odd.onnx", "-o", "out.onnx", "--from", "i")[0] == 1 and not os.path.exists(
        "out.onnx"
    )


def test_learning_stops_when_the_device_is_lost_and_goes_on_once_it_is_back(folder, cli):
    lost = "b'Tanh' in Path(path).read_bytes() and (HERE / 'gone').touch(); assert not (HERE / 'gone').exists() or (HERE / 'back').exists()"
    words = (
        "learn",
        "-o",
        "new.toml",
        "--model",
        "m.onnx",
        *executor(f"{lost}; print(os.getpid(), file=open(HERE / 'pids', 'a'))"),
    )
    status, printed = cli(*words)
    assert status == 2 and "device" in printed and not os.path.exists("new.toml")
    (folder / "back").touch()
    status, printed = cli(*words)
    assert status == 0 and "going on from" in printed and "Tanh" in onnxlower.get_target("new.toml").forms
    assert len(set((folder / "pids").read_text().split())) == 1


def test_a_journal_of_a_changed_executor_is_not_used(cli):
    words = ("learn", "-o", "new.toml", "--model", "m.onnx")
    assert cli(*words, *executor("a_typo"))[0] == 2
    assert "starting afresh" in cli(*words, *executor("another_typo"))[1]


def test_the_report_says_what_it_costs():
    report = onnxlower.lower(model("float[2,8] x", "y=MatMul(x,W(8,4))"), "dla").report
    assert (report.before.multiplications, report.before.moved_bytes, report.before.peak_bytes) == (
        64,
        224,
        32,
    )
    report = onnxlower.lower(model("float[1,300] x", '["pick"] y,i=TopK(x,[200])'), lacking("")).report
    assert report.grown[0]["node"] == "pick" and "TopK 'pick'" in str(report)


@pytest.mark.parametrize(
    ("length", "count"), [(151_936, 1), (151_936, 50), (3_000_000, 5), (700, 700), (1000, 33)]
)
def test_a_long_top_k_stays_in_proportion(length, count):
    module = model(f"float[1,{length}] x", f"y,i=TopK(x,[{count}])", outputs="y, i")
    result = onnxlower.lower(module, lacking(""), assume=["finite"])
    before, after = result.report.before, result.report.after
    assert (
        result.report.legal
        and after.weight_bytes < 2e6 + 4 * length
        and after.peak_bytes < 20 * before.moved_bytes
    )
    feed = {"x": np.random.default_rng(0).integers(0, 500, (1, length)).astype(np.float32)}
    assert all(map(np.array_equal, *(onnxlower.execute(each, feed) for each in (module, result.module))))


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ("float[1500,2] x, int64[900,1] i, float[900,2] u", "ScatterND"),
        ("float[1100,2] x, int64[999,2] i, float[999,2] u", "ScatterElements"),
    ],
)
def test_a_large_scatter_sorts_its_indices(inputs, code, reduction):
    module = model(inputs, f'y={code}<reduction="{reduction}">(x,i,u)')
    result = onnxlower.lower(module, "dla", ranges={"i": (0, 1099)}, assume=["finite"])
    assert result.report.legal and result.report.after.peak_bytes < 20 * result.report.before.moved_bytes
    rng = np.random.default_rng(0)
    feed = {v.name: rng.integers(0, 1100, v.shape).astype(v.dtype.numpy) for v in module.graph.inputs}
    if reduction == "none":  # the standard leaves repeated indices open
        feed["i"] = np.stack([rng.permutation(1100)[: len(feed["i"])] for _ in feed["i"].T], 1)
    assert np.array_equal(*(onnxlower.execute(each, feed)[0] for each in (module, result.module)))


def test_a_deep_tree_is_walked_and_not_tested_at_every_node():
    rng, inner, nodes = np.random.default_rng(0), 255, list(range(511))
    settings = {
        "nodes_treeids": [0] * 511,
        "nodes_nodeids": nodes,
        "nodes_modes": ["BRANCH_LEQ"] * inner + ["LEAF"] * 256,
        "nodes_featureids": rng.integers(0, 4, 511).tolist(),
        "nodes_values": rng.normal(size=511).round(2).tolist(),
        "nodes_truenodeids": [2 * n + 1 if n < inner else 0 for n in nodes],
        "nodes_falsenodeids": [2 * n + 2 if n < inner else 0 for n in nodes],
        "target_treeids": [0] * 256,
        "target_nodeids": nodes[inner:],
        "target_ids": [0] * 256,
        "target_weights": rng.normal(size=256).round(2).tolist(),
    }
    spelt = ",".join(f"{name}={json.dumps(item)}" for name, item in settings.items())
    module = model("float[64,4] x", f"y=ai.onnx.ml.TreeEnsembleRegressor<n_targets=1,{spelt}>(x)")
    assert lowered(module, lacking("")).report.after.peak_bytes < 64 * 511


def test_a_small_table_is_looked_up_by_rows():
    module = model("int64[1,64] i", "y=Gather(W(2,384),i)")
    assert (
        len(onnxlower.lower(module, "ncnn", ranges={"i": (0, 1)}, assume=["finite"]).module.graph.ops) <= 20
    )


def test_a_suggested_flag_is_one_word_for_the_shell():
    name = "token ids;$(date)"
    report = onnxlower.lower(model(f'int64[1,4] "{name}"', f'y=Mul("{name}","{name}")'), "dla").report
    assert f"{name}=LO:HI" in shlex.split(report.illegal[0].next_step)


def test_a_foreign_file_is_named(folder, cli):
    (folder / "gz").write_bytes(gzip.compress((folder / "m.onnx").read_bytes()))
    (folder / "page").write_text("\n<!DOCTYPE html><html><body>Not found</body></html>")
    (folder / "ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(40))
    with zipfile.ZipFile("zip", "w") as archive:
        archive.write("m.onnx")
    for name, word in {"gz": "gzip", "page": "html", "ort": "ort format", "zip": "zip"}.items():
        status, printed = cli("show", name)
        assert status == 2 and word in printed.partition("kind of file")[2].lower(), printed


def test_remarks_in_latin_1_load(folder):
    proto = onnx.load("m.onnx")
    proto.doc_string = proto.graph.node[0].doc_string = proto.producer_name = "Jos?"
    proto.metadata_props.add(key="author", value="Jos?")
    (folder / "m.onnx").write_bytes(proto.SerializeToString().replace(b"Jos?", b"Jos\xe9"))
    again = onnxlower.to_proto(onnxlower.load("m.onnx"))
    assert again.doc_string == again.metadata_props[0].value == "Jos\xe9"


def test_a_refusal_shows_its_cause():
    error = RuntimeError("no kernel for Tanh\n\nStack backtrace:\n" + "  0: a frame\n" * 99)
    assert refusal(error) == {"error": "no kernel for Tanh"}
