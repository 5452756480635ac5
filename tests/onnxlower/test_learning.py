"""Learning a runtime, and repairing a model against one."""

import json
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import model
from small_targets import limiting, target_of

import onnxlower
from onnxlower.backend import Crashed, Denying, External, get_executor
from onnxlower.learning import diagnosis, operator_search
from onnxlower.learning.diagnosis import diagnose
from onnxlower.learning.explaining import Evidence, explain
from onnxlower.learning.exported import exported_cases, exported_count, exported_probes
from onnxlower.learning.journal import ProbeLog
from onnxlower.learning.learner import _Learner
from onnxlower.learning.operator_search import OperatorSearch
from onnxlower.learning.prober import Prober
from onnxlower.learning.probes import Probe, ProbeSpace
from onnxlower.learning.sizes import special_value_denial
from onnxlower.learning.survey import Survey
from onnxlower.learning.usual_forms import confirm, untried_features, usual_forms
from onnxlower.learning.writing import _row, dtype_denial
from onnxlower.testing import Case

ROOT = Path(__file__).parents[2]
RUNTIMES = ROOT / "tests/support/runtimes.py"
LEAKY = ROOT / "examples/leaky.onnxtxt"
HOPEFUL = "Add Sub Mul Div Max Exp Less Equal Where Cast MatMul ReduceSum ReduceMax Reshape Transpose Softmax LeakyRelu Sigmoid Slice"


def test_learning_finds_the_silent_faults_and_goes_on_where_it_was_stopped(tmp_path, monkeypatch):
    path, module, judged, runs = tmp_path / "toy.toml", onnxlower.load(LEAKY), Prober._judged, []
    monkeypatch.setattr(Prober, "_judged", lambda *arguments: runs.append(1) or judged(*arguments))

    def stop(step, done, total):
        if step == "LeakyRelu":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        onnxlower.learn(f"{RUNTIMES}:toy", path, model=module, progress=stop)
    journal = Path(f"{path}.probes")
    assert not path.exists() and len(runs) / 2 < len(journal.read_text().splitlines()) <= len(runs) + 1
    with pytest.warns(UserWarning, match="going on from"):
        onnxlower.learn(f"{RUNTIMES}:toy", path, model=module, journal=journal)
    keys = [line[:22] for line in journal.read_text().split("\n[")]
    assert len(set(keys)) == len(keys)  # none was run twice
    text = path.read_text()
    assert (
        "opsets = [13, 18]" in text
        and '"alpha != 0.01" # wrong results' in text
        and '"axis != -1" # wrong results' in text
    )
    assert "Gather" not in text
    result = onnxlower.lower(module, path)
    assert result.report.legal and onnxlower.validate(module, result.module, executor=f"{RUNTIMES}:toy")


def test_a_stored_journal_opens(tmp_path):
    stored = shutil.copy(Path(__file__).parent.parent / "formats/journal-1.probes", tmp_path)
    assert ProbeLog(Path(stored), "toy.py:run").get("91ea77bf47cdcca377a5") == ("right", "")


def test_a_journal_of_another_executor_is_not_believed(tmp_path):
    (tmp_path / "t.toml.probes").write_text('{"format": 1, "executor": "other"}\n')
    with pytest.raises(onnxlower.InputError, match="remove it"):
        onnxlower.learn(f"{RUNTIMES}:toy", tmp_path / "t.toml", journal=tmp_path / "t.toml.probes")


def test_one_broad_cause_is_preferred_and_a_pair_is_found_where_none_will_do():
    failures = [Evidence(mask, True) for mask in (0b0001, 0b0011, 0b1001, 0b0110, 0b1110)]
    successes = [Evidence(mask, False) for mask in (0b0010, 0b0100, 0b1010, 0b1100)]
    assert sorted(explain(failures + successes, [1.0] * 4, [0.5] * 4)) == [0b0001, 0b0110]


def test_repair_names_each_form_and_its_lines_mend_the_target(tmp_path, cli):
    (path := tmp_path / "t.toml").write_text(
        f'format = 1\nstatic_shapes = true\n[[ops]]\nnames = "{HOPEFUL}"\ndtypes = "float32 bool"\n'
    )
    flags = ["compile", LEAKY, "-o", tmp_path / "out.onnx", "--target", path, "--executor", f"{RUNTIMES}:toy"]
    assert cli(*flags)[0] == 1
    status, printed = cli(*flags, "--repair", "--report", tmp_path / "r.json")
    denied = json.loads((tmp_path / "r.json").read_text())["denied"]
    assert status == 0 and {(each["op"], each["when"]) for each in denied} == {
        ("LeakyRelu", "alpha != 0.01"),
        ("Softmax", "axis != -1"),
    }
    assert "out.onnx.denied/target.toml" in printed.replace("\\", "/")
    onnxlower.Report.load(tmp_path / "r.json").save(tmp_path / "r.html")
    assert "Denied LeakyRelu when alpha != 0.01" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert cli("replay", denied[0]["reproducer"], "--executor", f"{RUNTIMES}:toy")[0] == 1
    path.write_text(path.read_text() + "\n".join(each["lines"] for each in denied))
    assert cli(*flags)[0] == 0


@pytest.mark.parametrize(
    ("runtime", "inputs", "body", "denied"),
    [
        (
            "toy",
            "float[2,3] x",
            "a = Exp(x) b = Sigmoid(a) y = Mul(b, x)",
            (
                "Sigmoid",
                "X.dtype == float32 and Y.dtype == float32 and X.rank == 2 and X.shape[0] == 2 and X.shape[1] == 3",
            ),
        ),
        (
            "long_sums_are_wrong",
            "float[2,100] x",
            "a = Mul(x, x) y = ReduceSum(a, [1])",
            ("ReduceSum", "data.shape[-1] > 64"),
        ),
        (
            "fuses_wrongly",
            "float[2,3] x",
            "a = Mul(x, #0.1) b = Exp(a) y = LeakyRelu(b)",
            ("LeakyRelu", "X.source == Exp and X.rank == 2"),
        ),
    ],
)
def test_repair_gets_round_a_refusal_a_size_and_a_meeting_of_two_ops(runtime, inputs, body, denied):
    target = target_of(HOPEFUL.replace(" Slice", ""))
    report = onnxlower.repair(model(inputs, body, opset=17), target, f"{RUNTIMES}:{runtime}").report
    assert report.validation["outcome"] == "match"
    assert [(each["op"], each["when"]) for each in report.denied][:1] == [denied]


def test_repair_writes_nothing_if_there_is_no_way_round(tmp_path, cli):
    status, printed = cli("compile", LEAKY, "-o", tmp_path / "o.onnx", "--target", "dla", "--repair")
    assert status == 2 and "needs --executor" in printed
    onnxlower.save(model("float[3] x", "y = Sin(x)", opset=17), tmp_path / "m.onnx")
    (path := tmp_path / "t.toml").write_text('format = 1\n[[ops]]\nnames = "Sin"\ndtypes = "float32"\n')
    status, printed = cli(
        "compile",
        tmp_path / "m.onnx",
        "-o",
        tmp_path / "o.onnx",
        "--target",
        path,
        "--repair",
        "--executor",
        f"{RUNTIMES}:toy",
    )
    assert status == 1 and "denied Sin" in printed and not (tmp_path / "o.onnx").exists()


def test_what_validation_calls_wrong_is_wrong_in_learning_too():
    module, executor = model("float[1,1000] x", "y=Softmax(x)"), f"{RUNTIMES}:flushes_small_probabilities"
    feed = {"x": np.random.default_rng(0).normal(0, 2, (1, 1000)).astype(np.float32)}
    assert onnxlower.validate(module, module, inputs=feed, executor=executor).outcome == "mismatch"
    assert Prober(get_executor(executor))(Case(module, (feed,))).is_wrong
    result = onnxlower.repair(module, target_of(HOPEFUL), executor, inputs=feed)
    assert [each["op"] for each in result.report.denied] == ["Softmax"]
    assert result.report.validation["outcome"] == "match"


def test_the_exported_probes_are_valid_models():
    cases = list(islice(exported_cases(), 0, None, 20))
    assert len(cases) > exported_count() / 21 > 30 and {case.size for case in cases} == {1, 2, 3}
    assert all(onnxlower.execute(case.module, case.feeds[0], "onnxruntime") for case in cases)


def test_an_op_that_is_not_trusted_keeps_the_forms_that_exporters_write():
    space = ProbeSpace((17, 17), onnxlower.Layout(), [onnxlower.DType.FLOAT])
    search = OperatorSearch("LSTM", Prober(get_executor(f"{RUNTIMES}:misreads_odd_lstms")), space).run()
    confirm(search, trusted=False)
    forms = list(usual_forms(search, trusted=False))
    assert any("initial_h is variable" not in map(str, form.denials(search)) for form in forms)
    denied = [
        probe
        for probe in search.verdicts
        if all(any(search.covers(each, probe) for each in form.unless) for form in forms)
    ]
    failed = [probe for probe, verdict in search.verdicts.items() if verdict.failed]
    assert failed and set(failed) <= set(denied)
    assert search.exported and not set(search.exported) & set(denied)
    assert all("clip is written" in map(str, form.denials(search)) for form in forms)


def searched(code, runtime, opset, dtypes="FLOAT"):
    space = ProbeSpace((opset, opset), onnxlower.Layout(), [onnxlower.DType[each] for each in dtypes.split()])
    return OperatorSearch(code, Prober(get_executor(runtime)), space).run()


def test_a_usual_form_keeps_the_denials_that_spare_it():
    search = searched("MaxPool", f"{RUNTIMES}:pools_only_plainly", 17, "FLOAT INT64")
    forms = list(usual_forms(search, trusted=False))
    admitted = [p for p in search.pool for form in forms if not any(search.covers(d, p) for d in form.unless)]
    assert admitted and all(search.prober(each.case).right for each in admitted)


def test_an_exported_probe_does_not_vouch_for_an_attribute_without_effect():
    search = searched("AveragePool", f"{RUNTIMES}:ignores_ceil_mode", 17)
    assert any(each.op.attr("ceil_mode") and search.verdicts[each].right for each in search.exported)
    confirm(search, trusted=False)
    forms = list(usual_forms(search, trusted=False))
    admitted = [p for p in search.pool for form in forms if not any(search.covers(d, p) for d in form.unless)]
    assert admitted and all(search.prober(each.case).right for each in admitted)


def test_a_type_whose_first_probes_failed_is_tried_in_the_forms_that_work(monkeypatch):
    monkeypatch.setattr(operator_search, "exported_probes", lambda *_: ())
    search = searched(
        "GatherElements", f"{RUNTIMES}:gathers_only_with_full_indices", 13, "FLOAT FLOAT16 INT32 INT64"
    )
    assert set(map(search.dtype_of, search.successes)) == set(search.bounds.dtypes)
    assert [str(each) for each in search.denials()] == ["not full_indices"]


def test_a_type_is_tried_in_each_role_that_may_have_it():
    search = searched("Pow", "onnxruntime", 15, "FLOAT FLOAT16 DOUBLE")
    assert {p.op.input.dtype for p in search.successes if p.op.input.dtype is p.op.operands[1].dtype} == set(
        search.bounds.dtypes
    )


def test_a_quantized_type_is_tried_with_one_scale_too(monkeypatch):
    monkeypatch.setattr(operator_search, "exported_probes", lambda *_: ())
    runtime = f"{RUNTIMES}:has_one_scale_only_for_uint8"
    search = searched("com.microsoft.DequantizeLinear", runtime, 21, "FLOAT UINT8 UINT16 INT16")
    failed = {str(search.dtype_of(probe)) for probe, verdict in search.verdicts.items() if verdict.failed}
    assert failed == {"uint16", "int16"}


def test_a_top_k_that_is_not_stable_is_kept_and_its_ties_are_ordered(tmp_path):
    runtime, module = (
        f"{RUNTIMES}:reverses_ties",
        model("float[2,900] x", "y,i=TopK(x,[40])", outputs="y, i", opset=17),
    )
    survey = Survey(Prober(get_executor(runtime)), opset=17)
    survey._ties()
    ((code, denial),) = survey.denials
    search = OperatorSearch(
        code,
        survey.prober,
        replace(survey.bounds, opsets=(17, 17), dtypes=[onnxlower.DType.FLOAT, onnxlower.DType.INT64]),
    )
    assert search.run().successes and not search.denials()
    result = onnxlower.lower(module, limiting(code, f"unless = '{denial}'"))
    onnxlower.save(result, tmp_path / "m.onnx")
    assert result.module.op_counts()["TopK"] == 2 and len(result.module.graph.ops) < 80
    assert onnxlower.check(onnxlower.load(tmp_path / "m.onnx"), limiting(code, f"unless = '{denial}'")).legal
    feed = {"x": np.float32(np.random.default_rng(0).normal(0, 3, (2, 900)).round())}
    want, untouched, lowered = (
        onnxlower.execute(each, feed, on)[1]
        for each, on in ((module, "onnxruntime"), (module, runtime), (result.module, runtime))
    )
    assert np.array_equal(lowered, want) and not np.array_equal(untouched, want)


def test_a_usual_form_is_tried_without_the_attributes_that_say_nothing():
    space = ProbeSpace((17, 17), onnxlower.Layout(), [onnxlower.DType.FLOAT])
    search = OperatorSearch("Conv", Prober(get_executor(f"{RUNTIMES}:needs_a_kernel_shape_in_3d")), space)
    search.take_as_exported([each for each in exported_probes("Conv", space) if each.op.input.rank == 5][:1])
    confirm(search, trusted=False)
    (form,) = usual_forms(search, trusted=False)
    assert "kernel_shape is omitted" in map(str, form.denials(search))


def test_a_fault_in_float32_is_one_of_the_other_floats_too():
    floats = {onnxlower.DType.FLOAT, onnxlower.DType.FLOAT16}
    search = searched("Neg", "onnxruntime", 17, "FLOAT FLOAT16 INT32")
    row = _row(
        search, search.successes, [dtype_denial("X", onnxlower.DType.FLOAT, "wrong results")], (17, 17)
    )
    assert {each.clauses[0].item for each in row.unless} == floats


def test_integers_that_are_computed_as_floats_are_limited_on_both_sides():
    search = searched("Add", f"{RUNTIMES}:adds_in_float32", 17, "INT32")
    assert {str(each.clauses[-1]) for each in search.by_size} == {"A.max > 16777216", "A.min < -16777216"}


def test_a_feature_that_never_ran_right_is_denied():
    space = ProbeSpace((15, 15), onnxlower.Layout(), [onnxlower.DType.FLOAT])
    prober = Prober(get_executor(f"{RUNTIMES}:normalises_only_by_constants"))
    search = OperatorSearch("BatchNormalization", prober, space).run()
    denials = [*search.denials(), *untried_features(search)]
    admitted = [p for p in search.pool if not any(each.holds(p.op, p.scene) for each in denials)]
    assert search.successes and all(prober(each.case).right for each in admitted)
    assert all(
        any(each.holds(p.op, p.scene) for each in denials) for p in search.pool if p.op.attr("training_mode")
    )


def test_a_kernel_that_is_a_little_imprecise_at_real_sizes_is_kept():
    space = ProbeSpace((17, 17), onnxlower.Layout(), [onnxlower.DType.FLOAT])
    prober = Prober(get_executor(f"{RUNTIMES}:is_imprecise_at_real_sizes"))
    search = OperatorSearch("Sigmoid", prober, space).run()
    assert "imprecise" in {prober(each.case).result for each in search.exported}
    assert not search.denials()


@pytest.mark.parametrize(
    ("runtime", "compiles", "result"),
    [("qnn", True, "unknown"), ("qnn", False, "hung"), ("mnn", True, "hung")],
)
def test_a_slow_simulator_is_no_limit_of_its_chip(monkeypatch, runtime, compiles, result):
    def time_out(*_):
        raise Crashed("it gave no answer", timed_out=True)

    monkeypatch.setattr(External, "open", time_out)
    monkeypatch.setattr(External, "convert", (lambda *_: {}) if compiles else time_out)
    case = Case(model("float[4] x", "y=Relu(x)"), ({"x": np.ones(4, np.float32)},))
    assert Prober(get_executor(runtime))(case).result == result


def test_an_infinite_constant_is_blamed_before_an_operand_without_bounds():
    module = model("float[3] x", "c=Constant<value_float=inf>() y=Equal(x,c)")
    probe = Probe(Case(onnxlower.run(module, "simplify").module, ({"x": np.float32([1, np.inf, 2])},)))
    prober = Prober(get_executor(f"{RUNTIMES}:finds_nothing_equal"))
    assert (
        str(special_value_denial(probe, prober(probe.case), prober))
        == "B is constant and B.dtype == float32 and B.max > 65504"
    )


@pytest.mark.parametrize(("half", "result"), [(True, "imprecise"), (False, "wrong results")])
def test_a_kernel_in_float16_may_approximate_more_coarsely(half, result):
    runtime = replace(get_executor(f"{RUNTIMES}:is_off_by_a_hundredth"), half_precision=half)
    case = Case(model("float[64] x", "y=Tanh(x)"), ({"x": np.linspace(-3, 3, 64, dtype=np.float32)},))
    assert Prober(runtime)(case).result == result


def test_a_fault_of_three_ops_is_denied_though_each_pair_runs_right():
    def case(body):
        return Case(model("float[2,3] x", body, opset=17), ({"x": np.ones((2, 3), np.float32)},))

    prober, target = Prober(get_executor(f"{RUNTIMES}:fuses_three_wrongly")), target_of(HOPEFUL)
    pairs = [case("a=Exp(x) y=LeakyRelu(a)"), case("a=LeakyRelu(x) y=Sigmoid(a)")]
    assert all(prober(each).right for each in pairs)
    three, right = case("a=Exp(x) b=LeakyRelu(a) y=Sigmoid(b)"), [each.module for each in pairs]
    assert "source ==" in str(diagnose(three, prober, target, {}.get, 10, right).denial)
    common = diagnose(three, prober, target, {}.get, 10, 9 * right)
    assert common is None or "source ==" not in str(common.denial)


def test_a_fault_on_nan_is_blamed_on_the_values_and_not_on_the_shape():
    case = Case(model("float[3] x", "y=Less(x, #1.0)", opset=17), ({"x": np.float32([0, np.nan, 2])},))
    prober = Prober(get_executor(f"{RUNTIMES}:reads_nan_as_zero"))
    assert str(diagnose(case, prober, target_of(HOPEFUL), {}.get, 10).denial) == "A.max > 65504"


def test_the_cheapest_legal_form_wins_by_the_times_that_were_learned(tmp_path):
    module = model("float[1,8,32,32] x", "a=Mish(x) s=Softplus(a) t=Tanh(s) y=Mul(t,a)", opset=18)
    target = onnxlower.learn(f"{RUNTIMES}:has_a_slow_mish", tmp_path / "t.toml", model=module)
    assert target.costs["Mish"] > 20 and "Tanh" not in target.costs
    result = onnxlower.lower(module, tmp_path / "t.toml")
    assert (
        result.report.legal and "Mish" not in result.module.op_counts() and onnxlower.validate(module, result)
    )


@pytest.mark.parametrize(("cost", "exact", "kept"), [(3, False, True), (30, False, False), (30, True, True)])
def test_a_legal_op_gives_way_only_to_a_cheaper_form_that_is_allowed(cost, exact, kept, tmp_path):
    table = (
        f'format = 1\ncosts.Mish = {cost}\n[[ops]]\nnames = "Mish Softplus Tanh Mul"\ndtypes = "float32"\n'
    )
    (path := tmp_path / "t.toml").write_text(table)
    result = onnxlower.lower(model("float[64,64] x", "y=Mish(x)"), path, exact=exact)
    assert ("Mish" in result.module.op_counts()) == kept


def test_a_learned_target_keeps_no_denial_of_one_probes_shapes(tmp_path, monkeypatch):
    def case(body):
        return Case(model("float[2,3] x", body, opset=17), ({"x": np.ones((2, 3), np.float32)},))

    three, target = case("a=Exp(x) b=LeakyRelu(a) y=Sigmoid(b)"), target_of(HOPEFUL)
    learner = _Learner(Prober(get_executor(f"{RUNTIMES}:fuses_three_wrongly")), 1, lambda *_: None, tmp_path)
    in_between = []

    def handler():
        in_between.extend(learner.patterns)
        return Denying(target, learner.patterns)

    monkeypatch.setattr(learner, "handler", handler)
    monkeypatch.setattr(diagnosis, "_meetings", lambda _: ())
    learner._check([three], [])
    assert in_between and not learner.patterns


def test_an_opset_that_a_backend_lags_in_is_not_blamed_on_forms(tmp_path):
    learner = _Learner(Prober(get_executor(f"{RUNTIMES}:lags_in_opset_22")), 1, lambda *_: None, tmp_path)
    learner.survey = Survey(
        learner.prober, bounds=ProbeSpace((13, 22), onnxlower.Layout(), [onnxlower.DType.FLOAT])
    )
    learner._search(["Acos", "Cos", "Sin", "Elu"], None)
    learner._leave_out_late_opsets()
    assert learner.survey.bounds.opsets[1] < 22
    assert all(each.successes and not each.denials() for each in learner.searches.values())
