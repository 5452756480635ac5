"""What was learned, as a target file for a person to read."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import Table

from ..backend import Clause, Denial, Layout, Measure, formals_by_role, roles
from ..ir import FLOAT, DType, Formal, is_parameter, type_string
from .operator_search import OperatorSearch
from .prober import Behaviour
from .probes import Probe
from .survey import Survey
from .usual_forms import untried_features, usual_forms

_WIDTH = 100  # of a line of names, which has its key beside it
# A backend that loses so many ops in an opset has not caught up with that opset.
_LAGGING_OPS = 3


class Row(NamedTuple):
    dtypes: frozenset[DType]
    roles: tuple[tuple[str, frozenset[DType]], ...] = ()
    unless: tuple[Denial, ...] = ()


def deny_lines(code: str, denial: Denial) -> str:
    """An entry that can be added to the end of any target file."""
    return tomlkit.dumps({"deny": _denies([(code, denial)])})


def _denies(patterns: Iterable[tuple[str, Denial]]) -> list[dict[str, Any]]:
    """The denials of one op for one reason share an entry, and so do ops that have the same."""
    whens: dict[tuple[str, str], list[str]] = {}
    for code, denial in patterns:
        whens.setdefault((code, denial.why or "refused"), []).append(str(denial))
    codes: dict[tuple[tuple[str, ...], str], list[str]] = {}
    for (code, why), each in whens.items():
        codes.setdefault((tuple(each), why), []).append(code)
    return [
        {
            "names": " ".join(names),
            "when": tomlkit.item(when).multiline(True) if when[1:] else when[0],
            "why": why,
        }
        for (when, why), names in codes.items()
    ]


def target_text(
    survey: Survey,
    searches: Mapping[str, OperatorSearch],
    distrusted: Collection[str],
    patterns: Iterable[tuple[str, Denial]],
    costs: Mapping[str, float],
    header: Mapping[str, Any],
) -> str:
    span = supported_opsets(survey.bounds.opsets, searches.values())
    casts = {pair for pair, verdict in survey.casts.items() if verdict.right}
    rows = _rows(searches, distrusted, span, casts)
    listed = {code for codes in rows.values() for code in codes}
    sets, layout = _named_sets(survey.bounds.dtypes), survey.bounds.layout
    tables = {
        "layout": {f.name: item for f in fields(Layout) if (item := getattr(layout, f.name)) != f.default},
        "computed_as": {str(wide): str(narrow) for wide, narrow in survey.computed_as.items()},
        "dtype_sets": {name: _listed(members, {}) for name, members in sets.items()},
        "casts": _cast_table(survey, casts, sets),
        "costs": costs,
        "ops": [_entry(codes, row, sets) for row, codes in rows.items()],
        "deny": _denies([(code, denial) for code, denial in patterns if code in listed]),
    }
    document = tomlkit.document()
    document.update({"format": 1, **header, "static_shapes": True, "opsets": list(span), **survey.settings})
    document.update({name: table for name, table in tables.items() if table})
    for line in _left_out({code: search for code, search in searches.items() if code not in listed}):
        document.add(tomlkit.comment(line))
    return document.as_string()


def _rows(
    searches: Mapping[str, OperatorSearch],
    distrusted: Collection[str],
    span: tuple[int, int],
    casts: Collection[tuple[DType, DType]],
) -> dict[Row, list[str]]:
    """Ops with the same limits share a row. Those without denials come first."""
    rows: dict[Row, list[str]] = {}
    for code, search in sorted(searches.items()):
        trusted = code not in distrusted and not all(map(search.is_denied, search.successes))
        own = (
            _row(search, search.successes, [*search.denials(), *untried_features(search)], span)
            if trusted
            else None
        )
        usual = (
            _row(search, form.probes, form.denials(search), span) for form in usual_forms(search, bool(own))
        )
        for row in dict.fromkeys(filter(None, (own, *usual))):
            rows.setdefault(row, []).append(code)
    if casts:
        rows.setdefault(Row(frozenset(dtype for pair in casts for dtype in pair)), []).append("Cast")
    return dict(sorted(rows.items(), key=lambda pair: (bool(pair[0].unless), pair[1])))


def supported_opsets(span: tuple[int, int], searches: Collection[OperatorSearch]) -> tuple[int, int]:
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
        if False in holds:
            kept.append(clause)
    return replace(denial, clauses=tuple(kept))


def _row(
    search: OperatorSearch, right: Iterable[Probe], unless: Iterable[Denial], span: tuple[int, int]
) -> Row | None:
    probes = [each for each in right if "." in search.code or each.op.kind.version <= span[1]]
    denials = [found for each in unless if (found := _within(each, span))]
    formals = formals_by_role(search.code)
    seen = _dtypes_by_role(probes)
    _fold_dtype_denials(denials, seen, formals)
    if not seen or not all(each.clauses for each in denials) or not all(seen.values()):
        return None
    dtypes = frozenset(seen.get(search.main.role) or next(iter(seen.values())))

    def implied(role: str) -> set[DType]:
        only = formals[role].only_dtype
        return {only} if only else {each for each in dtypes if type_string(each) in formals[role].allowed}

    special = tuple((role, frozenset(found)) for role, found in seen.items() if found != implied(role))
    remarks = _miscomputed_dtypes(search, set(map(search.dtype_of, search.successes)))
    return Row(dtypes, special, tuple(sorted({*denials, *remarks}, key=str)))


def _dtypes_by_role(probes: Iterable[Probe]) -> dict[str, set[DType]]:
    seen: dict[str, set[DType]] = {}
    for probe in probes:
        by_role = {each.role: each.variable for each in (*probe.op.kind.operands, *probe.op.kind.results)}
        for role, value in roles(probe.op):
            if role in by_role and not is_parameter(probe.op, role):
                tied = {role, *(name for name, variable in by_role.items() if variable == by_role[role])}
                for name in tied - probe.op.kind.parameter_roles:
                    seen.setdefault(name, set()).add(value.dtype)
    return seen


def _fold_dtype_denials(
    denials: list[Denial], seen: dict[str, set[DType]], formals: Mapping[str, Formal]
) -> None:
    """A refused type is left out of the list, rather than denied."""
    # The other floats are mostly computed in float32, and have had too few probes to show its fault.
    for denial in [each for each in denials if len(each.clauses) == 1 and each.why]:
        if (clause := denial.clauses[0]).subject.part == "dtype" and clause.item is FLOAT:
            floats = sorted(each for each in seen.get(clause.subject.name, ()) if each.is_float)
            denials += [dtype_denial(clause.subject.name, each, denial.why) for each in floats]
    for denial in [each for each in denials if len(each.clauses) == 1 and not each.why]:
        (clause,) = denial.clauses
        if clause.subject.part == "dtype" and clause.subject.name in seen:
            variable = formals[clause.subject.name].variable
            for role in (role for role in seen if formals[role].variable == variable):
                seen[role].discard(clause.item)
            denials.remove(denial)


def _miscomputed_dtypes(search: OperatorSearch, dtypes: Collection[DType]) -> list[Denial]:
    """They are not listed anyway, but a reader should know that the backend takes them and goes wrong."""
    wrong = {
        search.dtype_of(probe): each.why
        for probe, each in search.verdicts.items()
        if each.failed and each.why
    }
    return [dtype_denial(search.main.role, dtype, why) for dtype, why in wrong.items() if dtype not in dtypes]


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


def _cast_table(
    survey: Survey, casts: Collection[tuple[DType, DType]], sets: Mapping[str, frozenset[DType]]
) -> Table:
    table = tomlkit.table()
    if not casts or len(casts) == len(survey.casts):
        return table
    for source in survey.bounds.dtypes:
        table[str(source)] = _listed({source, *(b for a, b in casts if a is source)}, sets)
        if wrong := [b for (a, b), each in survey.casts.items() if a is source and each.failed and each.why]:
            table[str(source)].comment(f"wrong results or a crash for {_listed(wrong, {})}")
    return table


def _entry(codes: list[str], row: Row, sets: Mapping[str, frozenset[DType]]) -> Table:
    entry, lines = tomlkit.table(), textwrap.wrap(" ".join(sorted(codes)), _WIDTH)
    entry["names"] = tomlkit.string("\n".join(lines), multiline=len(lines) > 1)
    entry["dtypes"] = _listed(row.dtypes, sets)
    if row.roles:
        entry["roles"] = tomlkit.inline_table()
        entry["roles"].update({role: _listed(dtypes, sets) for role, dtypes in sorted(row.roles)})
    if len(row.unless) == 1:
        entry["unless"] = str(row.unless[0])
        if row.unless[0].why:
            entry["unless"].comment(row.unless[0].why)
    elif row.unless:
        unless = tomlkit.array()
        for denial in row.unless:
            unless.add_line(str(denial), comment=denial.why or None)
        unless.add_line(indent="")
        entry["unless"] = unless
    return entry


def _left_out(searches: Mapping[str, OperatorSearch]) -> Iterator[str]:
    for result in (Behaviour.WRONG, Behaviour.IMPRECISE, Behaviour.CRASHED, Behaviour.HUNG):
        if codes := [code for code, search in sorted(searches.items()) if search.faults()[result]]:
            yield from textwrap.wrap(f"Left out ({result}): {' '.join(codes)}", _WIDTH)
