"""A run's results, counted by backend, for the terminal and for Markdown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_hwmatrix._model.backends import BACKENDS, NO_BACKEND
from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import count_of, format_size, name_ranks, one_line, printable
from pytest_hwmatrix._report.hardware import describe_machine, troubles
from pytest_hwmatrix._report.layout import LIST_LIMIT, bullets, counts, document, escaped, section, table, warning
from pytest_hwmatrix._report.recorder import FAILURES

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


def count_table(results: Iterable[Json], evidence: str) -> tuple[list[str], list[list[object]]]:
    """The headings, and a row per backend."""
    counts = Counter((row_of(result), result["outcome"]) for result in results if not result.get("smoke"))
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
        if result["outcome"] == outcome and not result.get("smoke")
    )
    ordered = sorted(counts.items(), key=lambda entry: (row_order(entry[0][0]), -entry[1], entry[0][1]))
    return [(row, count, reason) for (row, reason), count in ordered]


def leaks(results: Iterable[Json]) -> list[Json]:
    return sorted(
        (result for result in results if result.get("leaked_bytes")), key=lambda result: -result["leaked_bytes"]
    )


def untouched(results: Iterable[Json]) -> list[Json]:
    return [result for result in results if result.get("touched") is False and result["outcome"] == "passed"]


def on_shared_devices(results: Iterable[Json]) -> list[str]:
    return [result["nodeid"] for result in results if result.get("shared_device")]


def other_cards_summary(strays: Mapping[str, Sequence[int]], *, verbose: bool) -> list[str]:
    lines = [f"{nodeid}: {name_ranks(ranks)}" for nodeid, ranks in strays.items()]
    title = "allocated on another rank's card, as torch.load does without map_location"
    return section(title, lines, None if verbose else LIST_LIMIT)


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


def terminal_summary(results: Sequence[Json], evidence: str, *, verbose: bool) -> list[str]:
    """Plain tests have no row, except in a plan. Their skips are listed, as an old `skipif` hides gaps too."""
    planned = evidence == "planned"
    ours = [result for result in results if planned or row_of(result) != PLAIN]
    headings, rows = count_table((result for result in ours if result["outcome"] != "deselected"), evidence)
    limit = None if verbose else LIST_LIMIT
    places = failures_by_place(results)
    # A single failure has just been shown.
    failures = [f"{count:>4}  {place}  {one_line(message, 120)}" for count, place, message in places]
    by_line = section("failures by line", failures, limit) if sum(count for count, _, _ in places) > 1 else []
    if not rows:
        return by_line
    lines = counts(headings, rows)
    titles = {"skipped": "skipped", "error": "errors"} if planned else {"skipped": "skipped"}
    for outcome, title in titles.items():
        grouped = reasons(results, outcome)
        lines += section(title, [f"{count:>4}  [{row}] {reason}" for row, count, reason in grouped], limit)
    if planned and verbose:
        lines += section("would run", [result["nodeid"] for result in ours if result["outcome"] == "would-run"], None)
    unused = [result["nodeid"] for result in untouched(ours)]
    lines += by_line + section(f"passed without using their device ({len(unused)})", unused, limit)
    shared = on_shared_devices(ours)
    lines += section(f"with ranks that share a device ({len(shared)})", shared, limit)
    left = [f"{format_size(result['leaked_bytes']):>9}  {result['nodeid']}" for result in leaks(ours)]
    lines += section("left device memory behind", left, limit)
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
        *section("entries that match no test", known["stale"], None if verbose else LIST_LIMIT),
    ]


def run_markdown(run: Json) -> str:
    from pytest_hwmatrix._smoke.results import SmokeRun, brief

    inventory, results = decode(Inventory, run["inventory"]), run["results"]
    remarks = [word for word in (run["evidence"], run["mode"]) if word not in ("real", "run", "plan")]
    failed = [result for result in results if result["outcome"] in FAILURES]
    skips = reasons(results, "skipped")
    return document(
        f"## hwmatrix: {escaped(run['runner'])}" + "".join(f" ({remark})" for remark in remarks),
        escaped(describe_machine(inventory)),
        *map(warning, _run_warnings(run, inventory)),
        table(*count_table(results, run["evidence"])),
        *bullets("Smoke test", [one_line(brief(decode(SmokeRun, smoke)).replace("\n", ";")) for smoke in run["smoke"]]),
        *bullets("Failures", [f"{result['nodeid']}: {result['reason']}" for result in failed]),
        *(["### Skips", table(["backend", "tests", "reason"], skips)] if skips else []),
        *bullets("Passed without using their device", [result["nodeid"] for result in untouched(results)]),
        *bullets("With ranks that share a device", on_shared_devices(results)),
        *bullets(
            "Left device memory behind",
            [f"{each['nodeid']}: {format_size(each['leaked_bytes'])}" for each in leaks(results)],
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
