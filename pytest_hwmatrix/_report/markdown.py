"""A run's report as Markdown, for a CI job's summary."""

from collections.abc import Iterator

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._report.hardware import describe_machine, troubles
from pytest_hwmatrix._report.layout import bullets, document, escaped, markdown_table, warning
from pytest_hwmatrix._report.recorder import FAILURES
from pytest_hwmatrix._report.summary import count_table, remarks, sections
from pytest_hwmatrix._smoke.outcome import SmokeRun, brief


def run_markdown(run: Json) -> str:
    """Return the whole document: what the terminal's summary has, with the machine and every failure."""
    inventory = decode(Inventory, run["inventory"])
    results = run["results"]
    evidence = run["evidence"]
    extras = run.get("_summary_extras", {})
    smoke_runs = [decode(SmokeRun, smoke_run) for smoke_run in run["smoke"]]
    failures = [result for result in results if result["outcome"] in FAILURES]

    blocks = [_title(run), escaped(describe_machine(inventory))]
    blocks += map(warning, _warnings(run, inventory))
    blocks.append(markdown_table(count_table(results, evidence, extras.get("totals"))))
    blocks += bullets("Smoke test", [one_line(brief(smoke_run).replace("\n", ";")) for smoke_run in smoke_runs])
    blocks += bullets("Failures", [f"{failure['nodeid']}: {failure['reason']}" for failure in failures])
    for section in sections(results, evidence, extras):
        blocks += bullets(section.title[0].upper() + section.title[1:], section.lines)
    blocks += map(escaped, remarks(results, evidence, extras))
    return document(*blocks)


def _title(run: Json) -> str:
    """Name the runner, and say what sets this run apart from a real one."""
    labels = [f" ({word})" for word in (run["evidence"], run["mode"]) if word not in ("real", "run", "plan")]
    return f"## hwmatrix: {escaped(run['runner'])}" + "".join(labels)


def _warnings(run: Json, inventory: Inventory) -> Iterator[str]:
    if not run["complete"]:
        yield f"This report is incomplete: {run['incomplete_reason']}."
    if run["evidence"] != "real":
        yield f"This run is {run['evidence']}, and is no evidence about real hardware."
    for breach in (run["contract"] or {}).get("breaches", ()):
        yield f"--hw-expect is not met: {breach}"
    yield from troubles(inventory)
