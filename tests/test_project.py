"""The manual's samples, the layers, the package and the stored formats."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import onnxlower
from onnxlower.ir import tomllib
from onnxlower.testing import Case, Subject

ROOT = Path(__file__).parent.parent
FORMATS = ROOT / "tests" / "formats"
LAYERS = {
    "ir": [],
    "frontend": ["ir"],
    "backend": ["ir", "frontend"],
    "validation": ["ir", "frontend", "backend"],
    "passes": ["ir", "frontend", "backend"],
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_links_lead_somewhere(page, checkout, cli):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "sample"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        for line in re.findall(r"(?:^|&& )onnxlower (.*)", code.replace("\\\n", ""), re.MULTILINE) * (
            language == "sh"
        ):
            status, printed = cli(*shlex.split(line.removesuffix("|| true")))
            assert status == line.endswith("|| true"), printed
    for link in re.findall(r"\]\(([^)#\"]+)", text):
        assert (page.parent / link).exists()


def test_the_guide_shows_the_example_as_it_is():
    source = (ROOT / "examples/my_pass.py").read_text()
    assert source.partition("\n\n")[2] in (ROOT / "docs/writing-a-pass.md").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 20


def test_the_search_example(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["search"])
    runpy.run_path(ROOT / "examples/search_pass_orders.py", run_name="__main__")
    assert "match on" in capsys.readouterr().out


def test_the_reference_is_current():
    lines = runpy.run_path(ROOT / "docs/make_reference.py")["lines"]
    assert "\n".join(lines()) == (ROOT / "docs/reference.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_import_downwards_and_through_public_names(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level < len(path.relative_to(ROOT).parts), path
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("onnxlower"):
                assert node.module in [f"onnxlower.{each}" for each in LAYERS[layer]], path
                assert {each.name for each in node.names} <= set(sys.modules[node.module].__all__), path


def test_no_pass_names_a_target():
    names = re.compile(r"\b(dla|orin|qnn|ascend|mlx)\b", re.IGNORECASE)
    assert [
        path for path in (ROOT / "passes").rglob("*.py") if names.search(path.read_text(encoding="utf-8"))
    ] == []


def test_a_wheel_has_everything_and_runs_outside_the_checkout(tmp_path):
    source, folders = tmp_path / "source", [*LAYERS, "onnxlower"]
    for name in folders:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = {name for name in wheel.namelist() if name.startswith("onnxlower/")}
    files = [path.relative_to(source).as_posix() for name in folders for path in (source / name).rglob("*.*")]
    assert shipped == {
        f"onnxlower/{name.removeprefix('onnxlower/')}" for name in files if not name.endswith(".pyi")
    }
    command = [
        sys.executable,
        "-m",
        "onnxlower",
        "compile",
        ROOT / "examples/attention.onnxtxt",
        "-o",
        "out.onnx",
        "--target",
        "dla",
        "--dim",
        "batch=1",
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == onnxlower.__version__


def keys(item, path=""):
    if isinstance(item, dict):
        return {path}.union(*(keys(each, f"{path}/{key}") for key, each in item.items()))
    return {path}.union(*(keys(each, path) for each in item)) if isinstance(item, list) else {path}


def test_stored_files_of_format_1_still_open():
    case = Case.load(FORMATS / "finding-1")
    assert case.module.grants.ranges == {"x": (-1, 1.5)} and Subject("planted:swaps_operands").judge(case)[0]
    assert onnxlower.get_target(FORMATS / "target-1.toml").layout.max_rank == 4
    assert onnxlower.Report.load(FORMATS / "report-1.json").illegal[0].op == "Sub"
    stored = json.loads((FORMATS / "plan-1.json").read_text())
    assert keys(stored) <= keys(json.loads(onnxlower.plan(case.module, "mlx").to_json()))
