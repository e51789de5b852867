"""Decides in which process a test runs."""

import enum
from collections.abc import Sequence

from pytest_hwmatrix._state import Case, Context
from pytest_hwmatrix._vendors.lookup import vendor_of


class Place(enum.Enum):
    """Where a test runs."""

    #: In this process, as any other test does.
    HERE = enum.auto()
    #: In processes that we start: the ranks of a distributed test, or a single one.
    OWN_RANKS = enum.auto()
    #: In the ranks of a torchrun job, of which each of its pytest processes owns one.
    TORCHRUN_RANKS = enum.auto()


class Places:
    """The place of each test, which depends on the backends that this process can use."""

    def __init__(self, context: Context) -> None:
        self._context = context
        #: Backends whose tests can't run in this process.
        self._kept_out: set[str] = set()
        self.has_lost_a_context = False

    def expect(self, cases: Sequence[Case]) -> None:
        """Find the backends that this process must leave alone, for the sake of these cases."""
        for case in cases:
            if case.devices and not case.is_smoke and self._needs_another_process(case):
                self._kept_out.add(case.backend)

    def _needs_another_process(self, case: Case) -> bool:
        """Tell whether the case's device belongs to its first process, and that must not be this one."""
        is_bound_to_another = vendor_of(case.backend).own_index(case.device_index) != case.device_index
        if is_bound_to_another:
            return True
        # Such a device must stay free for the ranks and for the other xdist workers.
        is_wanted_elsewhere = self.of(case) is Place.OWN_RANKS or self._context.worker is not None
        return is_wanted_elsewhere and self._context.inventory.is_exclusive(case.backend)

    def give_up_on(self, backend: str) -> None:
        """Send the backend's remaining tests to a fresh process, since a test has killed its context in this one."""
        self._kept_out.add(backend)
        self.has_lost_a_context = True

    def of(self, case: Case | None) -> Place:
        """Return the place of a test that has this case, or none."""
        if case is None or self._context.in_rank:
            return Place.HERE
        if case.is_distributed and self._context.torchrun is not None:
            return Place.TORCHRUN_RANKS  # even if this node can't run it, since the others have to know
        if not case.devices or case.is_smoke:
            return Place.HERE
        if case.is_distributed or case.marked.isolated or case.backend in self._kept_out:
            return Place.OWN_RANKS
        return Place.HERE
