"""The tests of one rule. The suite runs them for every rule, and benchmarks/mutants.py for every guard.

Each entry in `declined/*.toml` is a `model` in ONNX text that the rule has to leave alone. It may have `ranges`,
`assume`, `exact` and a `target`. Its `reason` is part of what the rule has to say when it declines. With `silent` it
has to say nothing, since a reason from a rule that is not for the op would clutter reports.
"""

from collections import Counter
from pathlib import Path
from random import Random

import onnx
from helpers import model
from rule_table import ALSO, RULES
from small_targets import Narrow, OneDType, limiting

import onnxlower
from onnxlower.ir import tomllib
from onnxlower.passes import ALL_RULES
from onnxlower.testing import check_rule
from onnxlower.testing.checking.checker import applied, instances

BY_NAME = {each.name: each for each in ALL_RULES}
DECLINED = {
    name: rows
    for path in sorted(Path(__file__).parent.glob("declined/*.toml"))
    for name, rows in tomllib.loads(path.read_text(encoding="utf-8")).items()
}
GUARDED = set(DECLINED)


def prepared(inputs, body, options):
    module = model(
        inputs,
        body,
        **{key: options[key] for key in ("opset", "constants", "outputs", "ml") if key in options},
    )
    names = {value.name for value in module.graph.inputs}
    ranges = {name: bounds for name, bounds in options.get("ranges", {}).items() if name in names}
    return module.granting(ranges, options.get("assume", ()), options.get("exact", False))


def journal_of(name, module, options, reasons=None):
    handler = onnxlower.get_target(options["target"]) if "target" in options else None
    return applied(BY_NAME[name], module, handler, Counter() if reasons is None else reasons)[1].journal


def keeps_results(name, count=12, seed=0):
    """On its row of the table, and on drawn instances."""
    rows = [*([RULES[name]] if name in RULES else []), *ALSO.get(name, ())]
    options, examples = rows[0][2] if rows else {}, [prepared(*row) for row in rows]
    return check_rule(BY_NAME[name], count=count, seed=seed, examples=examples, target=options.get("target"))


def target_from(entry):
    """A name, or a target that limits some `ops`, or the `layout`, or has one `dtype`."""
    if isinstance(entry, str):
        return entry
    if "ops" in entry:
        return limiting(entry["ops"], entry["limits"])
    return Narrow(**entry["layout"]) if "layout" in entry else OneDType(entry["dtype"])


def must_decline(name):
    """Each model that the rule has to leave alone, with its options."""
    for row in DECLINED.get(name, ()):
        module = onnxlower.load(onnx.parser.parse_model(row["model"]))
        options = row | {"target": target_from(row["target"])} if "target" in row else row
        yield module.granting(row.get("ranges"), row.get("assume", ()), row.get("exact", False)), options


def declines(name):
    for module, options in must_decline(name):
        reasons = Counter()
        assert not journal_of(name, module, options, reasons).fired[name], str(module)
        assert options.get("reason", "") in " ".join(reasons), f"{list(reasons)} for {module}"
        assert not (options.get("silent") and reasons), f"{list(reasons)} for {module}"


def firing(name):
    """A model on which the rule fires, with its options: its row of the table, or else a drawn one."""
    if name in RULES:
        return prepared(*RULES[name]), RULES[name][2]
    drawn = instances(BY_NAME[name], Random(name), 500)
    rows = ((case.module, {"target": handler} if handler else {}) for case, handler in drawn)
    return next(row for row in rows if journal_of(name, *row).fired[name])
