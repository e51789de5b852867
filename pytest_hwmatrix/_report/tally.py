"""A run's results, counted by backend. The terminal and Markdown show the same numbers."""

from collections import Counter
from collections.abc import Iterable

from pytest_hwmatrix._model.backends import BACKENDS, NO_BACKEND
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._report.recorder import FAILURES, is_smoke

PLAIN = "plain tests"
_ALWAYS = ("passed", "failed", "error", "skipped", "xfailed")
_PLANNED = ("would-run", "error", "skipped")
_IF_ANY = ("xpassed", "not-run", "deselected")
_ORDER = {name: position for position, name in enumerate(BACKENDS)} | {NO_BACKEND: 101, PLAIN: 102}


def row_of(result: Json) -> str:
    return str(result["backend"] or (NO_BACKEND if "requirements" in result else PLAIN))


def row_order(row: str) -> tuple[int, str]:
    return _ORDER.get(row, 100), row


def headings_for(outcomes: Iterable[str]) -> list[str]:
    return ["backend", *("errors" if outcome == "error" else outcome for outcome in outcomes)]


def table(results: Iterable[Json], evidence: str) -> tuple[list[str], list[list[object]]]:
    """The headings, and a row per backend."""
    counts = Counter((row_of(result), result["outcome"]) for result in results if not is_smoke(result))
    found = {outcome for _, outcome in counts}
    columns = [*(_PLANNED if evidence == "planned" else _ALWAYS), *(outcome for outcome in _IF_ANY if outcome in found)]
    rows = sorted({row for row, _ in counts}, key=row_order)
    label = " (simulated)" if evidence == "simulated" else ""
    return headings_for(columns), [
        [row + label if row in (*BACKENDS, "sim") else row, *(counts[row, column] for column in columns)]
        for row in rows
    ]


def reasons(results: Iterable[Json], outcome: str) -> list[tuple[str, int, str]]:
    """(row, count, reason), by backend and then the commonest first."""
    counts = Counter(
        (row_of(result), result.get("reason") or "no reason given")
        for result in results
        if result["outcome"] == outcome and not is_smoke(result)
    )
    ordered = sorted(counts.items(), key=lambda entry: (row_order(entry[0][0]), -entry[1], entry[0][1]))
    return [(row, count, reason) for (row, reason), count in ordered]


def leaks(results: Iterable[Json]) -> list[Json]:
    return sorted(
        (result for result in results if result.get("leaked_bytes")), key=lambda result: -result["leaked_bytes"]
    )


def untouched(results: Iterable[Json]) -> list[Json]:
    return [result for result in results if result.get("touched") is False and result["outcome"] == "passed"]


def failures_by_place(results: Iterable[Json]) -> list[tuple[int, str, str]]:
    """(count, place and backends, the commonest message), the most failures first."""
    groups: dict[str, list[Json]] = {}
    for result in results:
        if result.get("where") and result["outcome"] in FAILURES:
            groups.setdefault(result["where"], []).append(result)
    return [
        (
            len(alike),
            f"{place} [{', '.join(sorted(set(map(row_of, alike)), key=row_order))}]",
            Counter(result["reason"] for result in alike).most_common(1)[0][0],
        )
        for place, alike in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    ]
