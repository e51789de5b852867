"""What a merged matrix means: tests that ran nowhere, gaps, failures, and tests that diverge."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_hwmatrix._fleet.allow import AllowList
from pytest_hwmatrix._fleet.merge import PASSED, SKIPPED, Cell, Column, ColumnKey, Lane, Merged, Runner
from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs, describe
from pytest_hwmatrix._report.hardware import describe_machine, troubles
from pytest_hwmatrix._report.recorder import OUTCOMES
from pytest_hwmatrix._report.summary import row_order
from pytest_hwmatrix._select.machines import shipped_machines
from pytest_hwmatrix._select.verdict import judge

SCHEMA = 1


def build_fleet(
    merged: Merged,
    *,
    require_runners: Sequence[str] = (),
    require_backends: Sequence[str] = (),
    allow: AllowList | None = None,
) -> Json:
    allow = allow or AllowList()
    columns = {key: merged.columns[key] for key in sorted(merged.columns, key=_column_order)}
    tests = _tests(merged)
    allow.resolve(tests, merged.scopes)
    real = {backend: column for (backend, evidence), column in columns.items() if evidence == "real"}
    ran = set().union(*(column.ran for column in real.values()))
    cells_of = {test: [column.cells.get(test) for column in columns.values()] for test in tests}
    never_ran = [
        {"test": test, "needs": _needs_text(merged.needs.get(test), cells_of[test]), "reason": _why_not(cells_of[test])}
        for test in tests
        if test not in ran
    ]
    gaps: list[Json] = [
        {"test": test, "backend": backend, "reason": _why_not_on(merged, test, backend)}
        for backend in require_backends
        for test in tests
        if (backend not in real or test not in real[backend].ran) and _could_run(merged, test, backend)
    ]
    for entry in (*never_ran, *gaps):
        entry["allowed"] = allow.accepts(entry["test"], entry.get("backend"))
    failures = _failures(merged, columns)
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
            for (backend, evidence), column in columns.items()
            for test in sorted(test for test, (entry, _) in column.cells.items() if entry.is_idle_pass)
        ],
        "also_used": [
            {"test": test, "backend": backend, "evidence": evidence, "used": sorted(used)}
            for (backend, evidence), column in columns.items()
            if backend is not None
            for test, used in sorted(_also_used(column).items())
        ],
        "only_shared": [
            {"test": test, "backend": backend} for backend, column in real.items() for test in _only_shared(column)
        ],
        "best_added_runner": best_added_runner(merged, never_ran, gaps),
        "required_backends": list(require_backends),
        "unlisted": sorted(name for name in merged.unlisted - set(cells_of) if not name.endswith(".py")),
        "unneeded_allowances": allow.unneeded(require_backends),
        "columns": [{"backend": backend, "evidence": evidence} for backend, evidence in columns],
        "_unplaced": merged.unplaced,
        "matrix": {test: [cell and _cell_json(cell) for cell in cells] for test, cells in cells_of.items()},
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


def _column_order(key: ColumnKey) -> tuple[bool, str, bool, tuple[int, str]]:
    """Real evidence first, and within each kind the tests without a backend."""
    backend, evidence = key
    return evidence != "real", evidence, backend is not None, row_order(backend or "")


def _tests(merged: Merged) -> list[str]:
    """A module that one runner skipped whole gives way to its tests, if another runner lists them."""
    tests = set().union(*(column.cells for column in merged.columns.values()))
    if merged.collectors:
        parents = {test.partition("[")[0].rpartition("::")[0] for test in tests}
        tests -= merged.collectors & {
            parent[: boundary.start()] for parent in parents for boundary in re.finditer(r"::|/|$", parent)
        }
    return sorted(tests)


def _cell_json(cell: Cell) -> Json:
    entry, lane = cell
    return {"outcome": entry.outcome, "runner": lane.runner.name, "reason": entry.reason, **entry.sharing}


def _also_used(column: Column) -> dict[str, set[str]]:
    """Gather, by test, the other accelerators that it has used on any runner."""
    used: dict[str, set[str]] = {}
    for lane in column.lanes:
        for test, backends in lane.also_used.items():
            used.setdefault(test, set()).update(backends)
    return used


def _only_shared(column: Column) -> list[str]:
    shared = {test for lane in column.lanes for test, entry in lane.entries.items() if entry.is_shared}
    return [
        test
        for test in sorted(shared & column.ran)
        if all(lane.entries[test].is_shared for lane in column.lanes if lane.has_run(test))
    ]


def _why_not(cells: Iterable[Cell | None]) -> str:
    def weight(cell: Cell) -> tuple[bool, bool, int, bool]:
        """A test's own skip comes before a plan's guess, and before what a simulation has done."""
        entry, lane = cell
        is_own_skip = entry.category == "other" and not lane.runner.is_plan
        is_real = lane.runner.evidence == "real" and entry.severity >= SKIPPED
        is_telling = is_own_skip or entry.severity >= PASSED
        return is_real and is_telling, is_telling, entry.severity, entry.category == "insufficient"

    best = max(filter(None, cells), key=weight, default=None)
    if best is None:
        return "no runner has a case for it"
    entry = best[0]
    if entry.outcome in ("skipped", "error") or (entry.has_failed and entry.reason):
        return f"{entry.outcome}: {entry.reason or 'no reason given'}"
    return {
        "deselected": "deselected on every runner",
        "not-run": "collected, but no runner ran it",
        "would-run": ", ".join(filter(None, ["it would run on a planned machine", entry.reason])),
    }.get(entry.outcome, "it ran only in a simulation")


def _why_not_on(merged: Merged, test: str, backend: str) -> str:
    """A plan or a simulation has a say only where no real runner has a case."""
    columns = (merged.columns.get((backend, evidence)) for evidence in ("real", "simulated", "planned"))
    return _why_not([next((column.cells[test] for column in columns if column and test in column.cells), None)])


_describe = functools.cache(describe)


def _needs_text(needs: Needs | None, cells: Iterable[Cell | None]) -> str:
    reasons = [entry.reason for entry, _ in filter(None, cells) if entry.reason and entry.severity == SKIPPED]
    if needs is not None and (needs != Needs() or not reasons):
        return _describe(needs)
    stated = [reason.removeprefix("needs ").partition("; ")[0] for reason in reasons if reason.startswith("needs ")]
    return next(iter(stated), f"unknown ({reasons[0]})" if reasons else "no particular hardware")


def _could_run(merged: Merged, test: str, backend: str) -> bool:
    needs = merged.needs.get(test)
    if needs is not None:
        return _is_possible_on(needs, backend)
    cells = (column.cells.get(test) for (name, _), column in merged.columns.items() if name == backend)
    return any(cell and cell[0].category != "excluded" for cell in cells)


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


def _failures(merged: Merged, columns: dict[ColumnKey, Column]) -> list[Json]:
    found = [
        {
            "test": test,
            "backend": backend,
            "evidence": evidence,
            **_cell_json(cell),
            "runners": list(dict.fromkeys(lane.runner.name for lane in column.lanes if test in lane.nodeids)),
            "where": cell[0].where,
        }
        for (backend, evidence), column in columns.items()
        for test, cell in column.cells.items()
        if cell[0].has_failed and evidence != "planned"
    ]
    found += [
        {
            "test": test,
            "backend": None,
            "evidence": runner.evidence,
            "outcome": "failed",
            "reason": reason,
            "where": None,
            "runner": runner.name,
            "runners": [runner.name],
        }
        for test, runner, reason in merged.smoke_failures
    ]
    return sorted(found, key=lambda failure: str(failure["test"]))


def _divergent(merged: Merged, failures: list[Json]) -> list[Json]:
    """Between backends, and between the runners or architectures of one."""
    real, found = [lane for lane in merged.lanes if lane.runner.evidence == "real"], []
    for test in dict.fromkeys(failure["test"] for failure in failures):
        passed = [lane for lane in real if test in lane.entries and lane.entries[test].severity == PASSED]
        failed = [lane for lane in real if test in lane.nodeids]
        if passed and failed:
            found.append({"test": test, **_side("passed", passed), **_side("failed", failed)})
    return found


def _side(name: str, lanes: list[Lane]) -> Json:
    return {
        name: list(dict.fromkeys(lane.backend or "no backend" for lane in lanes)),
        f"{name}_on": [{"runner": lane.runner.name, "backend": lane.backend, "arch": lane.arch} for lane in lanes],
    }


def _describe_runner(runner: Runner) -> Json:
    inventories = [heading.inventory for heading in runner.headings if heading.inventory]
    return {
        "name": runner.name,
        "evidence": runner.evidence,
        "modes": sorted({heading.mode for heading in runner.headings}),
        "reports": len(runner.headings),
        "complete": runner.incomplete_reason is None,
        "incomplete_reason": runner.incomplete_reason,
        "dates": sorted({heading.created for heading in runner.headings if heading.created}),
        "commits": sorted({heading.commit for heading in runner.headings if heading.commit}),
        "hardware": " / ".join(dict.fromkeys(map(describe_machine, inventories))) or "unknown",
        "troubles": list(dict.fromkeys(line for inventory in inventories for line in troubles(inventory))),
        "breaches": [line for heading in runner.headings if heading.contract for line in heading.contract.breaches],
        "counts": {outcome: count for outcome, count in zip(OUTCOMES, runner.counts, strict=True) if count},
    }


def best_added_runner(merged: Merged, never_ran: list[Json], gaps: list[Json]) -> Json | None:
    """Among the shipped machines and the plans that were merged. A tie goes to a plan, then to the smaller."""
    fleet = [
        heading.inventory
        for runner in merged.runners
        for heading in runner.headings
        if heading.inventory and runner.ran_tests
    ]
    wishes = _wishes(merged, [*never_ran, *gaps])
    # A test that a present runner could run lacks a job, not hardware.
    unmet = {
        (needs, backends): [
            backend for backend in backends if not any(_runs_on(needs, backend, each) for each in fleet)
        ]
        for needs, backends in wishes
    }
    plans = {
        runner.name: inventory
        for runner in merged.runners
        if runner.is_plan and (inventory := runner.headings[0].inventory)
    }
    candidates = {**shipped_machines(), **plans}
    scores = {
        name: sum(
            count
            for (needs, backends), count in wishes.items()
            if any(_runs_on(needs, backend, machine) for backend in unmet[needs, backends])
        )
        for name, machine in candidates.items()
    }
    best = min(candidates, key=lambda name: (-scores[name], name not in plans, _size(candidates[name])))
    if not scores[best]:
        return None
    return {
        "machine": best,
        "description": describe_machine(candidates[best]).rpartition("; ")[0],
        "unlocks": scores[best],
    }


def _wishes(merged: Merged, missing: list[Json]) -> Counter[tuple[Needs, frozenset[str | None]]]:
    """How many tests have the same needs and lack the same backends. None stands for any backend."""
    lacking: dict[str, set[str | None]] = {}
    for entry in missing:
        cells = [cell for column in merged.columns.values() if (cell := column.cells.get(entry["test"]))]
        seen = [found for found, lane in cells if not lane.runner.is_plan] or [found for found, _ in cells]
        # No hardware helps a test that its own skip mark keeps from running. A plan can't see a `skipif`.
        is_held_back = all(found.category == "other" or found.outcome == "deselected" for found in seen)
        if entry["test"] in merged.needs and entry["test"] not in merged.by_default and not is_held_back:
            lacking.setdefault(entry["test"], set()).add(entry.get("backend"))
    return Counter((merged.needs[test], frozenset(backends)) for test, backends in lacking.items())


def _runs_on(needs: Needs, backend: str | None, machine: Inventory) -> bool:
    return any(judge(needs, name, machine).devices for name in ([backend] if backend else machine.present()))


def _size(machine: Inventory) -> tuple[int, int]:
    devices = [device for name, backend in machine.backends.items() if name != "cpu" for device in backend.devices]
    return len(devices), sum(device.memory_bytes or 0 for device in devices)
