"""Tables and lists for a terminal, and the summary at the end of a pytest run."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.sizes import format_size
from pytest_hwmatrix._model.words import count_of, one_line, printable
from pytest_hwmatrix._report import tally

_LIST_LIMIT = 20


def _inert(line: str) -> str:
    """CI systems obey a line that starts with `::`, and `##[` anywhere."""
    return re.sub(r"^(\s*)::", r"\1\\::", line).replace("##[", "##\\[").replace("##vso[", "##vso\\[")


def grid(rows: Iterable[Sequence[object]], headings: Sequence[str]) -> list[str]:
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    return [_inert(line.rstrip()) for line in tabulate(cells, headings, disable_numparse=True).splitlines()]


def counts(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A label and numbers in each row. Importing tabulate for this would be a third of a warm run's overhead."""
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [_inert("  ".join([label.ljust(first), *map(str.rjust, numbers, widths)])) for label, *numbers in cells]


def section(title: str, lines: Sequence[str], limit: int | None = _LIST_LIMIT, more: str = "-v shows all") -> list[str]:
    if not lines:
        return []
    rest = [f"  ... and {len(lines) - limit} more ({more})"] if limit is not None and len(lines) > limit else []
    return ["", _inert(printable(f"{title}:")), *(_inert(f"  {printable(line)}") for line in lines[:limit]), *rest]


def summary(results: Sequence[Json], evidence: str, *, verbose: bool) -> list[str]:
    """Plain tests have no row, except in a plan. Their skips are listed, as an old `skipif` hides gaps too."""
    planned = evidence == "planned"
    ours = [result for result in results if planned or tally.row_of(result) != tally.PLAIN]
    headings, rows = tally.table((result for result in ours if result["outcome"] != "deselected"), evidence)
    limit = None if verbose else _LIST_LIMIT
    places = tally.failures_by_place(results)
    # A single failure has just been shown.
    failures = [f"{count:>4}  {place}  {one_line(message, 120)}" for count, place, message in places]
    by_line = section("failures by line", failures, limit) if sum(count for count, _, _ in places) > 1 else []
    if not rows:
        return by_line
    lines = counts(headings, rows)
    titles = {"skipped": "skipped", "error": "errors"} if planned else {"skipped": "skipped"}
    for outcome, title in titles.items():
        grouped = tally.reasons(results, outcome)
        lines += section(title, [f"{count:>4}  [{row}] {reason}" for row, count, reason in grouped], limit)
    if planned and verbose:
        lines += section("would run", [result["nodeid"] for result in ours if result["outcome"] == "would-run"], None)
    unused = [result["nodeid"] for result in tally.untouched(ours)]
    lines += by_line + section(f"passed without using their device ({len(unused)})", unused, limit)
    leaks = [f"{format_size(result['leaked_bytes']):>9}  {result['nodeid']}" for result in tally.leaks(ours)]
    lines += section("left device memory behind", leaks, limit)
    lost = [
        f"{result['nodeid']}; later {result['backend']} tests ran in a fresh process"
        for result in ours
        if result.get("context_lost")
    ]
    return lines + section("killed the device's context", lost, limit)


def known_summary(known: Json, results: Sequence[Json], *, verbose: bool) -> list[str]:
    kinds = Counter(result["known"] for result in results if result["known"])
    tests = f", for {count_of(kinds.total(), 'test')} ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})"
    used = f"{known['used']} of {known['entries']} entries in {known['name']} used"
    return [
        "",
        printable(f"known failures: {used}{tests if kinds else ''}"),
        *section("entries that match no test", known["stale"], None if verbose else _LIST_LIMIT),
    ]
