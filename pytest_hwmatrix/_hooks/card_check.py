"""Checks each card of a cached inventory once, before the first test that would use it."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.files import locked, write_atomically
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._probe.detect import CLEAN_UP_ALLOWANCE
from pytest_hwmatrix._report.hardware import troubles
from pytest_hwmatrix._state import Context


class CardCheck:
    """What this run knows of its cards' health. An earlier run has found them working, and that may have changed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        #: The run's inventory, with the faults that have been found since.
        self.inventory: Inventory = context.inventory
        self._checked: set[tuple[str, int]] = set()
        #: The inventory that the run's report knows.
        self._reported = context.inventory

    def unchecked(self, backend: str, indices: Sequence[int]) -> list[int]:
        """Return those of these devices for which only the cache vouches."""
        if self._context.cache is None or backend == "cpu":
            return []
        return sorted({index for index in indices if (backend, index) not in self._checked})

    def check(self, backend: str, indices: Sequence[int]) -> None:
        """Check these devices, unless another xdist worker has. The caller holds their lease."""
        timeout = self._context.settings.probe_timeout
        with contextlib.ExitStack() as locks:
            for index in indices:
                if (path := self._result_file(backend, index)) is not None:
                    locks.enter_context(locked(path.with_suffix(".lock"), timeout + CLEAN_UP_ALLOWANCE))
            self.take_others_results(backend, indices)
            if remaining := self.unchecked(backend, indices):
                self._check_in_child(backend, remaining)

    def take_others_results(self, backend: str, indices: Sequence[int]) -> None:
        """Take over what other xdist workers have found of these devices."""
        for index in self.unchecked(backend, indices):
            path = self._result_file(backend, index)
            if path is not None and path.exists():
                problem = json.loads(path.read_bytes())
                self._note(backend, [index], {} if problem is None else {index: problem})

    def tell_news(self, details: Details) -> None:
        """Pass faults that have just been found on to the run's summary and report, through a test's details."""
        if self.inventory is not self._reported:
            self._reported = self.inventory
            details.inventory = encode(self.inventory)
            details.add_notice(f"since an earlier run: {'; '.join(troubles(self.inventory))}")

    def _check_in_child(self, backend: str, indices: Sequence[int]) -> None:
        from pytest_hwmatrix._probe.recheck import find_faults

        context = self._context
        assert context.cache is not None
        timeout = context.settings.probe_timeout
        faults = find_faults(context.inventory, backend, indices, context.cache.environment, timeout)
        if faults:
            context.cache.discard()
        self._note(backend, indices, faults)
        for index in {*indices, *faults}:
            if (path := self._result_file(backend, index)) is not None:
                with contextlib.suppress(OSError):  # another worker then checks the device again
                    write_atomically(path, json.dumps(faults.get(index)))

    def _note(self, backend: str, indices: Sequence[int], faults: dict[int, str]) -> None:
        self._checked.update((backend, index) for index in (*indices, *faults))
        if faults:
            from pytest_hwmatrix._probe.recheck import with_faults

            self.inventory = with_faults(self.inventory, backend, faults)

    def _result_file(self, backend: str, index: int) -> Path | None:
        folder = self._context.workers_folder
        return None if folder is None else folder / f"checked-{backend}-{index}.json"
