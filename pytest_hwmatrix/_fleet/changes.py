"""A diff as titled groups of plain text, which the terminal, Markdown and HTML all show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_hwmatrix._fleet.findings import column_label, period, some_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import count_of, one_line, printable
from pytest_hwmatrix._report.layout import WHERE_ALL_ARE, document, escaped, remainder, section

# And a comment of more than 65,536 characters.
_CAUSES, _EXAMPLES = 6, 3
_CAUSES_IN_A_TERMINAL = 15
#: A new image changes hundreds of packages.
_CHANGES = 20


class CauseGroup(NamedTuple):
    cause: str
    tests: Sequence[str] = ()
    #: What has changed on the runners of these tests.
    suspects: Sequence[str] = ()
    #: If they have several.
    errors: Sequence[str] = ()

    def details(self, examples: int) -> list[str]:
        tests = [some_of(self.tests, examples)] if self.tests else []
        return [*(self.errors[: 2 * examples] or tests), *self.suspects[:examples]]


def headline(diff: Json) -> str:
    counts = {
        "newly failing": len(diff["newly_failing"]),
        "stopped running": len(diff["stopped_running"]),
        "without a report": sum(report["tests"] for report in diff["missing_reports"]),
        "fixed": len(diff["fixed"]),
        "removed": len(diff["removed"]),
        "known": diff["known"],
    }
    found = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    is_partial = any(report["side"] == "new" for report in diff["missing_reports"])
    return f"Tests: {found}." if found else f"No test {'that could be compared ' * is_partial}has changed."


def runs(diff: Json) -> list[str]:
    """Which runs are compared."""
    return [
        f"{side}: {', '.join(filter(None, [some_of(run['runners']), period(run['dates'])]))}"
        for side, run in diff["_runs"].items()
    ]


def sections(diff: Json) -> list[tuple[str, list[CauseGroup]]]:
    alike = _runners_by_changes(diff["environment"])

    def by_cause(entries: list[Json], cause_of: Callable[[Json], str]) -> list[CauseGroup]:
        groups: dict[tuple[str, str], list[Json]] = {}
        for entry in entries:
            groups.setdefault((column_label(entry), entry.get("where") or cause_of(entry)), []).append(entry)
        return [
            _group(column, members, cause_of, alike)
            for (column, _), members in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]

    removed = [each["test"] for each in diff["removed"]]
    found = {
        "Newly failing": by_cause(
            diff["newly_failing"], lambda each: ": ".join(filter(None, [each["where"], _gist(each["message"])]))
        ),
        "Stopped running": by_cause(diff["stopped_running"], lambda each: each["reason"]),
        "Reports": [CauseGroup(_missing(report)) for report in diff["missing_reports"]],
        "Changed on the runners": [CauseGroup(f"{some_of(runners)}: {changes}") for changes, runners in alike.items()],
        "Fixed": by_cause(diff["fixed"], lambda each: ""),
        "Removed": [CauseGroup(count_of(len(removed), "test"), removed)] if removed else [],
    }
    return [(title, groups) for title, groups in found.items() if groups]


def _gist(message: str) -> str:
    """Without pytest's explanation of an assert, whose values and addresses differ from test to test."""
    return message.partition(" + where ")[0]


def _runners_by_changes(environment: list[Json]) -> dict[str, list[str]]:
    """One commit, or one upgrade, is often the news of every runner."""
    changed: dict[str, list[str]] = {}
    for change in environment:
        old, new = (_value(change["what"], change[side]) for side in ("old", "new"))
        changed.setdefault(change["runner"], []).append(f"{change['what']} {old} -> {new}")
    alike: dict[str, list[str]] = {}
    for runner, changes in changed.items():
        rest = f"; and {len(changes) - _CHANGES} more, in the JSON report" if len(changes) > _CHANGES else ""
        alike.setdefault("; ".join(changes[:_CHANGES]) + rest, []).append(runner)
    return alike


def _group(
    column: str, members: list[Json], cause_of: Callable[[Json], str], alike: dict[str, list[str]]
) -> CauseGroup:
    cause, errors, by_error = cause_of(members[0]), [], dict[str, list[str]]()
    for member in members:
        by_error.setdefault(_gist(member.get("message", "")), []).append(member["test"])
    if len(by_error) > 1:
        cause = f"{members[0]['where']}: {len(by_error)} different errors"
        errors = [f"{some_of(tests)}: {one_line(error, 200)}" for error, tests in by_error.items()]
    runners = sorted({runner for member in members for runner in member.get("runners", ())})
    place = f"{count_of(len(members), 'test')} on {column}" + (f" ({some_of(runners)})" if runners else "")
    suspects = [
        f"changed on {some_of(own)}: {changes}"
        for changes, names in alike.items()
        if (own := [name for name in names if name in runners])
    ]
    return CauseGroup(
        f"{place}: {one_line(cause, 300)}" if cause else place, [member["test"] for member in members], suspects, errors
    )


def _missing(report: Json) -> str:
    lost = f", so {count_of(report['tests'], 'test')} that ran there had no result" if report["tests"] else ""
    return f"{report['runner']} {report['reason']}{lost}"


def _value(what: str, value: str | None) -> str:
    if value is None:
        return "none"
    return value[:10] if what == "commit" else one_line(value, 80) or '""'


def changes_markdown(diff: Json) -> str:
    """Short enough for a comment on a pull request."""
    blocks = []
    for title, groups in sections(diff):
        lines = [
            f"- {escaped(group.cause)}" + "".join(f"\n  - {escaped(line)}" for line in group.details(_EXAMPLES))
            for group in groups[:_CAUSES]
        ]
        blocks += [f"### {escaped(title)}", "\n".join(lines) + remainder(len(groups), _CAUSES)]
    return document("## hwmatrix: what changed", escaped(headline(diff)), escaped(". ".join(runs(diff))), *blocks)


def changes_summary(diff: Json) -> list[str]:
    lines = [headline(diff), *map(printable, runs(diff))]
    for title, groups in sections(diff):
        shown = [
            line
            for group in groups[:_CAUSES_IN_A_TERMINAL]
            for line in (group.cause, *(f"    {each}" for each in group.details(_EXAMPLES)))
        ]
        if len(groups) > _CAUSES_IN_A_TERMINAL:
            shown.append(f"... and {len(groups) - _CAUSES_IN_A_TERMINAL} more ({WHERE_ALL_ARE})")
        lines += section(title, shown, None)
    return lines
