"""Self-contained pages: a fleet's, of which a single run is the smallest, and a diff's."""

import base64
import hashlib
import html
import json
import re
from importlib import resources

from pytest_hwmatrix._fleet import changes, findings
from pytest_hwmatrix._fleet.merge import Entry, Merged
from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import printable

_SCRIPTS = ("results.js", "address.js", "matrix.js", "page.js")
_TESTS_PER_CAUSE = 1000


def fleet_html(fleet: Json, merged: Merged, kind: str = "fleet") -> str:
    """Makes the page of a merge or of a run. It states its `kind`, so that neither replaces the other."""
    script = "\n".join(map(_source, _SCRIPTS))
    # With no `<` in it, the data can't end its element. The script only ever writes it as text.
    data = json.dumps(_page_data(fleet, merged), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _filled("page.html", KIND=kind, DIGEST=digest, SCRIPT=script, DATA=data)


def changes_html(diff: Json) -> str:
    parts = [_tag("p", line) for line in (changes.headline(diff), *changes.runs(diff))]
    for title, groups in changes.sections(diff):
        parts.append(_tag("h2", title))
        parts += map(_article, groups)
    return _filled("changes.html", BODY="\n".join(parts))


def _article(group: changes.CauseGroup) -> str:
    tests = list(group.tests[:_TESTS_PER_CAUSE])
    if rest := len(group.tests) - len(tests):
        tests.append(f"and {rest} more, in the JSON report")
    if tests:
        opening = "<details open>" if len(tests) < 6 else "<details>"
        items = "".join(_tag("li", test) for test in tests)
        cause = f"{opening}{_tag('summary', group.cause)}<ul>{items}</ul></details>"
    else:
        cause = _tag("p", group.cause)
    remarks = "".join(_tag("p", each) for each in (*group.errors[:_TESTS_PER_CAUSE], *group.suspects))
    return f"<article>{cause}{remarks}</article>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def _source(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _filled(template: str, **values: str) -> str:
    values["STYLE"] = _source("page.css")
    return re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], _source(template))


def _natural(text: str) -> str:
    """Sorts test_2 before test_10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), text)


def _page_data(fleet: Json, merged: Merged) -> Json:
    """Most results, and most tests' rows of them, are alike. So each refers to a table of the distinct ones."""
    columns = [(column["backend"], column["evidence"]) for column in fleet["columns"]]
    lanes = [lane for key in columns for lane in merged.columns[key].lanes]
    tests = sorted(fleet["matrix"], key=_natural)
    entries: dict[Entry | None, int] = {None: 0}
    numbers = [[entries.setdefault(lane.entries.get(test), len(entries)) for test in tests] for lane in lanes]
    rows: dict[tuple[int, ...], int] = {}
    remarks = _remarks(fleet)
    runners = [runner | {"state": findings.runner_state(runner)} for runner in fleet["runners"]]
    return {
        "headline": findings.headline(fleet),
        "origin": findings.origin(fleet),
        "warnings": [
            *findings.warnings(fleet),
            *(f"{test} fails on {runner.name}: {reason}" for test, runner, reason in merged.smoke_failures),
        ],
        "advice": findings.advice(fleet),
        "runners": sorted(runners, key=lambda runner: _natural(runner["name"])),
        "backends": list(dict.fromkeys([*BACKENDS, *(backend for backend, _ in columns if backend)])),
        "lanes": [
            {
                "backend": findings.column_label({"backend": lane.backend, "evidence": lane.runner.evidence}),
                "runner": lane.runner.name + ("" if lane.runner.evidence == "real" else f" ({lane.runner.evidence})"),
                "is_plain": lane.backend is None,
                "evidence": lane.runner.evidence,
                "arch": lane.arch,
            }
            for lane in lanes
        ],
        "results": [
            entry and {"outcome": entry.outcome, "message": entry.reason or "", "where": entry.where, **entry.sharing}
            for entry in entries
        ],
        "tests": [
            [printable(test), rows.setdefault(row, len(rows)), *([remarks[test]] if test in remarks else [])]
            for test, row in zip(tests, zip(*numbers, strict=True), strict=True)
        ],
        "rows": list(rows),
    }


def _remarks(fleet: Json) -> dict[str, dict[str, str]]:
    """By test, and then by the view that shows it."""
    said = [
        *((each, "divergent", "It passes here and fails there.") for each in fleet["divergent"]),
        *(
            (each, "never", f"It ran nowhere{' (allowed)' if each['allowed'] else ''}: {findings.lack(each)}.")
            for each in fleet["never_ran"]
        ),
        *((each, "gap", f"It never ran on {each['backend']}: {each['reason']}.") for each in fleet["gaps"]),
        *((each, "untouched", f"It passed on {each['backend']} without using it.") for each in fleet["untouched"]),
        *((each, "also", f"Running {findings.other_use(each)}.") for each in fleet["also_used"]),
        *(
            (each, "shared", f"On {each['backend']}, its ranks always shared a device.")
            for each in fleet["only_shared"]
        ),
    ]
    remarks: dict[str, dict[str, str]] = {}
    for entry, view, text in said:
        own = remarks.setdefault(entry["test"], {})
        own[view] = f"{own[view]} {text}" if view in own else text
    return remarks
