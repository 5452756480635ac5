import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model

import onnxlower

EXAMPLE = Path(__file__).parents[2] / "examples" / "attention.onnxtxt"
PINNED = ("--dim", "batch=2", "--range", "ids=0:9")
SCRIPT = "<script>alert(1)</script>"


def test_compile_writes_only_a_legal_validated_model(tmp_path, cli):
    out = tmp_path / "out.onnx"
    status, printed = cli("compile", EXAMPLE, "-o", out, "--target", "dla")
    assert status == 1 and "--shape ids=" in printed and not out.exists()
    status, printed = cli("compile", EXAMPLE, "-o", out, "--target", "dla", *PINNED, "--assume", "finite")
    assert status == 0 and "validation: match" in printed and "every node is legal" in printed
    assert (
        cli("check", out, "--target", "dla")[0] == 0
        and cli("check", EXAMPLE, "--target", "dla", *PINNED)[0] == 1
    )
    assert cli("diff", EXAMPLE, out, *PINNED)[0] == 0


def test_a_refusal_says_what_to_do(tmp_path, cli):
    onnxlower.save(model("int64[4] n", "y=Mul(n,n)"), source := tmp_path / "m.onnx")
    status, printed = cli("compile", source, "-o", tmp_path / "out.onnx", "--target", "dla")
    assert status == 1 and "Mul 'y' is not legal on dla" in printed and "--range n=LO:HI" in printed
    assert cli("compile", source, "-o", tmp_path / "out.onnx", "--target", "dla", "--allow-illegal")[0] == 0


def test_a_wrong_pass_is_caught_located_and_not_written(tmp_path, cli):
    onnxlower.save(model("float[4] x", "a=Sin(x) b=Sub(a,x) y=Tanh(b)"), source := tmp_path / "m.onnx")
    status, printed = cli(
        "opt", source, "-o", tmp_path / "out.onnx", "--passes", "simplify,planted:swaps_operands"
    )
    assert status == 1 and "the rule swaps_operands, applied to Sub 'b'" in printed
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "out.onnx.reproducer"]
    status, printed = cli(
        "opt", source, "-o", source, "--passes", "planted:swaps_operands", "--check-each", "validate"
    )
    assert status == 1 and "after planted:swaps_operands" in printed


@pytest.mark.parametrize("shape", ["2,3", "2x3", "[2, 3]"])
def test_names_and_shapes_as_people_write_them(tmp_path, cli, shape):
    b, name = onnxlower.Builder(), "in/put:0=é"
    onnxlower.save(
        b.module({"y": b.op("Neg", b.input(name, onnxlower.DType.FLOAT, ("N", None)))}),
        source := tmp_path / "mö del.onnx",
    )
    np.savez(feed := tmp_path / "feed.npz", **{name: np.full((2, 3), -0.5)})
    status, printed = cli(
        "opt",
        source,
        "-o",
        source,
        "--passes",
        "",
        "--shape",
        f"{name}={shape}",
        "--range",
        f"{name}=-1:1e0",
        "--inputs",
        feed,
    )
    assert status == 0 and "match on 1 feed" in printed
    assert onnxlower.load(source).graph.outputs[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--range", "ids=9:0"), "is empty"),
        (("--range", "id=0:9"), "did you mean 'ids'"),
        (("--range", "ids=0-9"), "is not LO:HI"),
        (("--assume", "finit"), "did you mean 'finite'"),
        (("--inputs", "absent.npz"), "absent.npz"),
        (("--report", "absent/r.json"), "no folder"),
        (("--passes", "legalise-ops"), "needs a target"),
    ],
)
def test_bad_flags(tmp_path, cli, flags, message):
    status, printed = cli("opt", EXAMPLE, "-o", tmp_path / "out.onnx", "--passes", "simplify", *flags)
    assert status == 2 and message in printed and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("show", EXAMPLE, "--ranges", *PINNED), "# [0, 9] integral"),
        (("plan", EXAMPLE, "--target", "mlx"), "route decode: open"),
        (("targets",), "derived from documents"),
        (("targets", "ascend-950"), "indices: int16"),
        (("targets", "onnxruntime"), "kernel registry"),
        (("passes",), "lower-rank{max=4"),
    ],
)
def test_commands_that_look(cli, words, expected):
    status, printed = cli(*words)
    assert status == 0 and expected in printed


def test_instrumentation_flags(tmp_path, cli):
    _, printed = cli(
        "opt",
        EXAMPLE,
        "-o",
        tmp_path / "o.onnx",
        "--passes",
        "lower-rank{max=3}",
        "--timings",
        "--print-after",
        "diff",
    )
    assert "# after lower-rank{max=3}" in printed and "\n+  %" in printed and "factor_transpose:" in printed


def test_help_imports_nothing_heavy_and_telemetry_is_off():
    code = """import sys, os, onnxlower.cli
onnxlower.cli.parser().format_help()
assert not {"onnx", "numpy", "networkx", "onnxruntime"} & set(sys.modules)
onnxlower.load
assert not {"networkx", "onnxruntime"} & set(sys.modules)
onnxlower.get_target("onnxruntime")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" """
    environment = {key: item for key, item in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


@pytest.fixture
def hostile_report(tmp_path, cli):
    proto = onnxlower.to_proto(model("float[2,3] x", "m=MatMul(x,W(3,2)) y=NonZero(m)"))
    proto.graph.node[1].name, proto.graph.node[0].name = SCRIPT, "\x1b[2J</svg>"
    onnx.save(proto, tmp_path / "m.onnx")

    def make(name):
        status, printed = cli(
            "compile",
            tmp_path / "m.onnx",
            "-o",
            tmp_path / "o.onnx",
            "--target",
            "dla",
            "--allow-illegal",
            "--report",
            tmp_path / name,
        )
        assert status == 0 and SCRIPT in printed and "\x1b" not in printed
        return tmp_path / name

    return make


def test_a_json_report_opens_again(hostile_report):
    path = hostile_report("r.json")
    found = json.loads(path.read_text())
    assert (found["format"], found["legal"], found["validation"]["outcome"]) == (1, False, "match")
    assert (
        "constant_product_as_conv"
        in next(each for each in found["provenance"] if each["op"] == "Conv")["rules"]
    )
    assert json.loads(onnxlower.Report.load(path).to_json()) == found


def test_names_stay_text_in_a_page(hostile_report):
    page = hostile_report("r.html").read_text(encoding="utf-8")
    assert (
        "<script" not in page
        and "&lt;script&gt;alert(1)" in page
        and page.count("<svg") == page.count("</svg>") > 0
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(hostile_report, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        hostile_report("r.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout
    assert "<body><h1>" in dom  # nothing of the head has leaked into the page
    assert "<summary>NonZero &lt;script&gt;alert(1)&lt;/script&gt;</summary>" in dom and "<script" not in dom
