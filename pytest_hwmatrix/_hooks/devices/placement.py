"""Where a test runs. Nothing else decides that."""

import enum
from collections.abc import Sequence

from pytest_hwmatrix._hooks.state import Case, Context
from pytest_hwmatrix._model.backends import spec_of


class Place(enum.Enum):
    HERE = enum.auto()
    #: Processes that we start: the ranks of a distributed test, or a single one.
    OWN_RANKS = enum.auto()
    TORCHRUN_RANKS = enum.auto()


class Placement:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: Backends whose tests can't run in this process.
        self._kept_out: set[str] = set()
        self.has_lost_a_context = False

    def expect(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if not case.devices or case.is_smoke:
                continue
            # A device that belongs to its first process must stay free for the ranks and the other workers.
            is_wanted_elsewhere = self.of(case) is Place.OWN_RANKS or self._context.worker is not None
            is_bound_to_another = spec_of(case.backend).one_device_per_process and case.device_index != 0
            if is_bound_to_another or (is_wanted_elsewhere and self._context.inventory.is_exclusive(case.backend)):
                self._kept_out.add(case.backend)

    def give_up_on(self, backend: str) -> None:
        """A test has killed its context."""
        self._kept_out.add(backend)
        self.has_lost_a_context = True

    def of(self, case: Case | None) -> Place:
        if case is None or self._context.in_rank:
            return Place.HERE
        if case.is_distributed and self._context.torchrun is not None:
            return Place.TORCHRUN_RANKS  # even if this node can't run it, since the others have to know
        if not case.devices or case.is_smoke:
            return Place.HERE
        is_apart = case.is_distributed or case.marked.isolated or case.backend in self._kept_out
        return Place.OWN_RANKS if is_apart else Place.HERE
