"""What differs between operating systems. `.ci/wine` runs this file with a Windows Python."""

import importlib.util
import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from helpers import model

import onnxlower
from onnxlower.backend import Child, ExecutionError
from onnxlower.ir import command_line

FEED = {"x": np.float32([[-1, 2]])}


def command(folder, *words):
    with open(folder.parent / f"{folder.name}.log", "w+") as log:
        status = subprocess.call(
            [sys.executable, "-P", "-m", "onnxlower", *words], cwd=folder, stdout=log, stderr=log
        )
        log.seek(0)
        return status, log.read()


@pytest.mark.parametrize("external", [False, True])
def test_a_model_is_saved_over_the_file_that_it_maps(tmp_path, external):
    path, feed = tmp_path / "m.onnx", {"x": np.ones((1, 1200), np.float32)}
    onnxlower.save(model("float[1,1200] x", "y=MatMul(x,W(1200,1200))"), path, external_data=external)
    module = onnxlower.load(path)
    onnxlower.save(module, path, external_data=external)
    (first,), (second,) = (onnxlower.execute(each, feed) for each in (module, onnxlower.load(path)))
    assert first.any() and np.array_equal(first, second)


@pytest.mark.skipif(not importlib.util.find_spec("MNN"), reason="needs the mnn extra")
def test_a_vendors_tool_works_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.mnn").write_text("mine")
    assert onnxlower.execute(model("float[1,2] x", "y=Relu(x)", 17), FEED, "mnn")[0].tolist() == [[0, 2]]
    with pytest.raises(ExecutionError):
        onnxlower.execute(model("float[1,2] x", "y=Hardmax(x)", 17), FEED, "mnn")
    assert os.listdir(tmp_path) == ["net.mnn"] and (tmp_path / "net.mnn").read_text() == "mine"


def test_a_crash_of_the_runtime_is_a_verdict(tmp_path):
    """The least integer over -1 traps on x86."""
    onnxlower.save(model("int32[1] x, int32[1] z", "y=Mod(x,z)"), tmp_path / "m.onnx")
    np.savez(tmp_path / "feed.npz", x=np.int32([-(2**31)]), z=np.int32([-1]))
    _, printed = command(tmp_path, "opt", "m.onnx", "-o", "out.onnx", "--passes", "", "--inputs", "feed.npz")
    assert "validation:" in printed and not list(tmp_path.glob("*.partial"))


def test_a_childs_own_children_end_with_it(tmp_path):
    grandchild = "import os, sys, time; open(sys.argv[1] + '~', 'w').write(str(os.getpid())); os.rename(sys.argv[1] + '~', sys.argv[1]); time.sleep(600)"
    start = "import subprocess, sys; subprocess.call([sys.executable, '-c', *sys.argv[1:]])"
    child = Child([sys.executable, "-c", start, grandchild, tmp_path / "pid"])
    while not (tmp_path / "pid").exists():
        assert child.process.poll() is None
        time.sleep(0.05)
    process = psutil.Process(int((tmp_path / "pid").read_text()))
    child.stop()
    with pytest.raises(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE and process.is_running():
            time.sleep(0.05)
        raise psutil.NoSuchProcess(process.pid)


def test_a_printed_command_is_read_back_by_the_shell(tmp_path):
    words = ["token ids;$(date)=0:9", "a&b", "it's"]
    (tmp_path / "echo.py").write_text(
        "import json, sys; open('words.json', 'w').write(json.dumps(sys.argv[1:]))"
    )
    subprocess.call(command_line([sys.executable, "echo.py", *words]), shell=True, cwd=tmp_path)
    assert json.loads((tmp_path / "words.json").read_text()) == words


def test_a_split_replaces_an_earlier_one(tmp_path):
    for body in ("a=Relu(x) b=Det(a) y=Relu(b)", "y=Relu(x)"):
        onnxlower.split(model("float[N,2,2] x", body), "onnxruntime").save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["manifest.json", "part_0.onnx"]
