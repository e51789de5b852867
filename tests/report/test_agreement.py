"""The terminal, Markdown, JSON and the page say the same of one run, and so does pytest."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_hwmatrix._fleet.fleet import build_fleet
from pytest_hwmatrix._fleet.html import fleet_html
from pytest_hwmatrix._fleet.merge import Merged
from pytest_hwmatrix._fleet.overview import backend_table
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._report.markdown import run_markdown
from pytest_hwmatrix._report.recorder import Recorder
from pytest_hwmatrix._report.summary import terminal_summary
from reports import report

#: The outcome of each phase, and how pytest counts the reports.
TESTS = {
    "passes": ({"call": "passed"}, ["passed"]),
    "fails": ({"call": "failed"}, ["failed"]),
    "skips": ({"setup": "skipped"}, ["skipped"]),
    "has a bad fixture": ({"setup": "failed"}, ["error"]),
    "has a bad teardown": ({"call": "passed", "teardown": "failed"}, ["passed", "error"]),
    "fails twice": ({"call": "failed", "teardown": "failed"}, ["failed", "error"]),
}


def table_in(text):
    """{(row, outcome): count}, from the terminal's form or Markdown's."""
    lines = [re.split(r" {2,}| \| ", line.strip("| ")) for line in text.splitlines()]
    headings = next(line for line in lines if line[0] == "backend")
    rows = [line for line in lines if len(line) == len(headings) and line[1].lstrip("-").isdigit()]
    outcomes = [name.replace("errors", "error") for name in headings[1:]]
    return {(row, name): int(n) for row, *counts in rows for name, n in zip(outcomes, counts, strict=True) if int(n)}


def totals_of(table):
    totals = Counter()
    for (_, outcome), count in table.items():
        totals[outcome] += count
    return +totals


@given(st.lists(st.tuples(st.sampled_from(["cpu", "cuda", None]), st.sampled_from(list(TESTS))), max_size=12))
def test_every_view_has_the_same_counts(tests):
    recorder, totals = Recorder(), Counter()
    for number, (backend, kind) in enumerate([("cpu", "passes"), *tests]):
        phases, counted = TESTS[kind]
        totals.update(counted)
        for when, outcome in ({"setup": "passed"} | phases | {"teardown": phases.get("teardown", "passed")}).items():
            longrepr = ("t.py", 1, "Skipped: why") if outcome == "skipped" else "no"
            location, details = ("t.py", 1, ""), {"backend": backend}
            recorder.take(pytest.TestReport(f"t.py::{number}", location, {}, outcome, longrepr, when, hwmatrix=details))
    extras = {"totals": {outcome: totals[outcome] for outcome in ("passed", "failed", "error", "skipped")}}
    run = report("here", mode="run", contract=None, smoke=[], _summary_extras=extras) | {"results": recorder.finish()}
    in_json = Counter((each["backend"] or "plain tests", each["outcome"]) for each in run["results"])

    terminal = table_in("\n".join(terminal_summary(run["results"], "real", extras, 0)))
    assert terminal == table_in(run_markdown(run))
    assert totals_of(terminal) == totals
    assert {key: count for key, count in terminal.items() if "pytest" not in key[0]} == in_json

    merged = Merged()
    merged.add(run)
    page = json.loads(re.search(r'application/json">(.*)</script>', fleet_html(build_fleet(merged), merged))[1])
    assert in_json == Counter(
        (lane["backend"].replace("no backend", "plain tests"), page["results"][number]["outcome"])
        for _, row, *_ in page["tests"]
        for lane, number in zip(page["lanes"], page["rows"][row], strict=True)
        if number
    )


def test_the_rows_add_up_to_what_pytest_itself_prints(project):
    run = (
        project.write("test_gone.py", "import pytest\npytest.skip(allow_module_level=True)")
        .write(
            "test_it.py",
            """
        import pytest
        @pytest.fixture
        def bad_teardown(): yield; raise KeyError
        def test_on_a_device(hw_device, bad_teardown): pass
        @pytest.mark.requires_accelerator
        def test_without_one(): pass
        @pytest.mark.parametrize("n", range(4))
        def test_plain(n): assert n < 0
        @pytest.mark.xfail(run=False)
        def test_never_starts(): pass
        """,
        )
        .pytest("--hw-report=run.md")
    )
    printed = {word: int(n) for n, word in re.findall(r"(\d+) (\w+)", run.stdout.splitlines()[-1])}
    assert totals_of(table_in(run.stdout)) == printed == totals_of(table_in(project.read("run.md")))
    assert run.row("plain tests")[1] == 4
    titles = re.findall(r"(?m)^([a-z].*):$", run.stdout.partition("= hwmatrix =")[2])
    assert [title for title in titles if f"### {title}" not in project.read("run.md").lower()] == []
    assert len(titles) == 2


def test_small_leaks_are_summed_and_only_vv_lists_every_idle_test():
    rows = [(f"t{n}", "cuda", "passed", {"touched": False, "leaked_bytes": 5 << 20 if n else 1000}) for n in range(3)]
    results = report("gpu", *rows, *((f"u{n}", *rows[0][1:]) for n in range(6)))["results"]
    brief, whole = ("\n".join(terminal_summary(results, "real", {}, verbosity)) for verbosity in (1, 2))
    assert re.search(r"MB  t2\n.* kB  7 tests, each less than 1 MB", brief)
    assert "and 4 more (-vv shows all)" in brief
    assert "u5" not in brief
    assert "u5" in whole


def test_a_simulation_or_a_deselection_does_not_make_up_needs():
    merged, skip = Merged(), {"reason": "needs two GPUs", "category": "other"}
    merged.add(report("cpu", ("a", None, "skipped", skip), ("b", None, "skipped", Needs(accelerator=True))))
    by_default = [(test, "cuda", "passed", Needs(), {"by_default": True}) for test in "ac"]
    merged.add(report("laptop", *by_default, machine="t4", evidence="simulated"))
    merged.add(report("plan", ("d", "cuda", "deselected", Needs(min_gpus=1)), machine="t4", evidence="planned"))
    fleet = build_fleet(merged)
    assert fleet["never_ran"][0] == {
        "test": "a",
        "needs": "two GPUs",
        "reason": "skipped: needs two GPUs",
        "allowed": False,
    }
    assert fleet["best_added_runner"]["unlocks"] == 1
    assert [row[0] for row in backend_table(fleet).rows[:2]] == ["plain tests", "accelerator"]
