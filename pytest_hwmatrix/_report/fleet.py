"""What a merged matrix means: tests that ran nowhere, gaps, failures, and the runner worth adding."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs, describe
from pytest_hwmatrix._report.allow import AllowList
from pytest_hwmatrix._report.hardware import describe_machine, troubles
from pytest_hwmatrix._report.merge import Merged, Runner, WorstResult
from pytest_hwmatrix._report.recorder import OUTCOMES, SEVERITY
from pytest_hwmatrix._report.tally import row_order
from pytest_hwmatrix._select.machines import shipped_machines
from pytest_hwmatrix._select.verdict import judge

SCHEMA = 1
_FAILED, _PASSED, _SKIPPED = SEVERITY["error"], SEVERITY["passed"], SEVERITY["skipped"]


def build_fleet(
    merged: Merged,
    *,
    require_runners: Sequence[str] = (),
    require_backends: Sequence[str] = (),
    allow: AllowList | None = None,
) -> Json:
    allow = allow or AllowList()
    keys = sorted(
        merged.columns, key=lambda key: (key[1] != "real", key[1], key[0] is not None, row_order(key[0] or ""))
    )
    keys = [key for key in keys if merged.columns[key].cells]
    columns = [merged.columns[key] for key in keys]
    tests = _tests(merged)
    allow.resolve(tests)
    real = {backend: merged.columns[backend, evidence] for backend, evidence in keys if evidence == "real"}
    ran = set().union(*(column.ran for column in real.values()))
    cells_of = {test: [column.cells.get(test) for column in columns] for test in tests}
    never_ran = [
        {"test": test, "needs": _needs_text(merged.needs.get(test), cells_of[test]), "reason": _why_not(cells_of[test])}
        for test in tests
        if test not in ran
    ]
    gaps: list[Json] = [
        {"test": test, "backend": backend}
        for backend in require_backends
        for test in tests
        if (backend not in real or test not in real[backend].ran) and _could_run(merged, test, backend)
    ]
    for entry in (*never_ran, *gaps):
        entry["allowed"] = allow.accepts(entry["test"], entry.get("backend"))
    failures = _failures(merged, keys)
    present = {runner.name for runner in merged.runners if runner.ran_tests}
    return {
        "schema": SCHEMA,
        "evidence": min((runner.evidence for runner in merged.runners), key=("real", "simulated", "planned").index),
        "runners": [_describe_runner(runner) for runner in merged.runners],
        "missing_runners": [name for name in require_runners if name not in present],
        "commits": sorted(
            {heading.commit for runner in merged.runners for heading in runner.headings if heading.commit}
        ),
        "duplicates": list(map(str, merged.duplicates)),
        "never_ran": never_ran,
        "gaps": gaps,
        "failures": failures,
        "divergent": _divergent(merged, failures),
        "untouched": [
            {"test": test, "backend": backend, "evidence": evidence}
            for backend, evidence in keys
            for test, touched in sorted(merged.columns[backend, evidence].touched.items())
            if not touched
        ],
        "best_added_runner": _best_added_runner(merged, never_ran, gaps),
        "required_backends": list(require_backends),
        "unlisted": sorted(name for name in merged.unlisted - set(cells_of) if not name.endswith(".py")),
        "unneeded_allowances": allow.unneeded(require_backends),
        "columns": [{"backend": backend, "evidence": evidence} for backend, evidence in keys],
        "matrix": {test: [cell and _cell_json(cell, merged) for cell in cells] for test, cells in cells_of.items()},
    }


def problems(fleet: Json, *, strict: bool) -> list[str]:
    """Why the merge fails; empty if it doesn't."""
    counts = {
        "required runners without a report of a real run": len(fleet["missing_runners"]),
        "gaps": sum(not gap["allowed"] for gap in fleet["gaps"]),
    }
    if strict:
        counts |= {
            "tests that ran nowhere": sum(not entry["allowed"] for entry in fleet["never_ran"]),
            "fleets without a single test": int(not fleet["matrix"]),
            "failures": len(fleet["failures"]),
            "runners with an incomplete report": sum(not runner["complete"] for runner in fleet["runners"]),
            "runners that broke their contract": sum(bool(runner["breaches"]) for runner in fleet["runners"]),
        }
    return [f"{what}: {count}" for what, count in counts.items() if count]


def _tests(merged: Merged) -> list[str]:
    """A module that one runner skipped whole gives way to its tests, if another runner lists them."""
    tests = set().union(*(column.cells for column in merged.columns.values()))
    if merged.collectors:
        parents = {test.partition("[")[0].rpartition("::")[0] for test in tests}
        tests -= merged.collectors & {
            parent[: boundary.start()] for parent in parents for boundary in re.finditer(r"::|/|$", parent)
        }
    return sorted(tests)


def _cell_json(cell: WorstResult, merged: Merged) -> Json:
    return {"outcome": OUTCOMES[cell[0]], "runner": merged.runners[cell[1]].name, "reason": cell[2]}


def _why_not(cells: Iterable[WorstResult | None]) -> str:
    severity, _, reason, _ = max(filter(None, cells), key=lambda cell: (cell[0], cell[3] == "insufficient"))
    if severity in (_SKIPPED, _FAILED) or (OUTCOMES[severity] == "failed" and reason):
        return f"{OUTCOMES[severity]}: {reason or 'no reason given'}"
    return {
        "deselected": "deselected on every runner",
        "not-run": "collected, but no runner ran it",
        "would-run": "it would run on a planned machine",
    }.get(OUTCOMES[severity], "it ran only in a simulation")


_describe = functools.cache(describe)


def _needs_text(needs: Needs | None, cells: Iterable[WorstResult | None]) -> str:
    if needs is not None:
        return _describe(needs)
    reasons = [cell[2] for cell in cells if cell and cell[2] and cell[0] == _SKIPPED]
    stated = [reason.removeprefix("needs ").partition("; ")[0] for reason in reasons if reason.startswith("needs ")]
    return next(iter(stated), f"unknown ({reasons[0]})" if reasons else "no particular hardware")


def _could_run(merged: Merged, test: str, backend: str) -> bool:
    needs = merged.needs.get(test)
    if needs is not None:
        return _is_possible_on(needs, backend)
    cells = (column.cells.get(test) for (name, _), column in merged.columns.items() if name == backend)
    return any(cell and cell[3] != "excluded" for cell in cells)


@functools.cache
def _is_possible_on(needs: Needs, backend: str) -> bool:
    """On some machine with that backend, however large."""
    if not needs.allows(backend) or needs.skip_reason(backend) is not None:
        return False
    if backend == "cpu":
        return True
    lacks_collectives = backend in BACKENDS and BACKENDS[backend].collective is None
    single_device = backend in BACKENDS and not BACKENDS[backend].indexed
    return not (
        (needs.world_size is not None and lacks_collectives)
        or (needs.device_count > 1 and single_device)
        or (needs.max_gpus is not None and needs.max_gpus < needs.device_count)
        or any(name not in ("torch", *spec_of(backend).versions) for name, _ in needs.versions)
    )


def _failures(merged: Merged, keys: list[tuple[str | None, str]]) -> list[Json]:
    found = [
        {"test": test, "backend": backend, "evidence": evidence, **_cell_json(cell, merged)}
        for backend, evidence in keys
        for test, cell in merged.columns[backend, evidence].cells.items()
        if cell[0] >= _FAILED and evidence != "planned"
    ]
    found += [
        {"test": test, "backend": None, "evidence": "real", "outcome": "failed", "runner": runner, "reason": reason}
        for test, runner, reason in merged.smoke_failures
    ]
    return sorted(found, key=lambda failure: str(failure["test"]))


def _divergent(merged: Merged, failures: list[Json]) -> list[Json]:
    failed_on: dict[str, list[str]] = {}
    for failure in failures:
        if failure["backend"] and failure["evidence"] == "real":
            failed_on.setdefault(failure["test"], []).append(failure["backend"])
    real = [
        (backend, column) for (backend, evidence), column in merged.columns.items() if backend and evidence == "real"
    ]
    entries = [
        {
            "test": test,
            "passed": [backend for backend, column in real if column.cells.get(test, (None,))[0] == _PASSED],
            "failed": backends,
        }
        for test, backends in failed_on.items()
    ]
    return [entry for entry in entries if entry["passed"]]


def _describe_runner(runner: Runner) -> Json:
    inventories = [heading.inventory for heading in runner.headings if heading.inventory]
    incomplete = [heading.incomplete_reason or "no reason given" for heading in runner.headings if not heading.complete]
    return {
        "name": runner.name,
        "evidence": runner.evidence,
        "modes": sorted({heading.mode for heading in runner.headings}),
        "reports": len(runner.headings),
        "complete": not incomplete,
        "incomplete_reason": next(iter(incomplete), None),
        "commits": sorted({heading.commit for heading in runner.headings if heading.commit}),
        "hardware": " / ".join(dict.fromkeys(map(describe_machine, inventories))) or "unknown",
        "troubles": list(dict.fromkeys(line for inventory in inventories for line in troubles(inventory))),
        "breaches": [line for heading in runner.headings if heading.contract for line in heading.contract.breaches],
        "counts": {outcome: count for outcome, count in zip(OUTCOMES, runner.counts, strict=True) if count},
    }


def _best_added_runner(merged: Merged, never_ran: list[Json], gaps: list[Json]) -> Json | None:
    """Among the shipped machines and the plans that were merged. A tie goes to the smaller machine."""
    fleet = [
        heading.inventory
        for runner in merged.runners
        for heading in runner.headings
        if heading.inventory and runner.ran_tests
    ]
    lacking: dict[str, set[str | None]] = {}
    for entry in (*never_ran, *gaps):
        cells = [cell for column in merged.columns.values() if (cell := column.cells.get(entry["test"]))]
        # No hardware helps a test that its own skip mark keeps from running.
        if entry["test"] in merged.needs and not all(cell[3] == "other" for cell in cells):
            lacking.setdefault(entry["test"], set()).add(entry.get("backend"))
    wishes = Counter((merged.needs[test], frozenset(backends)) for test, backends in lacking.items())

    def runs_on(needs: Needs, backend: str | None, machine: Inventory) -> bool:
        return any(judge(needs, name, machine).devices for name in ([backend] if backend else machine.present()))

    # A test that a present runner could run lacks a job, not hardware.
    unmet = {
        (needs, backends): [backend for backend in backends if not any(runs_on(needs, backend, each) for each in fleet)]
        for needs, backends in wishes
    }
    candidates = dict(shipped_machines())
    for runner in merged.runners:
        if runner.evidence == "planned" and (inventory := runner.headings[0].inventory):
            candidates[runner.name] = inventory
    scores = {
        name: sum(
            count for wish, count in wishes.items() if any(runs_on(wish[0], each, machine) for each in unmet[wish])
        )
        for name, machine in candidates.items()
    }
    best = min(candidates, key=lambda name: (-scores[name], _size(candidates[name])))
    if not scores[best]:
        return None
    return {
        "machine": best,
        "description": describe_machine(candidates[best]).rpartition("; ")[0],
        "unlocks": scores[best],
    }


def _size(machine: Inventory) -> tuple[int, int]:
    devices = [device for name, backend in machine.backends.items() if name != "cpu" for device in backend.devices]
    return len(devices), sum(device.memory_bytes or 0 for device in devices)
