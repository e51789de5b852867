"""Checks each card of a cached inventory once, before the first test that would use it."""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_hwmatrix._hooks.cases import Cases
from pytest_hwmatrix._hooks.lazy_torch import has_started
from pytest_hwmatrix._hooks.leases import Leases
from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.files import locked, write_atomically
from pytest_hwmatrix._model.inventory import Inventory, describe_fault
from pytest_hwmatrix._probe.detect import CLEAN_UP_ALLOWANCE
from pytest_hwmatrix._report.hardware import troubles
from pytest_hwmatrix._select.verdict import Verdict
from pytest_hwmatrix._state import CASE, Case, Context, case_of


class CardCheck:
    """What this run knows of its cards' health. An earlier run has found them working, and that may have changed."""

    def __init__(self, context: Context, cases: Cases, leases: Leases, ranks_hold_devices: Callable[[], bool]) -> None:
        self._context = context
        self._cases = cases
        self._leases = leases
        self._ranks_hold_devices = ranks_hold_devices
        #: The run's inventory, with the faults that have been found since it was cached.
        self.inventory: Inventory = context.inventory
        #: The inventory that the run's report knows.
        self._reported = context.inventory
        self._checked: set[tuple[str, int]] = set()

    def check_ahead(self, items: Sequence[pytest.Item]) -> None:
        """Check the cards of all these tests, before a `skipif` can hide a fault or a fixture can mock anything.

        This waits for no lease, since the tests may yet be skipped. A card that is taken stays due.
        """
        if self._context.cache is None:
            return
        while True:
            due: dict[str, set[int]] = {}
            for item in items:
                indices = self.due_for(item, may_change_backend=True)
                if indices:
                    due.setdefault(item.stash[CASE].backend, set()).update(indices)
            before = self.inventory
            for backend, of_backend in due.items():
                self._check_those_free(backend, sorted(of_backend))
            if self.inventory is before:  # otherwise some tests move to other cards
                return

    def due_for(self, item: pytest.Item, *, may_change_backend: bool = False) -> list[int]:
        """Move a test off the cards that are known to be faulty, and list those of its cards that are unchecked."""
        case = case_of(item)
        if self._context.cache is None or case is None or not case.devices or case.is_smoke or case.backend == "cpu":
            return []
        if self.inventory is not self._context.inventory:
            case = self._avoid_faulty_cards(item, may_change_backend=may_change_backend)
        if not case.devices or case.backend == "cpu":
            return []
        indices = self._unchecked(case.backend, self._cards_of(item, case))
        return [] if indices and self._holds_exclusively(case.backend) else indices

    def check(self, backend: str, indices: Sequence[int]) -> None:
        """Check these devices, unless another xdist worker has. The caller holds their lease."""
        timeout = self._context.settings.probe_timeout
        with contextlib.ExitStack() as locks:
            for index in indices:
                path = self._result_file(backend, index)
                if path is not None:
                    locks.enter_context(locked(path.with_suffix(".lock"), timeout + CLEAN_UP_ALLOWANCE))
            self._take_others_results(backend, indices)
            remaining = self._unchecked(backend, indices)
            if remaining:
                self._check_in_child(backend, remaining)

    def pass_on_faults(self, details: Details) -> None:
        """Pass faults that have just been found on to the run's summary and report, through a test's details."""
        if self.inventory is not self._reported:
            self._reported = self.inventory
            details.inventory = encode(self.inventory)
            details.add_notice(f"since an earlier run: {'; '.join(troubles(self.inventory))}")

    def _check_those_free(self, backend: str, indices: Sequence[int]) -> None:
        """Check those of these devices whose lease can be had at once."""
        from pytest_hwmatrix._probe.probe import leased_for_probe

        self._take_others_results(backend, indices)
        with contextlib.ExitStack() as leases:
            held = []
            free = []
            for index in self._unchecked(backend, indices):
                claim = self._leases.claim_on(backend, [index], is_alone=False)
                if claim in held or leases.enter_context(leased_for_probe(claim, self._context.settings, timeout=0)):
                    held.append(claim)
                    free.append(index)
            self.check(backend, free)

    def _cards_of(self, item: pytest.Item, case: Case) -> Sequence[int]:
        torchrun = self._context.torchrun
        if torchrun is not None and case.is_distributed:
            return [case.verdict.devices[torchrun.local_rank]]
        return self._leases.indices_of(item, case)

    def _avoid_faulty_cards(self, item: pytest.Item, *, may_change_backend: bool) -> Case:
        """Return the test's case, which is a new one if a card of the old one is faulty."""
        case = item.stash[CASE]
        faulty = [each for each in self.inventory.backend(case.backend).faulty if each.index in case.verdict.devices]
        if not faulty:
            return case
        if self._context.torchrun is not None and case.is_distributed:
            # The job's other processes know only their own cards, so they could not agree on others.
            reason = f"needs {case.backend}; {describe_fault(self.inventory, case.backend, faulty[0])}"
            item.stash[CASE] = case._replace(verdict=Verdict(case.backend, (), "broken", reason), devices=())
            return item.stash[CASE]
        return self._cases.judge_again(item, self.inventory, may_change_backend=may_change_backend)

    def _holds_exclusively(self, backend: str) -> bool:
        """Whether this run has started a device that takes one process. A child could not use it."""
        return self._context.inventory.is_exclusive(backend) and (has_started(backend) or self._ranks_hold_devices())

    def _unchecked(self, backend: str, indices: Sequence[int]) -> list[int]:
        return sorted({index for index in indices if (backend, index) not in self._checked})

    def _take_others_results(self, backend: str, indices: Sequence[int]) -> None:
        """Take over what other xdist workers have found of these devices."""
        for index in self._unchecked(backend, indices):
            path = self._result_file(backend, index)
            if path is not None and path.exists():
                problem = json.loads(path.read_bytes())
                self._note(backend, [index], {} if problem is None else {index: problem})

    def _check_in_child(self, backend: str, indices: Sequence[int]) -> None:
        """Have a child process try these devices, and leave its findings for the other xdist workers."""
        from pytest_hwmatrix._probe.recheck import find_faults

        context = self._context
        assert context.cache is not None
        timeout = context.settings.probe_timeout
        faults = find_faults(context.inventory, backend, indices, context.cache.environment, timeout)
        if faults:
            context.cache.discard()
        self._note(backend, indices, faults)
        for index in {*indices, *faults}:
            path = self._result_file(backend, index)
            if path is not None:
                with contextlib.suppress(OSError):  # another worker then checks the device again
                    write_atomically(path, json.dumps(faults.get(index)))

    def _note(self, backend: str, indices: Sequence[int], faults: dict[int, str]) -> None:
        self._checked.update((backend, index) for index in (*indices, *faults))
        if faults:
            from pytest_hwmatrix._probe.recheck import with_faults

            self.inventory = with_faults(self.inventory, backend, faults)

    def _result_file(self, backend: str, index: int) -> Path | None:
        """Return the file through which xdist workers share what they have found of a device."""
        folder = self._context.workers_folder
        return None if folder is None else folder / f"checked-{backend}-{index}.json"
