"""Markdown for a CI job's summary, rendered from a report's or a fleet's JSON."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.sizes import format_size
from pytest_hwmatrix._model.words import one_line, printable
from pytest_hwmatrix._report import changes, findings, tally
from pytest_hwmatrix._report.hardware import describe_machine, troubles
from pytest_hwmatrix._report.recorder import FAILURES
from pytest_hwmatrix._smoke.results import SmokeRun
from pytest_hwmatrix._smoke.text import brief

# GitHub refuses a summary of more than 1 MiB.
_LIST_LIMIT = 100
# And a comment of more than 65,536 characters.
_CAUSES, _EXAMPLES = 6, 3
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Also what would become a link, a mention, an emoji or a formula.
_SPECIAL = re.compile(
    r"[&<>\\`*\[\]|~#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<!:):(?=\w+:(?!:))|(?<=www)\.|^[-+]|(?<=^\d)[.)]"
)


def run_markdown(run: Json) -> str:
    inventory, results = decode(Inventory, run["inventory"]), run["results"]
    remarks = [word for word in (run["evidence"], run["mode"]) if word not in ("real", "run", "plan")]
    failed = [result for result in results if result["outcome"] in FAILURES]
    skips = tally.reasons(results, "skipped")
    return _document(
        f"## hwmatrix: {_text(run['runner'])}" + "".join(f" ({remark})" for remark in remarks),
        _text(describe_machine(inventory)),
        *map(_warning, _run_warnings(run, inventory)),
        _table(*tally.table(results, run["evidence"])),
        *_list("Smoke test", [one_line(brief(decode(SmokeRun, smoke)).replace("\n", ";")) for smoke in run["smoke"]]),
        *_list("Failures", [f"{result['nodeid']}: {result['reason']}" for result in failed]),
        *(["### Skips", _table(["backend", "tests", "reason"], skips)] if skips else []),
        *_list("Passed without using their device", [result["nodeid"] for result in tally.untouched(results)]),
        *_list(
            "Left device memory behind",
            [f"{each['nodeid']}: {format_size(each['leaked_bytes'])}" for each in tally.leaks(results)],
        ),
    )


def _run_warnings(run: Json, inventory: Inventory) -> Iterator[str]:
    if not run["complete"]:
        yield f"This report is incomplete: {run['incomplete_reason']}."
    if run["evidence"] != "real":
        yield f"This run is {run['evidence']}, and is no evidence about real hardware."
    for breach in (run["contract"] or {}).get("breaches", ()):
        yield f"--hw-expect is not met: {breach}"
    yield from troubles(inventory)


def fleet_markdown(fleet: Json) -> str:
    return _document(
        "## hwmatrix: the fleet",
        _text(f"{findings.headline(fleet)} {findings.origin(fleet)}"),
        *map(_warning, findings.warnings(fleet)),
        _table(*findings.runner_table(fleet)),
        _table(*findings.backend_table(fleet)),
        _text(findings.advice(fleet) or ""),
        *(block for title, lines in findings.sections(fleet) for block in _list(title, lines)),
    )


def changes_markdown(diff: Json) -> str:
    """Short enough for a comment on a pull request."""
    blocks = []
    for title, groups in changes.sections(diff):
        lines = [
            f"- {_text(group.cause)}" + "".join(f"\n  - {_text(line)}" for line in group.details(_EXAMPLES))
            for group in groups[:_CAUSES]
        ]
        blocks += [f"### {_text(title)}", "\n".join(lines) + _rest(len(groups), _CAUSES)]
    return _document("## hwmatrix: what changed", _text(changes.headline(diff)), *blocks)


def _text(value: object) -> str:
    return _SPECIAL.sub(lambda match: _ENTITIES.get(match[0], "\\" + match[0]), printable(one_line(str(value), 600)))


def _warning(text: str) -> str:
    return f"> **{_text(text)}**"


def _document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(map(_text, cells))} |"

    if not rows:
        return ""
    rule = "|" + "".join("--:|" if isinstance(cell, int) else "---|" for cell in rows[0])
    return "\n".join([line(headings), rule, *map(line, rows[:_LIST_LIMIT])]) + _rest(len(rows))


def _list(title: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    return [f"### {_text(title)}", "\n".join(f"- {_text(line)}" for line in lines[:_LIST_LIMIT]) + _rest(len(lines))]


def _rest(count: int, shown: int = _LIST_LIMIT) -> str:
    return f"\n\nAnd {count - shown} more, in the JSON and HTML reports." if count > shown else ""
