"""Self-contained pages: a fleet's, of which a single run is the smallest, and a diff's."""

import base64
import hashlib
import html
import json
import re
from importlib import resources

from pytest_hwmatrix._fleet import changes, overview
from pytest_hwmatrix._fleet.merge import ColumnKey, Entry, Lane, Merged
from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import printable

_SCRIPTS = ("report.js", "search.js", "address.js", "matrix.js", "page.js")
_TESTS_PER_CAUSE = 1000


def fleet_html(fleet: Json, merged: Merged, kind: str = "fleet") -> str:
    """Return the page of a merge or of a run. It states its `kind`, so that neither replaces the other."""
    script = "\n".join(map(_source, _SCRIPTS))
    # With no `<` in it, the data can't end its element. The script only ever writes it as text.
    data = json.dumps(_page_data(fleet, merged), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _filled("page.html", KIND=kind, DIGEST=digest, SCRIPT=script, DATA=data)


def changes_html(diff: Json) -> str:
    parts = [_tag("p", line) for line in (changes.headline(diff), *changes.runs(diff))]
    for title, groups in changes.sections(diff).items():
        parts.append(_tag("h2", title))
        parts += map(_article, groups)
    return _filled("changes.html", BODY="\n".join(parts))


def _article(group: changes.CauseGroup) -> str:
    """Return the element for one cause, whose list of tests is folded unless it is short."""
    tests = list(group.tests[:_TESTS_PER_CAUSE])
    rest = len(group.tests) - len(tests)
    if rest:
        tests.append(f"and {rest} more, in the JSON report")
    if tests:
        opening = "<details open>" if len(tests) < 6 else "<details>"
        items = "".join(_tag("li", test) for test in tests)
        cause = f"{opening}{_tag('summary', group.cause)}<ul>{items}</ul></details>"
    else:
        cause = _tag("p", group.cause)
    remarks = "".join(_tag("p", remark) for remark in (*group.errors[:_TESTS_PER_CAUSE], *group.suspects))
    return f"<article>{cause}{remarks}</article>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def _source(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _filled(template: str, **values: str) -> str:
    """Return a template with each @NAME@ replaced. That takes one pass, so a value may hold such a name."""
    values["STYLE"] = _source("page.css")
    return re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], _source(template))


def _natural(text: str) -> str:
    """Return a key that sorts test_2 before test_10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), text)


def _page_data(fleet: Json, merged: Merged) -> Json:
    """Return the data that the page's script draws."""
    columns = [ColumnKey(**column) for column in fleet["columns"]]
    lanes = [lane for key in columns for lane in merged.columns[key].lanes]
    runners = [runner | {"state": overview.runner_state(runner)} for runner in fleet["runners"]]
    backends = [*BACKENDS, *(key.backend for key in columns if key.backend)]
    smoke_failures = [f"{test} fails on {runner.name}: {reason}" for test, runner, reason in merged.smoke_failures]
    return {
        "headline": overview.headline(fleet),
        "origin": overview.origin(fleet),
        "warnings": [*overview.warnings(fleet), *smoke_failures],
        "advice": overview.advice(fleet),
        "runners": sorted(runners, key=lambda runner: _natural(runner["name"])),
        "backends": list(dict.fromkeys(backends)),
        "lanes": [_lane_data(lane) for lane in lanes],
        **_matrix_data(fleet, lanes),
    }


def _lane_data(lane: Lane) -> Json:
    return {
        "backend": overview.column_label({"backend": lane.backend, "evidence": lane.runner.evidence}),
        "runner": lane.runner.label,
        "is_plain": lane.backend is None,
        "evidence": lane.runner.evidence,
        "arch": lane.arch,
    }


def _matrix_data(fleet: Json, lanes: list[Lane]) -> Json:
    """Return the distinct results, the distinct rows of them, and the tests.

    Most results and most rows are alike. So a test has its row's number, and a row has a result's number for each lane.
    """
    remarks = _remarks(fleet)
    result_numbers: dict[Entry | None, int] = {None: 0}
    row_numbers: dict[tuple[int, ...], int] = {}
    tests = []
    for test in sorted(fleet["matrix"], key=_natural):
        entries = [lane.entries.get(test) for lane in lanes]
        row = tuple(result_numbers.setdefault(entry, len(result_numbers)) for entry in entries)
        fields: list[object] = [printable(test), row_numbers.setdefault(row, len(row_numbers))]
        if test in remarks:
            fields.append(remarks[test])
        tests.append(fields)
    results = [entry and _result_data(entry) for entry in result_numbers]
    return {"results": results, "tests": tests, "rows": list(row_numbers)}


def _result_data(entry: Entry) -> Json:
    return {"outcome": entry.outcome, "message": entry.reason or "", "where": entry.where, **entry.sharing}


def _remarks(fleet: Json) -> dict[str, dict[str, str]]:
    """Put the findings into sentences, by test and then by the page's view that shows them."""
    remarks: dict[str, dict[str, str]] = {}

    def add(entry: Json, view: str, text: str) -> None:
        by_view = remarks.setdefault(entry["test"], {})
        by_view[view] = f"{by_view[view]} {text}" if view in by_view else text

    for entry in fleet["divergent"]:
        add(entry, "divergent", "It passes here and fails there.")
    for entry in fleet["never_ran"]:
        allowed = " (allowed)" if entry["allowed"] else ""
        add(entry, "never", f"It ran nowhere{allowed}: {overview.lack(entry)}.")
    for entry in fleet["gaps"]:
        add(entry, "gap", f"It never ran on {entry['backend']}: {entry['reason']}.")
    for entry in fleet["untouched"]:
        add(entry, "untouched", f"It passed on {entry['backend']} without using it.")
    for entry in fleet["also_used"]:
        add(entry, "also", f"Running {overview.other_use(entry)}.")
    for entry in fleet["only_shared"]:
        add(entry, "shared", f"On {entry['backend']}, its ranks always shared a device.")
    return remarks
