"""The overview of a fleet, as titled lists of plain text, which the terminal, Markdown and HTML all show."""

import contextlib
import datetime
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.backends import NO_BACKEND
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import count_of, listed, printable
from pytest_hwmatrix._report import layout
from pytest_hwmatrix._report.summary import PLAIN, headings_for

#: Reports that are further apart than this are unlikely to be of one run.
_ONE_RUN = datetime.timedelta(hours=12)
_ALWAYS = ("passed", "failed", "error", "skipped")
_IF_ANY = ("xfailed", "xpassed", "would-run", "not-run", "deselected")
_LINES_PER_SECTION = 30


class Section(NamedTuple):
    """A titled list of findings."""

    title: str
    lines: list[str]


class _Remark(NamedTuple):
    """What a section says of a test."""

    test: str
    #: It follows the test's name directly, so it starts with a space or a colon.
    text: str


def headline(fleet: Json) -> str:
    """Say how many tests fail, and how many ran."""
    failing = _failing_tests(fleet, "real")
    failing_in_simulation = _failing_tests(fleet, "simulated") - failing
    sentences = []
    for tests, place in ((failing, ""), (failing_in_simulation, " only in a simulation")):
        if tests:
            verb = "fails" if len(tests) == 1 else "fail"
            sentences.append(f"{count_of(len(tests), 'test')} {verb}{place}.")
    total = len(fleet["matrix"])
    never = len(fleet["never_ran"])
    runners = count_of(len(fleet["runners"]), "runner")
    sentences.append(
        f"{count_of(total, 'test')}, {runners}: {total - never} ran on real hardware, {never} ran nowhere."
    )
    return " ".join(sentences)


def _failing_tests(fleet: Json, evidence: str) -> set[str]:
    return {failure["test"] for failure in fleet["failures"] if failure["evidence"] == evidence}


def origin(fleet: Json) -> str:
    """Say when the tests ran, and at which commit."""
    dates = period([date for runner in fleet["runners"] for date in runner["dates"]])
    commits = listed(commit[:10] for commit in fleet["commits"])
    return ", ".join(filter(None, [dates, commits and f"commit {commits}"]))


def _moments(dates: Iterable[str]) -> list[datetime.datetime]:
    """Parse dates into UTC, the earliest first. Those that can't be read are left out."""
    moments = []
    for date in dates:
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(date.replace("Z", "+00:00"))
            moments.append(moment.astimezone(datetime.timezone.utc))
    return sorted(moments)


def period(dates: Iterable[str]) -> str:
    """Write the last of the dates, and also the first if they are too far apart to be of one run."""
    moments = _moments(dates)
    if not moments:
        return ""
    is_one_run = moments[-1] - moments[0] <= _ONE_RUN
    ends = [moments[-1]] if is_one_run else [moments[0], moments[-1]]
    return " to ".join(f"{moment:%Y-%m-%d %H:%M} UTC" for moment in ends)


def some_of(names: Sequence[str], shown: int = 3) -> str:
    """Join the first few names, and count the rest."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def column_label(column: Json) -> str:
    """Label a column, or a result that names its column, as in "cuda (simulated)"."""
    remarks = []
    if column["evidence"] != "real":
        remarks.append(column["evidence"])
    if column.get("shared_device"):
        remarks.append("shared device")
    backend = column["backend"] or "no backend"
    return f"{backend} ({', '.join(remarks)})" if remarks else backend


def backend_table(fleet: Json) -> layout.Table:
    """Count the outcomes on each backend, and its gaps if the fleet has any."""
    totals = _outcomes_by_row(fleet)
    present = set().union(*totals.values())
    outcomes = [*_ALWAYS, *(outcome for outcome in _IF_ANY if outcome in present)]
    gaps = Counter(gap["backend"] for gap in fleet["gaps"])
    for backend in gaps:  # a required backend may have no result at all
        totals.setdefault(backend, Counter())
    table = layout.Table(headings_for(outcomes), [])
    if gaps:
        table.headings.append("gaps")
    for label, counts in totals.items():
        row: list[object] = [label, *(counts[outcome] for outcome in outcomes)]
        if gaps:
            row.append(gaps.get(label, ""))
        table.rows.append(row)
    return table


def _outcomes_by_row(fleet: Json) -> dict[str, Counter[str]]:
    """Count each column's outcomes under its label."""
    totals: dict[str, Counter[str]] = {}
    for position, column in enumerate(fleet["columns"]):
        outcomes = {test: row[position]["outcome"] for test, row in fleet["matrix"].items() if row[position]}
        if column["backend"]:
            totals[column_label(column)] = Counter(outcomes.values())
            continue
        # As in a run's own table, plain tests are counted apart from those that found no backend.
        for test, outcome in outcomes.items():
            name = NO_BACKEND if test in fleet.get("_unplaced", ()) else PLAIN
            label = column_label(column | {"backend": name})
            totals.setdefault(label, Counter())[outcome] += 1
    return totals


def runner_table(fleet: Json) -> layout.Table:
    rows = []
    for runner in fleet["runners"]:
        results = sum(runner["counts"].values())
        rows.append([runner["name"], runner_state(runner), period(runner["dates"]), results, runner["hardware"]])
    return layout.Table(["runner", "evidence", "date", "results", "hardware"], rows)


def runner_state(runner: Json) -> str:
    """Describe a runner's reports, as in "real, 3 reports, incomplete"."""
    remarks = [
        runner["evidence"],
        "collect-only" if runner["modes"] == ["collect-only"] else "",
        f"{runner['reports']} reports" if runner["reports"] > 1 else "",
        "" if runner["complete"] else "incomplete",
    ]
    return ", ".join(filter(None, remarks))


def warnings(fleet: Json) -> Iterator[str]:
    """Yield the reasons to doubt that the reports give the whole picture of one run."""
    for name in fleet["missing_runners"]:
        yield f"The required runner {name} is missing: it has no report of a real run."
    for runner in fleet["runners"]:
        if not runner["complete"]:
            yield f"The report of {runner['name']} is incomplete: {runner['incomplete_reason']}."
        yield from (f"{runner['name']} broke its contract: {breach}" for breach in runner["breaches"])
    if len(fleet["commits"]) > 1:
        owners = (f"{commit[:10]} ({listed(_runners_at(commit, fleet))})" for commit in fleet["commits"])
        yield f"The reports come from different commits, so their tests may differ: {listed(owners)}."
    yield from _dates_apart([runner for runner in fleet["runners"] if "run" in runner["modes"]])
    for folder in fleet["unlisted"]:
        yield f"The --collect-only run skipped the folder {folder}, so files that no job collects may be missed."
    for path in fleet["duplicates"]:
        yield f"{path} repeats another report, and was counted once."


def _dates_apart(runners: list[Json]) -> Iterator[str]:
    """Yield a warning if some reports seem to be of an earlier run than the rest."""
    dated = [(runner["name"], moment) for runner in runners for moment in _moments(runner["dates"])]
    if not dated:
        return
    newest = max(moment for _, moment in dated)
    older: dict[str, datetime.datetime] = {}
    for name, moment in dated:
        if newest - moment > _ONE_RUN:
            older.setdefault(name, moment)
    if older:
        which = some_of([f"{name} ({moment:%Y-%m-%d %H:%M})" for name, moment in sorted(older.items())])
        yield (
            f"Some reports are far older than the last ({newest:%Y-%m-%d %H:%M}), and were blended with it: {which}. "
            "To compare two runs, use `hwmatrix diff`."
        )


def _runners_at(commit: str, fleet: Json) -> list[str]:
    return [runner["name"] for runner in fleet["runners"] if commit in runner["commits"]]


def advice(fleet: Json) -> str | None:
    """Say which added runner would let the most tests run, if any would."""
    best = fleet["best_added_runner"]
    if best is None:
        return None
    unlocked = count_of(best["unlocks"], "test")
    return f"One more runner like {best['machine']} would unlock {unlocked}. That machine has {best['description']}."


def sections(fleet: Json) -> list[Section]:
    """Return the lists of findings that are not empty, the gravest first."""
    by_title = _remarks_by_title(fleet)
    shown = [Section(f"{title} ({len(remarks)})", _grouped(remarks)) for title, remarks in by_title.items()]
    unneeded = [f"line {entry['line']}: {entry['test']}" for entry in fleet["unneeded_allowances"]]
    if unneeded:
        shown.append(Section(f"No longer needed in the allow file ({len(unneeded)})", unneeded))
    allowed = sum(entry["allowed"] for entry in (*fleet["never_ran"], *fleet["gaps"]))
    if allowed:
        shown.append(Section("Allowed", [f"{count_of(allowed, 'missing result')}, which the allow file accepts"]))
    return shown


def _remarks_by_title(fleet: Json) -> dict[str, list[_Remark]]:
    """Put each finding about a test into words, under the title of its section."""
    by_title: dict[str, list[_Remark]] = {}

    def add(title: str, entry: Json, text: str) -> None:
        by_title.setdefault(title, []).append(_Remark(entry["test"], text))

    for entry in fleet["failures"]:
        add("Failures", entry, _failure(entry))
    for entry in fleet["divergent"]:
        text = f": passes on {_places(entry['passed_on'])}; fails on {_places(entry['failed_on'])}"
        add("Pass here and fail there", entry, text)
    for entry in fleet["never_ran"]:
        if not entry["allowed"]:
            add("Ran nowhere", entry, f": {lack(entry)}")
    for entry in fleet["gaps"]:
        if not entry["allowed"]:
            add(f"Never ran on {entry['backend']}", entry, f": {entry['reason']}")
    for entry in fleet["untouched"]:
        add("Passed without using their device", entry, f" on {column_label(entry)}")
    for entry in fleet["also_used"]:
        add("Also used another backend", entry, f": {other_use(entry)}")
    for entry in fleet["only_shared"]:
        add("Ran only with ranks that share a device", entry, f" on {entry['backend']}")
    return by_title


def _grouped(remarks: list[_Remark]) -> list[str]:
    """Write one line for all the tests with the same remark. The largest group comes first."""
    groups: dict[str, list[str]] = {}
    for test, text in remarks:
        groups.setdefault(text, []).append(test)
    return [
        tests[0] + text if len(tests) == 1 else f"{len(tests)} tests{text} ({some_of(tests)})"
        for text, tests in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _failure(failure: Json) -> str:
    place = f", at {failure['where']}" if failure["where"] else ""
    return f" on {listed(failure['runners'])}, {column_label(failure)}{place}: {failure['reason']}"


def _places(lanes: list[Json]) -> str:
    """Name lanes by their hardware, as in "cuda 9.0 (gpu-1, gpu-2) and cpu (laptop)"."""
    runners: dict[str, list[str]] = {}
    for lane in lanes:
        hardware = " ".join(filter(None, [lane["backend"] or "no backend", lane["arch"]]))
        runners.setdefault(hardware, []).append(lane["runner"])
    return listed(f"{hardware} ({some_of(names)})" for hardware, names in runners.items())


def other_use(entry: Json) -> str:
    """Describe an entry of `also_used`, as in "on cpu, it also used cuda"."""
    used = [column_label({"backend": name, "evidence": entry["evidence"]}) for name in entry["used"]]
    return f"on {column_label(entry)}, it also used {listed(used)}"


def lack(entry: Json) -> str:
    """Describe an entry of `never_ran`: what the test needs, if that is known, and why it did not run."""
    is_known = not entry["needs"].startswith(("unknown (", "no particular"))
    reason = str(entry["reason"]).replace(f"needs {entry['needs']}; ", "", 1)
    return f"needs {entry['needs']} ({reason})" if is_known else str(entry["reason"])


def fleet_markdown(fleet: Json) -> str:
    blocks = ["## hwmatrix: the fleet", layout.escaped(f"{headline(fleet)} {origin(fleet)}")]
    blocks += map(layout.warning, warnings(fleet))
    blocks.append(layout.markdown_table(runner_table(fleet)))
    blocks.append(layout.markdown_table(backend_table(fleet)))
    blocks.append(layout.escaped(advice(fleet) or ""))
    for section in sections(fleet):
        blocks += layout.bullets(section.title, section.lines)
    return layout.document(*blocks)


def fleet_summary(fleet: Json) -> list[str]:
    """Return the lines that `hwmatrix merge` prints."""
    lines = [headline(fleet)]
    when = origin(fleet)
    if when:
        lines.append(printable(when))
    runners = runner_table(fleet)
    lines += ["", *layout.grid(runners.rows, runners.headings)]
    lines += ["", *layout.count_grid(backend_table(fleet))]
    lines += layout.section("Warnings", list(warnings(fleet)), None)
    for section in sections(fleet):
        lines += layout.section(section.title, section.lines, _LINES_PER_SECTION, layout.WHERE_ALL_ARE)
    best_runner = advice(fleet)
    if best_runner:
        lines += ["", printable(best_runner)]
    return lines
