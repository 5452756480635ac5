import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import planted
import pytest
from helpers import model

import onnxlower
from onnxlower.passes import RuleSet
from onnxlower.testing import Case, Subject, assert_preserves, bisect, diff, fuzz, generate
from onnxlower.testing.campaign import judged
from onnxlower.validation import Tolerance, compare

CHAIN = "a=MatMul(x,W(3,3)) b={}(a) c=Transpose(b) d=Sub(c,W(3,2)) y=Tanh(d)"
generated = cache(generate)
RELU = model("float[2,3] x", CHAIN.format("Relu"))


def test_diff_names_the_first_value_that_differs():
    found = diff(RELU, model("float[2,3] x", CHAIN.format("Sigmoid")))
    assert not found and str(found).startswith(
        "first difference: 'b', made by Relu 'b' (Sigmoid in the second model)"
    )
    assert diff(RELU, RELU)


def test_diff_pairs_values_through_lowering():
    lowered = onnxlower.lower(onnxlower.pipeline(planted.swaps_operands)(RELU), "dla").module
    assert diff(RELU, onnxlower.load(onnxlower.to_proto(lowered))).op.code == "Sub"


def test_edge_values_are_among_the_inputs():
    first, second = (model("float[40] x", body) for body in ("y=Sub(x,x)", "s=Shape(x) y=ConstantOfShape(s)"))
    assert not diff(first, second)  # an infinity or a NaN
    assert diff(first.granting(assume=["finite"]), second)
    assert not diff(model("float[40] x", "y=Add(x,#0)"), model("float[40] x", "y=Identity(x)"), tolerance=0)


def test_compare_handles_special_values():
    def fault(want, got):
        return compare("y", want, got, Tolerance()).fault

    specials = np.float32([np.nan, np.inf, 1])
    assert not fault([specials, np.array(["a"], object)], [specials, np.array(["a"], object)])
    assert "at [1]" in fault(specials, np.float32([np.nan, -np.inf, 1])) and fault([specials], [])
    assert fault(np.array(["a"], object), np.array(["b"], object))
    assert fault(np.float32([-3e38, 1]), np.float32([-3e38, 2]))  # a mask hides nothing


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("m=Mul(x,#1e12) y=Sin(m)", "a=Mul(x,#3e5) b=Mul(a,#3333333.3) y=Sin(b)", "as much as its size"),
        ("y=com.unknown.Op(x)", "y=Neg(x)", "does not load"),
    ],
)
def test_what_proves_nothing_is_neither_a_match_nor_a_mismatch(first, second, cause):
    found = onnxlower.validate(model("float[50] x", first), model("float[50] x", second), styles=["plain"])
    assert found.outcome == "not proven" and cause in found.cause


def test_a_feed_that_breaks_a_granted_fact_is_set_aside():
    module = model(
        "float[2] x, bool[2] c", "w=Where(c,x,#-inf) m=ReduceMax(w) s=Sub(w,m) n=IsNaN(s) y=Where(n,#0,s)"
    )
    result = onnxlower.pipeline("lower-booleans")(module.granting(assume=["finite"]))
    found = onnxlower.validate(
        module, result, inputs=[{"x": np.ones(2), "c": mask} for mask in ([False, False], [True, False])]
    )
    assert found and found.feeds == 1 and "against --assume finite" in found.set_aside[0]


@pytest.mark.parametrize("executor", ["onnxruntime-optimised", "reference", "CPUExecutionProvider"])
def test_executors(executor):
    assert onnxlower.validate(RELU, RELU, executor=executor)


@pytest.mark.parametrize("fault", RuleSet(planted).rules, ids=lambda each: each.name)
def test_a_planted_fault_is_found_and_bisection_names_it(fault):
    subject = Subject(onnxlower.pipeline("lower-rank", fault, "simplify"))
    cases = (
        case for seed in range(1500) if set(fault.codes) & set((case := generated(seed)).module.op_counts())
    )
    found = next(verdict for case in cases if (verdict := subject.judge(case)[0]))
    assert (found.kind, found.signature) == ("wrong", fault.name)


def test_bisection_gives_the_application_and_a_small_reproducer():
    culprit = bisect(RELU, onnxlower.pipeline("simplify", planted.swaps_operands, "lower-rank"))
    assert (culprit.rule, culprit.op.label) == ("swaps_operands", "d")
    assert culprit.reproducer().size == 1 and bisect(RELU, "simplify") is None


def test_the_one_line_assertion():
    assert_preserves("simplify", "g (float[2] x) => (float[2] y) { a = Neg(x) y = Neg(a) }", changes=True)
    with pytest.raises(AssertionError, match="swaps_operands"):
        assert_preserves(planted.swaps_operands)
    with pytest.raises(AssertionError, match="changed no model"):
        assert_preserves("", RELU, changes=True)


@pytest.mark.parametrize(
    ("name", "kind"), [("dies_on_relu", "crash"), ("raises_on_relu", "crash"), ("hangs_on_relu", "timeout")]
)
def test_a_crash_or_hang_costs_one_case(name, kind):
    subject, feed = Subject(f"planted:{name}", timeout=3), {"x": np.ones((2, 3), np.float32)}
    assert judged(subject, Case(RELU, (feed,)))[0].kind == kind
    assert judged(subject, Case(model("float[2,3] x", "y=Neg(x)"), (feed,)))[0] is None


def test_outside_commands_get_no_shell_and_bad_output_is_told_apart(tmp_path):
    script = "import sys; open(sys.argv[2], 'w').write(sys.argv[3])"
    subject = Subject(
        command=f"{shlex.join([sys.executable, '-c', script])} {{input}} {{output}} '$(x)' ; touch {tmp_path}/made"
    )
    assert subject.judge(generate(0))[0].kind == "invalid" and not list(tmp_path.iterdir())


def test_fuzz_groups_shrinks_saves_and_replays(tmp_path, cli):
    status, printed = cli(
        "fuzz", "--passes", "planted:swaps_operands", "--count", 20, "--seed", 2, "--jobs", 2, "-o", tmp_path
    )
    (folder,) = tmp_path.iterdir()
    assert status == 1 and "distinct faults: 1 wrong" in printed
    assert onnxlower.load(folder / "model.onnxtxt").op_counts().total() <= 3
    assert cli(*shlex.split(json.loads((folder / "finding.json").read_text())["replay"])[1:])[0] == 1
    assert cli("replay", folder, "--passes", "simplify")[0] == 0


def test_an_interrupted_campaign_keeps_its_findings(tmp_path):
    def interrupt(_):
        if any(tmp_path.iterdir()):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(1) as pool:
        fuzz(
            Subject("planted:swaps_operands"),
            count=200,
            seed=2,
            folder=tmp_path,
            executor=pool,
            progress=interrupt,
        )
    assert "Sub" in Case.load(next(tmp_path.iterdir())).module.op_counts()


def test_reduce(tmp_path, cli):
    onnxlower.save(RELU, tmp_path / "m.onnx")
    status, printed = cli(
        "reduce", tmp_path / "m.onnx", "-o", tmp_path / "small.onnx", "--passes", "planted:relu_as_abs"
    )
    assert status == 0 and list(onnxlower.load(tmp_path / "small.onnx").op_counts()) == ["Relu"], printed


def test_a_campaign_on_a_dask_cluster(tmp_path, cli):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        status, printed = cli(
            "fuzz",
            "--passes",
            "simplify",
            "--count",
            8,
            "--scheduler",
            cluster.scheduler_address,
            "-o",
            tmp_path,
        )
    assert status == 0 and "8 cases" in printed
