"""No file is lost, whatever the output is and whenever the writer is stopped."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower

FEED = {"x": np.ones((32, 32), np.float32)}
SIMPLIFY = ("--passes", "simplify", "--no-validate")


def weighted(op="Transpose"):
    return model("float[32,32] x", f"v = {op}(W(32,32)) y = Add(x, v)")


def result(source):
    return onnxlower.execute(
        source if isinstance(source, onnxlower.Module) else onnxlower.load(source), FEED
    )[0].tolist()


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxlower.save(weighted(), "m.onnx", external_data=True)
    onnxlower.save(weighted("Neg"), "other.onnx", external_data=True)
    np.savez("feed.npz", **FEED)
    Path("t.toml").write_text('format = 1\nextends = "qnn"')
    Path("locked.onnx").touch(0o444)
    Path("link").symlink_to("m.onnx.data")


@pytest.mark.parametrize(
    "words",
    [
        "opt m.onnx --passes simplify -o m.onnx.data",
        "opt m.onnx --passes simplify -o link",
        "opt m.onnx --passes simplify -o other.onnx.data",
        "opt m.onnx --passes simplify -o locked.onnx",
        "opt m.onnx --passes simplify -o feed.npz --inputs feed.npz",
        "opt m.onnx --passes simplify -o o.onnx --report m.onnx",
        "opt m.onnx --passes simplify -o o.onnx --report ./o.onnx",
        "compile m.onnx --target t.toml -o o.onnx --report t.toml",
        "check m.onnx --target qnn --report m.onnx.data",
        "reduce m.onnx --passes simplify -o feed.onnx --inputs feed.npz",
        "reduce m.onnx --passes simplify -o m.onnx",
        "learn --executor reference --model m.onnx -o m.onnx.data",
        f"opt m.onnx --passes simplify -o {'long' * 80}",
    ],
)
def test_a_harmful_output_is_refused(cli, words):
    before = contents()
    status, printed = cli(*words.split())
    assert status == 2 and "cannot write" in printed and contents() == before


def test_the_library_keeps_the_files_of_a_module_too():
    module = onnxlower.load("m.onnx")
    for write, name in (
        (onnxlower.check(module, "qnn").save, "m.onnx"),
        (lambda path: onnxlower.save(module, path), "m.onnx.data"),
    ):
        with pytest.raises(onnxlower.InputError, match="would overwrite"):
            write(name)


def test_writing_again_leaves_the_usual_two_files(cli):
    names = set(os.listdir())
    for _ in range(2):
        assert cli("opt", "m.onnx", "-o", "m.onnx", *SIMPLIFY, "--external-data")[0] == 0
    assert set(os.listdir()) == names and result("m.onnx") == result(weighted())


def test_a_backup_keeps_its_weights_and_old_ones_do_not_pile_up(cli):
    shutil.copy("m.onnx", "m.bak")
    for _ in range(3):
        assert cli("opt", "m.onnx", "-o", "m.onnx", *SIMPLIFY, "--external-data")[0] == 0
    assert result("m.bak") == result("m.onnx") == result(weighted())
    assert len(list(Path().glob("m.*.data"))) == 2


def test_a_link_is_replaced_and_not_written_through(cli):
    onnxlower.save(weighted(), "blob")
    Path("snapshot.onnx").symlink_to("blob")
    before = Path("blob").read_bytes()
    assert cli("opt", "snapshot.onnx", "-o", "snapshot.onnx", *SIMPLIFY)[0] == 0
    assert Path("blob").read_bytes() == before and not Path("snapshot.onnx").is_symlink()


def test_the_model_is_whole_after_each_change_to_a_file(monkeypatch):
    seen = []

    def watched(change):
        def call(*arguments, **options):
            change(*arguments, **options)
            seen.append(result("m.onnx"))

        return call

    for name in ("replace", "unlink", "link"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    onnxlower.save(model("float[32,32] x", "y = Mul(x, W(32,32))"), "m.onnx", external_data=True)
    monkeypatch.undo()
    old, new = result(weighted()), result(model("float[32,32] x", "y = Mul(x, W(32,32))"))
    assert seen[0] == old and seen[-1] == new and all(each in (old, new) for each in seen)


@pytest.mark.parametrize("suffix", [".onnxtxt", ".json", ".textproto"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_text_suffix_gives_text(suffix):
    module = model("float[32,32] x", "y = Add(x, #0.5)")
    onnxlower.save(module, path := f"text{suffix}")
    assert onnx.load(path).graph.node[0].op_type == "Add" and result(path) == result(module)


def test_many_data_files_are_not_held_open():
    body = "c0 = Identity(x) " + " ".join(f"c{n + 1} = Add(c{n}, W(32,32))" for n in range(200))
    proto = onnxlower.to_proto(whole := model("float[32,32] x", body, outputs="c200"))
    onnx.save(proto, "many.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    module = onnxlower.load("many.onnx")
    assert result(module) == result(whole)
    Path("k199").write_bytes(bytes(4097))
    with pytest.raises(onnxlower.InputError, match="overwritten"):
        onnxlower.to_proto(module)
