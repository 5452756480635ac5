"""Small models that tools in this field get wrong. Each file states the right behaviour."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxlower
from onnxlower.ir import tomllib

CASES = sorted((Path(__file__).parents[1] / "cases").rglob("*.toml"))


def feed_for(module, given, dims):
    rng, feed = np.random.default_rng(0), {}
    for value in module.graph.inputs:
        if value.name in given:
            feed[value.name] = np.array(given[value.name], value.dtype.numpy)
        elif value not in module.graph.defaults:
            shape = [d if isinstance(d, int) else dims.get(str(d), 2) for d in value.shape]
            drawn = rng.normal(0, 2, shape) if value.dtype.is_float else rng.integers(0, 2, shape)
            feed[value.name] = np.asarray(drawn).astype(value.dtype.numpy)
    return feed


def assert_form(after, expect):
    ops, public = after.op_counts(), {*after.graph.inputs, *after.graph.outputs}
    inner = {value for op in after.graph.walk() for value in (*op.operands, *op.results)} - public
    tensors = [value for value in inner if isinstance(value.type, onnxlower.TensorType)]
    dtypes = {value.dtype.name for value in tensors}
    assert ops.keys().isdisjoint(expect.get("absent", ())) and ops.keys() >= set(expect.get("present", ()))
    assert dtypes.isdisjoint(expect.get("absent_dtypes", ())) and dtypes >= set(
        expect.get("present_dtypes", ())
    )
    assert ops.total() <= expect.get("max_nodes", 1000)
    if "max_rank" in expect:
        assert max((value.rank for value in tensors), default=0) <= expect["max_rank"]
    if expect.get("flat_gather"):
        gathers = [op for op in after.graph.ops if op.code.startswith("Gather")]
        assert [(op.input.rank, op.operands[1].dtype.name) for op in gathers] == [(1, "INT32")]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, tmp_path, cli):
    case = tomllib.loads(path.read_text())
    expect, (verb, *flags) = case.get("expect", {}), case["command"]
    source, output = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(onnx.parser.parse_model(case["model"]), source)
    status, printed = cli(verb, source, "-o", output, *flags)
    assert status == 0 and ("not validated" not in printed or "the original is random" in printed), printed
    onnx.checker.check_model(output, full_check=True)

    before, after = onnxlower.load(source), onnxlower.load(output)
    assert [port.name for port in after.graph.ports] == [port.name for port in before.graph.ports]
    assert output.stat().st_size <= expect.get("max_bytes", 1e6)
    assert_form(after, expect)
    for given in case.get("feeds", [{}]):
        feed = feed_for(before, given, case.get("dims", {}))
        expected = onnxlower.execute(before, feed, expect.get("oracle", "onnxruntime"))
        for want, got in zip(expected, onnxlower.execute(after, feed), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                peak = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=expect.get("tolerance", 0) * peak)
            else:
                assert got.tolist() == want.tolist()
