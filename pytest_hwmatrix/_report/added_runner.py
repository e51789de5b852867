"""Which one more runner would unlock the most tests."""

from collections import Counter

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._report.hardware import describe_machine
from pytest_hwmatrix._report.merge import Merged
from pytest_hwmatrix._select.machines import shipped_machines
from pytest_hwmatrix._select.verdict import judge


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
        if entry["test"] in merged.needs and not all(found.category == "other" for found in seen):
            lacking.setdefault(entry["test"], set()).add(entry.get("backend"))
    return Counter((merged.needs[test], frozenset(backends)) for test, backends in lacking.items())


def _runs_on(needs: Needs, backend: str | None, machine: Inventory) -> bool:
    return any(judge(needs, name, machine).devices for name in ([backend] if backend else machine.present()))


def _size(machine: Inventory) -> tuple[int, int]:
    devices = [device for name, backend in machine.backends.items() if name != "cpu" for device in backend.devices]
    return len(devices), sum(device.memory_bytes or 0 for device in devices)
