"""The summary at the end of a pytest run."""

from collections.abc import Iterable, Sequence
from typing import Any

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.sizes import format_size
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report import tally

_LIST_LIMIT = 20


def grid(rows: Iterable[Sequence[object]], headings: Sequence[str], *, numbers: bool = False) -> list[str]:
    """With `numbers`, all columns but the first are set to the right."""
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    alignment: Any = ["left", *["right" if numbers else "left"] * (len(headings) - 1)] if cells else None
    text = tabulate(cells, list(map(printable, headings)), disable_numparse=True, colalign=alignment)
    return [line.rstrip() for line in text.splitlines()]


def section(title: str, lines: Sequence[str], limit: int | None = _LIST_LIMIT, more: str = "-v shows all") -> list[str]:
    if not lines:
        return []
    rest = [f"  ... and {len(lines) - limit} more ({more})"] if limit is not None and len(lines) > limit else []
    return ["", f"{title}:", *(f"  {printable(line)}" for line in lines[:limit]), *rest]


def summary(results: Sequence[Json], evidence: str, *, verbose: bool) -> list[str]:
    """Plain tests are pytest's own to report, except in a plan, where it runs nothing."""
    planned = evidence == "planned"
    ours = [result for result in results if planned or tally.row_of(result) != tally.PLAIN]
    headings, rows = tally.table((result for result in ours if result["outcome"] != "deselected"), evidence)
    if not rows:
        return []
    limit = None if verbose else _LIST_LIMIT
    lines = grid(rows, headings, numbers=True)
    for title, outcome in (("skipped", "skipped"), ("errors", "error"))[: 1 + planned]:
        grouped = tally.reasons(ours, [outcome])
        lines += section(title, [f"{count:>4}  [{row}] {reason}" for row, count, reason in grouped], limit)
    if planned and verbose:
        lines += section("would run", [result["nodeid"] for result in ours if result["outcome"] == "would-run"], None)
    leaks = [f"{format_size(result['leaked_bytes']):>9}  {result['nodeid']}" for result in tally.leaks(ours)]
    lines += section("left device memory behind", leaks, limit)
    lost = [
        f"{result['nodeid']}; later {result['backend']} tests ran in a fresh process"
        for result in ours
        if result.get("context_lost")
    ]
    return lines + section("killed the device's context", lost, limit)
