"""A diff as titled groups of plain text, which the terminal, Markdown and HTML all show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_hwmatrix._fleet.overview import column_label, period, some_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import count_of, one_line, printable
from pytest_hwmatrix._report.layout import WHERE_ALL_ARE, document, escaped, remainder, section

#: GitHub rejects a comment of more than 65,536 characters.
_CAUSES = 6
_EXAMPLES = 3
_CAUSES_IN_A_TERMINAL = 15
#: A new image changes hundreds of packages.
_CHANGES = 20


class CauseGroup(NamedTuple):
    """The tests that have changed for one cause."""

    cause: str
    tests: Sequence[str] = ()
    #: What has changed on the runners of these tests.
    suspects: Sequence[str] = ()
    #: Their error messages, if they have several.
    errors: Sequence[str] = ()

    def details(self, examples: int) -> list[str]:
        """Return the lines under the cause: some of the errors, or else of the tests, and then the suspects."""
        lines = list(self.errors[: 2 * examples])
        if self.tests and not lines:
            lines.append(some_of(self.tests, examples))
        return [*lines, *self.suspects[:examples]]


def headline(diff: Json) -> str:
    """Count the tests that have changed in each way."""
    counts = {
        "newly failing": len(diff["newly_failing"]),
        "stopped running": len(diff["stopped_running"]),
        "without a report": sum(report["tests"] for report in diff["missing_reports"]),
        "fixed": len(diff["fixed"]),
        "removed": len(diff["removed"]),
        "known": diff["known"],
    }
    changes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    if changes:
        return f"Tests: {changes}."
    if any(report["side"] == "new" for report in diff["missing_reports"]):
        return "No test that could be compared has changed."
    return "No test has changed."


def runs(diff: Json) -> list[str]:
    """Say which runs are compared, in a line for each."""
    lines = []
    for side, run in diff["_runs"].items():
        facts = filter(None, [some_of(run["runners"]), period(run["dates"])])
        lines.append(f"{side}: {', '.join(facts)}")
    return lines


def sections(diff: Json) -> dict[str, list[CauseGroup]]:
    """Return the groups of changes by title, without the titles that have none."""
    changed = _runners_by_changes(diff["environment"])
    removed = [entry["test"] for entry in diff["removed"]]
    by_title = {
        "Newly failing": _by_cause(diff["newly_failing"], _cause_of_failure, changed),
        "Stopped running": _by_cause(diff["stopped_running"], lambda entry: entry["reason"], changed),
        "Reports": [CauseGroup(_missing(report)) for report in diff["missing_reports"]],
        "Changed on the runners": [CauseGroup(f"{some_of(names)}: {changes}") for changes, names in changed.items()],
        "Fixed": _by_cause(diff["fixed"], lambda entry: "", changed),
        "Removed": [CauseGroup(count_of(len(removed), "test"), removed)] if removed else [],
    }
    return {title: groups for title, groups in by_title.items() if groups}


def _by_cause(entries: list[Json], cause_of: Callable[[Json], str], changed: dict[str, list[str]]) -> list[CauseGroup]:
    """Group a diff's entries by column and cause, the largest group first. Failures at one line are one group."""
    groups: dict[tuple[str, str], list[Json]] = {}
    for entry in entries:
        cause = entry.get("where") or cause_of(entry)
        groups.setdefault((column_label(entry), cause), []).append(entry)
    largest_first = sorted(groups.values(), key=len, reverse=True)
    return [_group(members, cause_of(members[0]), changed) for members in largest_first]


def _cause_of_failure(failure: Json) -> str:
    return ": ".join(filter(None, [failure["where"], _gist(failure["message"])]))


def _gist(message: str) -> str:
    """Drop pytest's explanation of an assert, whose values and addresses differ from test to test."""
    return message.partition(" + where ")[0]


def _runners_by_changes(environment: list[Json]) -> dict[str, list[str]]:
    """Map each description of changes to the runners that have just those.

    One commit, or one upgrade, often changes every runner alike.
    """
    changed: dict[str, list[str]] = {}
    for change in environment:
        old = _value(change["what"], change["old"])
        new = _value(change["what"], change["new"])
        changed.setdefault(change["runner"], []).append(f"{change['what']} {old} -> {new}")
    alike: dict[str, list[str]] = {}
    for runner, changes in changed.items():
        rest = f"; and {len(changes) - _CHANGES} more, in the JSON report" if len(changes) > _CHANGES else ""
        alike.setdefault("; ".join(changes[:_CHANGES]) + rest, []).append(runner)
    return alike


def _group(members: list[Json], cause: str, changed: dict[str, list[str]]) -> CauseGroup:
    """Describe entries with one cause. `changed` is the result of `_runners_by_changes`."""
    by_error: dict[str, list[str]] = {}
    for member in members:
        by_error.setdefault(_gist(member.get("message", "")), []).append(member["test"])
    errors = []
    if len(by_error) > 1:
        cause = f"{members[0]['where']}: {len(by_error)} different errors"
        errors = [f"{some_of(tests)}: {one_line(error, 200)}" for error, tests in by_error.items()]

    runners = sorted({runner for member in members for runner in member.get("runners", ())})
    title = f"{count_of(len(members), 'test')} on {column_label(members[0])}"
    if runners:
        title += f" ({some_of(runners)})"
    if cause:
        title += f": {one_line(cause, 300)}"

    suspects = []
    for changes, names in changed.items():
        involved = [name for name in names if name in runners]
        if involved:
            suspects.append(f"changed on {some_of(involved)}: {changes}")
    return CauseGroup(title, [member["test"] for member in members], suspects, errors)


def _missing(report: Json) -> str:
    lost = f", so {count_of(report['tests'], 'test')} that ran there had no result" if report["tests"] else ""
    return f"{report['runner']} {report['reason']}{lost}"


def _value(what: str, value: str | None) -> str:
    if value is None:
        return "none"
    if what == "commit":
        return value[:10]
    return one_line(value, 80) or '""'


def changes_markdown(diff: Json) -> str:
    """Return a diff as Markdown that is short enough for a comment on a pull request."""
    blocks = []
    for title, groups in sections(diff).items():
        lines = []
        for group in groups[:_CAUSES]:
            lines.append(f"- {escaped(group.cause)}")
            lines += [f"  - {escaped(detail)}" for detail in group.details(_EXAMPLES)]
        blocks += [f"### {escaped(title)}", "\n".join(lines) + remainder(len(groups), _CAUSES)]
    return document("## hwmatrix: what changed", escaped(headline(diff)), escaped(". ".join(runs(diff))), *blocks)


def changes_summary(diff: Json) -> list[str]:
    """Return the lines that `hwmatrix diff` prints."""
    lines = [headline(diff), *map(printable, runs(diff))]
    for title, groups in sections(diff).items():
        shown = []
        for group in groups[:_CAUSES_IN_A_TERMINAL]:
            shown.append(group.cause)
            shown += [f"    {detail}" for detail in group.details(_EXAMPLES)]
        if len(groups) > _CAUSES_IN_A_TERMINAL:
            shown.append(f"... and {len(groups) - _CAUSES_IN_A_TERMINAL} more ({WHERE_ALL_ARE})")
        lines += section(title, shown, None)
    return lines
