"""A run's results, counted by backend, for the terminal and for Markdown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, NO_BACKEND
from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import count_of, format_size, listed, name_ranks, one_line, printable
from pytest_hwmatrix._report.hardware import describe_machine, troubles
from pytest_hwmatrix._report.layout import LIST_LIMIT, bullets, counts, document, escaped, section, table, warning
from pytest_hwmatrix._report.recorder import FAILURES

PLAIN, SMOKE = "plain tests", "smoke test"
#: We count a test once. pytest also counts a teardown's error and a subtest, and an xfail whose body never ran.
_OTHERWISE = "pytest's extra counts"
_SMALL_LEAK = 1_000_000
_FEW = 5
_ALWAYS = ("passed", "failed", "error", "skipped", "xfailed")
_PLANNED = ("would-run", "error", "skipped")
_IF_ANY = ("xpassed", "not-run", "deselected")
_ORDER = {name: position for position, name in enumerate(BACKENDS)} | {NO_BACKEND: 101, PLAIN: 102, SMOKE: 103}


def row_of(result: Json) -> str:
    return (
        SMOKE if result.get("smoke") else str(result["backend"] or (NO_BACKEND if "requirements" in result else PLAIN))
    )


def row_order(row: str) -> tuple[int, str]:
    return 104 if row == _OTHERWISE else _ORDER.get(row, 100), row


def headings_for(outcomes: Iterable[str]) -> list[str]:
    return ["backend", *("errors" if outcome == "error" else outcome for outcome in outcomes)]


def count_table(
    results: Iterable[Json], evidence: str, totals: Mapping[str, int] | None = None
) -> tuple[list[str], list[list[object]]]:
    """The headings, and a row per backend. They add up to pytest's `totals`."""
    counts = Counter((row_of(result), result["outcome"]) for result in results)
    for outcome, total in (totals or {}).items():
        if extra := total - sum(count for (_, each), count in counts.items() if each == outcome):
            counts[_OTHERWISE, outcome] = extra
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


def _leaks(results: Iterable[Json]) -> list[str]:
    sizes = sorted(
        ((each["leaked_bytes"], each["nodeid"]) for each in results if each.get("leaked_bytes")),
        key=lambda each: -each[0],
    )
    small = [(size, test) for size, test in sizes if size < _SMALL_LEAK]
    if len(small) > 1:
        sizes[-len(small) :] = [(sum(size for size, _ in small), f"{len(small)} tests, each less than 1 MB")]
    return [f"{format_size(size):>9}  {test}" for size, test in sizes]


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
            _commonest(Counter(result["reason"] for result in alike)),
        )
        for place, alike in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    ]


def _commonest(messages: Counter[str]) -> str:
    others = f" (and {count_of(len(messages) - 1, 'other message')})" if len(messages) > 1 else ""
    return one_line(messages.most_common(1)[0][0], 120) + others


class Section(NamedTuple):
    title: str
    lines: list[str]
    #: The terminal shows this many of them, and from this verbosity on all.
    limit: int = LIST_LIMIT
    verbosity: int = 1


def _sections(results: Sequence[Json], evidence: str, aside: Json) -> list[Section]:
    """What the terminal and Markdown both list. `aside` is what the run knows beyond its results."""

    def tests_with(field: str) -> list[Json]:
        return [result for result in results if result.get(field)]

    def by_reason(outcome: str) -> list[str]:
        return [f"{count:>4}  [{row}] {reason}" for row, count, reason in reasons(results, outcome)]

    places = failures_by_place(results)
    # A single failure has just been shown.
    failures = [f"{count:>4}  {place}  {message}" for count, place, message in places]
    unused = [each["nodeid"] for each in results if each.get("touched") is False and each["outcome"] == "passed"]
    shared = [each["nodeid"] for each in tests_with("shared_device")]
    label = " (simulated)" if evidence == "simulated" else ""
    # A plain test has promised no backend.
    strayed = [
        f"{each['nodeid']}: {listed(each['also_used'])}{label}" for each in tests_with("also_used") if each["backend"]
    ]
    bypassed = Counter(
        limit for each in tests_with("limits") if each["outcome"] == "passed" for limit in each["limits"]
    )
    return [
        Section("skipped", by_reason("skipped") if _has_cases(results, evidence) else []),
        Section("errors", by_reason("error") if evidence == "planned" else []),
        Section("failures by line", failures if sum(count for count, _, _ in places) > 1 else []),
        Section(f"passed without using their device ({len(unused)})", unused, _FEW, 2),
        Section(f"also used another backend ({len(strayed)})", strayed, _FEW, 2),
        Section(
            "passed without what the simulation lacks", [f"{count:>4}  {what}" for what, count in bypassed.items()]
        ),
        Section(f"with ranks that share a device ({len(shared)})", shared),
        Section("left device memory behind", _leaks(results)),
        Section(
            "killed the device's context",
            [
                f"{each['nodeid']}; later {each['backend']} tests ran in a fresh process"
                for each in tests_with("context_lost")
            ],
        ),
        Section(
            "allocated on another rank's card, as torch.load does without map_location",
            [f"{each['nodeid']}: {name_ranks(each['ranks'])}" for each in aside.get("on_other_cards", ())],
        ),
        Section("entries that match no test", (aside.get("known") or {}).get("stale", [])),
    ]


def _has_cases(results: Sequence[Json], evidence: str) -> bool:
    return any(
        evidence == "planned" or row_of(each) not in (PLAIN, SMOKE)
        for each in results
        if each["outcome"] != "deselected"
    )


def _remarks(results: Sequence[Json], evidence: str, aside: Json) -> list[str]:
    notes = list(aside.get("notes", ()))
    if evidence == "planned" and any(str(each["reason"]).endswith("which a plan can't judge") for each in results):
        notes.append("a plan can't know that machine's packages, or judge a skipif, so fewer tests may run there.")
    lines = [f"note: {note}" for note in notes]
    if known := aside.get("known"):
        kinds = Counter(result["known"] for result in results if result["known"])
        by_kind = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        tests = f", for {count_of(kinds.total(), 'test')} ({by_kind})" if kinds else ""
        lines.insert(0, f"known failures: {known['used']} of {known['entries']} entries in {known['name']} used{tests}")
    return lines


def terminal_summary(results: Sequence[Json], evidence: str, aside: Json, verbosity: int) -> list[str]:
    """A run without any test of ours has no table."""
    lines = counts(*count_table(results, evidence, aside.get("totals"))) if _has_cases(results, evidence) else []
    for title, entries, limit, needed in _sections(results, evidence, aside):
        lines += section(title, entries, None if verbosity >= needed else limit, f"-{'v' * needed} shows all")
    if evidence == "planned" and verbosity > 0:
        lines += section("would run", [each["nodeid"] for each in results if each["outcome"] == "would-run"], None)
    remarks = [printable(line) for line in _remarks(results, evidence, aside)]
    return lines + ([""] if lines and remarks else []) + remarks


def run_markdown(run: Json) -> str:
    from pytest_hwmatrix._smoke.outcome import SmokeRun, brief

    inventory, results = decode(Inventory, run["inventory"]), run["results"]
    remarks = [word for word in (run["evidence"], run["mode"]) if word not in ("real", "run", "plan")]
    failed = [result for result in results if result["outcome"] in FAILURES]
    aside, evidence = run.get("_aside", {}), run["evidence"]
    return document(
        f"## hwmatrix: {escaped(run['runner'])}" + "".join(f" ({remark})" for remark in remarks),
        escaped(describe_machine(inventory)),
        *map(warning, _run_warnings(run, inventory)),
        table(*count_table(results, evidence, aside.get("totals"))),
        *bullets("Smoke test", [one_line(brief(decode(SmokeRun, smoke)).replace("\n", ";")) for smoke in run["smoke"]]),
        *bullets("Failures", [f"{result['nodeid']}: {result['reason']}" for result in failed]),
        *(
            block
            for title, lines, *_ in _sections(results, evidence, aside)
            for block in bullets(title[0].upper() + title[1:], lines)
        ),
        *map(escaped, _remarks(results, evidence, aside)),
    )


def _run_warnings(run: Json, inventory: Inventory) -> Iterator[str]:
    if not run["complete"]:
        yield f"This report is incomplete: {run['incomplete_reason']}."
    if run["evidence"] != "real":
        yield f"This run is {run['evidence']}, and is no evidence about real hardware."
    for breach in (run["contract"] or {}).get("breaches", ()):
        yield f"--hw-expect is not met: {breach}"
    yield from troubles(inventory)
