"""What was learned, as a target file for a person to read."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from ..backend import Clause, Denial, Layout, Measure, formals_by_role, is_parameter, roles
from ..ir import DType, type_string
from .operator_search import OperatorSearch
from .prober import Behaviour
from .survey import Survey

_WIDTH = 108
# A backend that loses so many ops in an opset has not caught up with that opset.
_LAGGING_OPS = 3


class Row(NamedTuple):
    dtypes: frozenset[DType]
    roles: tuple[tuple[str, frozenset[DType]], ...] = ()
    unless: tuple[Denial, ...] = ()


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", " ")


def deny_lines(code: str, denial: Denial) -> str:
    """An entry that can be added to the end of any target file."""
    return f"[[deny]]\nnames = {quoted(code)}\nwhen = {quoted(str(denial))}\nwhy = {quoted(denial.why or 'refused')}\n"


def target_text(
    survey: Survey,
    searches: Mapping[str, OperatorSearch],
    distrusted: Collection[str],
    patterns: Iterable[tuple[str, Denial]],
    header: Mapping[str, Any],
) -> str:
    span = _opsets(survey.bounds.opsets, searches.values())
    rows: dict[Row, list[str]] = {}
    for code, search in sorted(searches.items()):
        if code not in distrusted and (row := _row(search, span)):
            rows.setdefault(row, []).append(code)
    listed = {code for codes in rows.values() for code in codes}
    casts = {pair for pair, verdict in survey.casts.items() if verdict.right}
    if casts:
        rows.setdefault(Row(frozenset(dtype for pair in casts for dtype in pair)), []).append("Cast")
    settings = {"format": 1, **header, "static_shapes": True, "opsets": list(span), **survey.settings}
    sets = _named_sets(survey.bounds.dtypes)
    parts = [
        "".join(f"{key} = {_value(item)}\n" for key, item in settings.items()),
        _table(
            "layout",
            {f.name: v for f in fields(Layout) if (v := getattr(survey.bounds.layout, f.name)) != f.default},
        ),
        _table("computed_as", {str(wide): str(narrow) for wide, narrow in survey.computed_as.items()}),
        _table("dtype_sets", {name: _listed(members, {}) for name, members in sets.items()}),
        _cast_table(survey, casts, sets),
        *(
            _entry(codes, row, sets)
            for row, codes in sorted(rows.items(), key=lambda pair: (len(pair[0].unless) > 0, pair[1]))
        ),
        *(deny_lines(code, denial) for code, denial in patterns if code in listed),
        "".join(_left_out({code: search for code, search in searches.items() if code not in listed})),
    ]
    return "\n".join(filter(None, parts))


def _opsets(span: tuple[int, int], searches: Collection[OperatorSearch]) -> tuple[int, int]:
    lasts = sorted(
        each.clauses[0].item
        for search in searches
        for each in search.denials()
        if [(str(clause.subject), clause.test) for clause in each.clauses] == [("opset", ">")]
    )
    return span[0], next((each for each in lasts if lasts.count(each) >= _LAGGING_OPS), span[1])


def _within(denial: Denial, span: tuple[int, int]) -> Denial | None:
    """The denial without what the span of opsets decides."""
    kept = []
    for clause in denial.clauses:
        holds = (
            {
                (clause.test == ">" and end > clause.item) or (clause.test == "<" and end < clause.item)
                for end in span
            }
            if str(clause.subject) == "opset"
            else {True, False}
        )
        if holds == {False}:
            return None
        kept += [clause] * (False in holds)
    return replace(denial, clauses=tuple(kept))


def _row(search: OperatorSearch, span: tuple[int, int]) -> Row | None:
    probes = [each for each in search.successes if "." in search.code or each.op.kind.version <= span[1]]
    denials = [found for each in search.denials() if (found := _within(each, span))]
    formals = formals_by_role(search.code)
    seen: dict[str, set[DType]] = {}
    for probe in probes:
        by_role = {each.role: each.variable for each in (*probe.op.kind.operands, *probe.op.kind.results)}
        for role, value in roles(probe.op):
            if role in by_role and not is_parameter(probe.op, role):
                tied = {role, *(name for name, variable in by_role.items() if variable == by_role[role])}
                for name in tied - probe.op.kind.parameter_roles:
                    seen.setdefault(name, set()).add(value.dtype)
    for denial in [each for each in denials if len(each.clauses) == 1 and not each.why]:
        (clause,) = denial.clauses
        if clause.subject.part == "dtype" and clause.subject.name in seen:
            variable = formals[clause.subject.name].variable
            for role in (role for role in seen if formals[role].variable == variable):
                seen[role].discard(clause.item)
            denials.remove(denial)
    if not seen or not all(each.clauses for each in denials) or not all(seen.values()):
        return None
    dtypes = frozenset(seen.get(search.main.role) or next(iter(seen.values())))

    def implied(role: str) -> set[DType]:
        only = formals[role].only_dtype
        return {only} if only else {each for each in dtypes if type_string(each) in formals[role].allowed}

    special = tuple((role, frozenset(found)) for role, found in seen.items() if found != implied(role))
    wrong = {
        search.dtype_of(probe): v.result
        for probe, v in search.verdicts.items()
        if v.failed and v.result is not Behaviour.REFUSED
    }
    remarks = (
        dtype_denial(search.main.role, dtype, why) for dtype, why in wrong.items() if dtype not in dtypes
    )
    return Row(dtypes, special, tuple(sorted({*denials, *remarks}, key=str)))


def dtype_denial(role: str, dtype: DType, why: str) -> Denial:
    return Denial((Clause(Measure(role, "dtype"), "==", dtype),), str(why))


def _named_sets(dtypes: Collection[DType]) -> dict[str, frozenset[DType]]:
    found = {
        "reals": frozenset(each for each in dtypes if each.is_float),
        "signed": frozenset(each for each in dtypes if each.is_integer and each.bounds[0]),
        "unsigned": frozenset(each for each in dtypes if each.is_integer and not each.bounds[0]),
    }
    return {name: members for name, members in found.items() if len(members) > 1}


def _listed(dtypes: Collection[DType], sets: Mapping[str, frozenset[DType]]) -> str:
    whole = {name: members for name, members in sets.items() if members <= set(dtypes)}
    rest = set(dtypes).difference(*whole.values())
    return " ".join([*whole, *map(str, sorted(rest, key=lambda each: (not each.is_float, each.bits, each)))])


def _value(item: Any) -> str:
    if isinstance(item, str):
        return quoted(item)
    return json.dumps(item)


def _table(name: str, items: Mapping[str, Any]) -> str:
    return (
        f"[{name}]\n" + "".join(f"{key} = {_value(item)}\n" for key, item in items.items()) if items else ""
    )


def _cast_table(
    survey: Survey, casts: Collection[tuple[DType, DType]], sets: Mapping[str, frozenset[DType]]
) -> str:
    if not casts or len(casts) == len(survey.casts):
        return ""
    lines = ["[casts]\n"]
    for source in survey.bounds.dtypes:
        wrong = [
            b
            for (a, b), v in survey.casts.items()
            if a is source and v.failed and v.result is not Behaviour.REFUSED
        ]
        remark = f"  # wrong results or a crash for {_listed(wrong, {})}" * bool(wrong)
        lines.append(
            f"{source} = {quoted(_listed({source, *(b for a, b in casts if a is source)}, sets))}{remark}\n"
        )
    return "".join(lines)


def _entry(codes: list[str], row: Row, sets: Mapping[str, frozenset[DType]]) -> str:
    names = " ".join(sorted(codes))
    lines = [
        "[[ops]]",
        f"names = {quoted(names)}"
        if len(names) < _WIDTH - 10
        else f'names = """\n{textwrap.fill(names, _WIDTH)}"""',
    ]
    lines.append(f"dtypes = {quoted(_listed(row.dtypes, sets))}")
    lines += [f"roles.{role} = {quoted(_listed(dtypes, sets))}" for role, dtypes in row.roles]
    remarks = [f"  # {each.why}" * bool(each.why) for each in row.unless]
    if len(row.unless) == 1:
        lines.append(f"unless = {quoted(str(row.unless[0]))}{remarks[0]}")
    elif row.unless:
        lines += [
            "unless = [",
            *(f"    {quoted(str(each))},{why}" for each, why in zip(row.unless, remarks, strict=True)),
            "]",
        ]
    return "\n".join(lines) + "\n"


def _left_out(searches: Mapping[str, OperatorSearch]) -> Iterator[str]:
    for result in (Behaviour.WRONG, Behaviour.CRASHED, Behaviour.HUNG):
        if codes := [code for code, search in sorted(searches.items()) if search.faults()[result]]:
            yield (
                textwrap.fill(
                    f"Left out ({result}): {' '.join(codes)}",
                    _WIDTH,
                    initial_indent="# ",
                    subsequent_indent="# ",
                )
                + "\n"
            )
