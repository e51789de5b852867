"""A fleet's findings as titled lists of plain text, which the terminal, Markdown and HTML all show."""

from collections import Counter
from collections.abc import Iterator

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import count_of, listed

Section = tuple[str, list[str]]
_COUNTED = ("passed", "failed", "error", "skipped", "xfailed", "xpassed", "would-run", "not-run", "deselected")


def headline(fleet: Json) -> str:
    total, never = len(fleet["matrix"]), len(fleet["never_ran"])
    runners = count_of(len(fleet["runners"]), "runner")
    return f"{count_of(total, 'test')}, {runners}: {total - never} ran on real hardware, {never} ran nowhere."


def column_label(column: Json) -> str:
    return (column["backend"] or "no backend") + ("" if column["evidence"] == "real" else f" ({column['evidence']})")


def backend_table(fleet: Json) -> tuple[list[str], list[list[object]]]:
    counts = [
        Counter(cell["outcome"] for cell in cells if cell) for cells in zip(*fleet["matrix"].values(), strict=True)
    ]
    shown = [outcome for outcome in _COUNTED if outcome in _COUNTED[:4] or any(outcome in each for each in counts)]
    gaps = Counter(gap["backend"] for gap in fleet["gaps"])
    rows: list[list[object]] = [
        [column_label(column), *(each[outcome] for outcome in shown), gaps.pop(column_label(column), "")]
        for column, each in zip(fleet["columns"], counts, strict=False)
    ]
    rows += [[backend, *[0] * len(shown), count] for backend, count in gaps.items()]
    headings = ["backend", *("errors" if outcome == "error" else outcome for outcome in shown), "gaps"]
    return (headings, rows) if fleet["gaps"] else (headings[:-1], [row[:-1] for row in rows])


def runner_table(fleet: Json) -> tuple[list[str], list[list[object]]]:
    rows = [
        [runner["name"], runner_state(runner), sum(runner["counts"].values()), runner["hardware"]]
        for runner in fleet["runners"]
    ]
    return ["runner", "evidence", "results", "hardware"], rows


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
    for folder in fleet["unlisted"]:
        yield f"The --collect-only run skipped the folder {folder}, so files that no job collects may be missed."
    for path in fleet["duplicates"]:
        yield f"{path} repeats another report, and was counted once."


def _runners_at(commit: str, fleet: Json) -> list[str]:
    return [runner["name"] for runner in fleet["runners"] if commit in runner["commits"]]


def advice(fleet: Json) -> str | None:
    best = fleet["best_added_runner"]
    if best is None:
        return None
    unlocked = count_of(best["unlocks"], "test")
    return f"One more runner like {best['machine']} would unlock {unlocked}: {best['description']}."


def sections(fleet: Json) -> list[Section]:
    open_never, open_gaps = ([entry for entry in fleet[key] if not entry["allowed"]] for key in ("never_ran", "gaps"))
    allowed = len(fleet["never_ran"]) + len(fleet["gaps"]) - len(open_never) - len(open_gaps)
    found = [
        ("Ran nowhere", [f"{entry['test']}: needs {entry['needs']} ({entry['reason']})" for entry in open_never]),
        *(
            (f"Never ran on {backend}", [gap["test"] for gap in open_gaps if gap["backend"] == backend])
            for backend in dict.fromkeys(gap["backend"] for gap in open_gaps)
        ),
        (
            "Pass on one backend and fail on another",
            [
                f"{each['test']}: passes on {listed(each['passed'])}; fails on {listed(each['failed'])}"
                for each in fleet["divergent"]
            ],
        ),
        (
            "Failures",
            [
                f"{each['test']} on {each['runner']}, {column_label(each)}: {each['reason']}"
                for each in fleet["failures"]
            ],
        ),
        (
            "Passed without using their device",
            [f"{each['test']} on {column_label(each)}" for each in fleet["untouched"]],
        ),
        (
            "No longer needed in the allow file",
            [f"line {entry['line']}: {entry['test']}" for entry in fleet["unneeded_allowances"]],
        ),
    ]
    counted = [(f"{title} ({len(lines)})", lines) for title, lines in found if lines]
    return counted + ([("Allowed", [f"the allow file accepts {allowed} more"])] if allowed else [])
