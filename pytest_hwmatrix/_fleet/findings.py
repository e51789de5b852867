"""A fleet's findings as titled lists of plain text, which the terminal, Markdown and HTML all show."""

import contextlib
import datetime
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_hwmatrix._model.backends import NO_BACKEND
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import count_of, listed, printable
from pytest_hwmatrix._report import layout
from pytest_hwmatrix._report.summary import PLAIN, headings_for

Section = tuple[str, list[str]]
#: Reports that are further apart than this are unlikely to be of one run.
_ONE_RUN = datetime.timedelta(hours=12)
_ALWAYS = ("passed", "failed", "error", "skipped")
_IF_ANY = ("xfailed", "xpassed", "would-run", "not-run", "deselected")
_LINES_PER_SECTION = 30


def headline(fleet: Json) -> str:
    total, never = len(fleet["matrix"]), len(fleet["never_ran"])
    runners = count_of(len(fleet["runners"]), "runner")
    alarm, counted = "", set[str]()
    for evidence, place in (("real", ""), ("simulated", " only in a simulation")):
        failing = {failure["test"] for failure in fleet["failures"] if failure["evidence"] == evidence} - counted
        counted |= failing
        alarm += (
            f"{count_of(len(failing), 'test')} {'fails' if len(failing) == 1 else 'fail'}{place}. " if failing else ""
        )
    return f"{alarm}{count_of(total, 'test')}, {runners}: {total - never} ran on real hardware, {never} ran nowhere."


def origin(fleet: Json) -> str:
    """When the tests ran, and at which commit."""
    dates = period([date for runner in fleet["runners"] for date in runner["dates"]])
    commits = listed(commit[:10] for commit in fleet["commits"])
    return ", ".join(filter(None, [dates, commits and f"commit {commits}"]))


def _moments(dates: Iterable[str]) -> list[datetime.datetime]:
    moments = []
    for date in dates:
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(date.replace("Z", "+00:00"))
            moments.append(moment.astimezone(datetime.timezone.utc))
    return sorted(moments)


def period(dates: Iterable[str]) -> str:
    moments = _moments(dates)
    ends = [moments[0], moments[-1]] if moments and moments[-1] - moments[0] > _ONE_RUN else moments[-1:]
    return " to ".join(f"{moment:%Y-%m-%d %H:%M} UTC" for moment in ends)


def some_of(tests: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(tests) - shown} more" if len(tests) > shown else ""
    return ", ".join(tests[:shown]) + rest


def column_label(column: Json) -> str:
    """Also of a result that names its column."""
    remarks = [column["evidence"]] if column["evidence"] != "real" else []
    remarks += ["shared device"] if column.get("shared_device") else []
    return (column["backend"] or "no backend") + (f" ({', '.join(remarks)})" if remarks else "")


def backend_table(fleet: Json) -> tuple[list[str], list[list[object]]]:
    totals: dict[str, Counter[str]] = {}
    for column, cells in zip(fleet["columns"], zip(*fleet["matrix"].values(), strict=True), strict=False):
        if column["backend"]:
            totals[column_label(column)] = Counter(cell["outcome"] for cell in cells if cell)
            continue
        # As a run's own table has them.
        for test, cell in zip(fleet["matrix"], cells, strict=True):
            if cell:
                row = column_label(column | {"backend": NO_BACKEND if test in fleet.get("_unplaced", ()) else PLAIN})
                totals.setdefault(row, Counter())[cell["outcome"]] += 1
    shown = [*_ALWAYS, *(outcome for outcome in _IF_ANY if any(outcome in each for each in totals.values()))]
    gaps = Counter(gap["backend"] for gap in fleet["gaps"])
    rows: list[list[object]] = [
        [row, *(each[outcome] for outcome in shown), gaps.pop(row, "")] for row, each in totals.items()
    ]
    rows += [[backend, *[0] * len(shown), count] for backend, count in gaps.items()]
    headings = [*headings_for(shown), "gaps"]
    return (headings, rows) if fleet["gaps"] else (headings[:-1], [row[:-1] for row in rows])


def runner_table(fleet: Json) -> tuple[list[str], list[list[object]]]:
    rows = [
        [
            runner["name"],
            runner_state(runner),
            period(runner["dates"]),
            sum(runner["counts"].values()),
            runner["hardware"],
        ]
        for runner in fleet["runners"]
    ]
    return ["runner", "evidence", "date", "results", "hardware"], rows


def runner_state(runner: Json) -> str:
    remarks = [
        runner["evidence"],
        "collect-only" if runner["modes"] == ["collect-only"] else "",
        f"{runner['reports']} reports" if runner["reports"] > 1 else "",
        "" if runner["complete"] else "incomplete",
    ]
    return ", ".join(filter(None, remarks))


def warnings(fleet: Json) -> Iterator[str]:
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
    dated = [(runner["name"], moment) for runner in runners for moment in _moments(runner["dates"])]
    newest = max((moment for _, moment in dated), default=None)
    if newest and (older := {name: moment for name, moment in reversed(dated) if newest - moment > _ONE_RUN}):
        which = some_of([f"{name} ({moment:%Y-%m-%d %H:%M})" for name, moment in sorted(older.items())])
        yield (
            f"Some reports are far older than the last ({newest:%Y-%m-%d %H:%M}), and were blended with it: {which}. "
            "To compare two runs, use `hwmatrix diff`."
        )


def _runners_at(commit: str, fleet: Json) -> list[str]:
    return [runner["name"] for runner in fleet["runners"] if commit in runner["commits"]]


def advice(fleet: Json) -> str | None:
    best = fleet["best_added_runner"]
    if best is None:
        return None
    unlocked = count_of(best["unlocks"], "test")
    return f"One more runner like {best['machine']} would unlock {unlocked}. That machine has {best['description']}."


def sections(fleet: Json) -> list[Section]:
    open_never, open_gaps = ([entry for entry in fleet[key] if not entry["allowed"]] for key in ("never_ran", "gaps"))
    allowed = len(fleet["never_ran"]) + len(fleet["gaps"]) - len(open_never) - len(open_gaps)
    found = [
        ("Failures", [(each["test"], _failure(each)) for each in fleet["failures"]]),
        ("Pass here and fail there", [(each["test"], _divergence(each)) for each in fleet["divergent"]]),
        ("Ran nowhere", [(entry["test"], f": {lack(entry)}") for entry in open_never]),
        *(
            (
                f"Never ran on {backend}",
                [(gap["test"], f": {gap['reason']}") for gap in open_gaps if gap["backend"] == backend],
            )
            for backend in dict.fromkeys(gap["backend"] for gap in open_gaps)
        ),
        (
            "Passed without using their device",
            [(each["test"], f" on {column_label(each)}") for each in fleet["untouched"]],
        ),
        ("Also used another backend", [(each["test"], f": {other_use(each)}") for each in fleet["also_used"]]),
        (
            "Ran only with ranks that share a device",
            [(each["test"], f" on {each['backend']}") for each in fleet["only_shared"]],
        ),
    ]
    counted = [(f"{title} ({len(entries)})", _grouped(entries)) for title, entries in found if entries]
    if unneeded := [f"line {entry['line']}: {entry['test']}" for entry in fleet["unneeded_allowances"]]:
        counted.append((f"No longer needed in the allow file ({len(unneeded)})", unneeded))
    if allowed:
        counted.append(("Allowed", [f"{count_of(allowed, 'missing result')}, which the allow file accepts"]))
    return counted


def _grouped(entries: list[tuple[str, str]]) -> list[str]:
    """(test, what follows its name). Tests with the same story share a line, and the largest group comes first."""
    groups: dict[str, list[str]] = {}
    for test, story in entries:
        groups.setdefault(story, []).append(test)
    return [
        tests[0] + story if len(tests) == 1 else f"{len(tests)} tests{story} ({some_of(tests)})"
        for story, tests in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _failure(failure: Json) -> str:
    place = f", at {failure['where']}" if failure["where"] else ""
    return f" on {listed(failure['runners'])}, {column_label(failure)}{place}: {failure['reason']}"


def _divergence(entry: Json) -> str:
    def places(side: str) -> str:
        runners: dict[str, list[str]] = {}
        for each in entry[side]:
            hardware = " ".join(filter(None, [each["backend"] or "no backend", each["arch"]]))
            runners.setdefault(hardware, []).append(each["runner"])
        return listed(f"{hardware} ({some_of(names)})" for hardware, names in runners.items())

    return f": passes on {places('passed_on')}; fails on {places('failed_on')}"


def other_use(entry: Json) -> str:
    """Describe an entry of `also_used`, as in "on cpu, it also used cuda"."""
    used = [column_label({"backend": name, "evidence": entry["evidence"]}) for name in entry["used"]]
    return f"on {column_label(entry)}, it also used {listed(used)}"


def lack(entry: Json) -> str:
    is_known = not entry["needs"].startswith(("unknown (", "no particular"))
    reason = str(entry["reason"]).replace(f"needs {entry['needs']}; ", "", 1)
    return f"needs {entry['needs']} ({reason})" if is_known else str(entry["reason"])


def fleet_markdown(fleet: Json) -> str:
    return layout.document(
        "## hwmatrix: the fleet",
        layout.escaped(f"{headline(fleet)} {origin(fleet)}"),
        *map(layout.warning, warnings(fleet)),
        layout.table(*runner_table(fleet)),
        layout.table(*backend_table(fleet)),
        layout.escaped(advice(fleet) or ""),
        *(block for title, lines in sections(fleet) for block in layout.bullets(title, lines)),
    )


def fleet_summary(fleet: Json) -> list[str]:
    runner_headings, runners = runner_table(fleet)
    backend_headings, backends = backend_table(fleet)
    lines = [
        headline(fleet),
        *filter(None, [printable(origin(fleet))]),
        "",
        *layout.grid(runners, runner_headings),
        "",
        *layout.counts(backend_headings, backends),
    ]
    lines += layout.section("Warnings", list(warnings(fleet)), None)
    for title, entries in sections(fleet):
        lines += layout.section(title, entries, _LINES_PER_SECTION, layout.WHERE_ALL_ARE)
    best = advice(fleet)
    return lines + (["", printable(best)] if best else [])
