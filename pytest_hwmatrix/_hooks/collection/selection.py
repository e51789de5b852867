"""Which of the collected tests run, and in which order."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.collection.cases import Cases
from pytest_hwmatrix._hooks.state import Context, case_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._vocabulary import MATRIX_FIXTURES


class Selection:
    def __init__(
        self, context: Context, cases: Cases, smoke_items: Callable[[pytest.Session], list[pytest.Item]] | None
    ) -> None:
        self._context, self._cases, self._smoke_items = context, cases, smoke_items
        #: With the deselected ones, where anything needs those.
        self.listed: list[pytest.Item] = []

    def arrange(self, session: pytest.Session, collected: list[pytest.Item], selected: list[pytest.Item]) -> None:
        settings = self._context.settings
        lists_all = settings.report or settings.plan or settings.device_param or settings.known
        self.listed = list(dict.fromkeys([*collected, *selected])) if lists_all else list(selected)
        self._cases.assign_where_needed(self.listed)
        if settings.only is not None and (dropped := [item for item in selected if not self._is_wanted(item)]):
            selected[:] = filter(self._is_wanted, selected)
            self._context.config.hook.pytest_deselected(items=dropped)
        _group_by_device(selected, list(self._context.inventory.backends), self._context.has_unlike_workers)
        if self._smoke_items is not None:
            smoke = self._smoke_items(session)
            for item in smoke:
                self._cases.mark(item)
            selected[:0] = self.listed[:0] = smoke

    def manifest(self, selected: Sequence[pytest.Item]) -> Json:
        from pytest_hwmatrix._hooks.collection.manifest import build_manifest

        return build_manifest(self._context, self.listed, selected)

    def _is_wanted(self, item: pytest.Item) -> bool:
        """By `--hw-only`, which leaves to a cheaper runner what that can do."""
        case = case_of(item)
        if case is None or case.mistake is not None:
            return case is not None
        return case.backend != "cpu" and (self._context.settings.only == "accelerator" or case.needs.multi_device)


def _group_by_device(items: list[pytest.Item], backend_order: Sequence[str], has_unlike_workers: bool) -> None:
    """So that a wider fixture is built once per device. Other tests keep their places in the first group."""
    rank_of = {name: position for position, name in enumerate(backend_order)}
    wider: dict[int, set[str]] = {}

    def group_of(item: pytest.Item) -> tuple[Any, ...] | None:
        case, fixtures = case_of(item), getattr(item, "fixturenames", ())
        if case is None or (MATRIX_FIXTURES.isdisjoint(fixtures) and not case.is_distributed):
            return None
        if has_unlike_workers:  # xdist needs the same order from all of them
            return (rank_of.get(case.backend, len(rank_of)),)
        if not case.devices:
            return None
        if id(fixtures) not in wider:
            outliving = (fixture for fixture in compat.fixtures_in_use(item) if fixture.scope != "function")
            wider[id(fixtures)] = {name for fixture in outliving for name in fixture.argnames}
        used = wider[id(fixtures)]
        # Ranks on an accelerator are kept only while the very next test can use them.
        team = case.placements if case.is_distributed and case.backend != "cpu" else ()
        several = case.placements if "hw_devices" in used and len(case.devices) > 1 else ()
        first_devices = tuple(devices[0] for devices in case.placements)
        return rank_of[case.backend], team, first_devices, several, case.dtype if "hw_dtype" in used else ""

    groups = {item: group_of(item) for item in items}
    first = min(filter(None, groups.values()), default=())
    items.sort(key=lambda item: groups[item] or first)
