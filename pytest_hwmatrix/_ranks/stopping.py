"""When to stop ranks that are still running. It is the same for our own, for torchrun's and for the smoke test's."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._ranks.comparison import STANDSTILL, Comparison
from pytest_hwmatrix._ranks.results import Disagreement, RankResult, is_asleep_in_torch

#: How often the ranks that are still running are asked where they are.
_CHECK_INTERVAL = 1.0
_GRACE_AFTER_FAILURE = 3.0
#: The kinds of note in a trail that show that a rank's collectives are getting on.
_PROGRESS = ("call", "withdrawn", "synchronize", "phase")
#: Brings the stacks of these ranks up to date.
_Look = Callable[[list[RankResult]], None]


class StopPolicy:
    """For one test."""

    def __init__(
        self, devices: Sequence[str], *, checks_collectives: bool = True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.comparison = Comparison(devices)
        self._world_size, self._checks_collectives, self._now = len(devices), checks_collectives, clock
        self._last_call = clock()
        self._diverged_at = self._last_look = math.inf
        #: When the ranks' use of the CPU was last read, and what it was.
        self._cpu_seconds: tuple[float, dict[int, float]] = (-math.inf, {})

    def take(self, rank: int, events: Sequence[Any], *, is_last: bool = False) -> None:
        """What is new in a rank's trail."""
        if any(kind in _PROGRESS for kind, _ in events):
            self._last_call = self._now()
        self.comparison.take(rank, events, is_last=is_last)

    def disagreement(self, *, is_last: bool = False) -> Disagreement | None:
        silence = 0.0 if is_last else self._now() - self._last_call
        return self.comparison.disagreement(silence) if self._checks_collectives else None

    def note_wait(self, rank: RankResult) -> None:
        rank.is_ahead, rank.wait = self.comparison.is_ahead(rank.rank), self.comparison.wait_of(rank.rank)

    def is_hopeless(self, running: list[RankResult], ranks: Sequence[RankResult], look: _Look) -> bool:
        """Whether a rank has failed, skipped or died, and nothing is left to learn from those that are `running`."""
        now = self._now()
        if self._diverged_at == math.inf and has_diverged(ranks):
            self._diverged_at = self._last_look = now
        if now - self._last_look < _CHECK_INTERVAL:
            return False
        look(running)
        self._last_look = self._now()
        return has_diverged(ranks) and all(should_stop(rank, ranks, now - self._diverged_at) for rank in running)

    def sleepers(self, running: list[RankResult], cpu_seconds: Callable[[int], float], look: _Look) -> dict[int, bool]:
        """Ranks with unmet calls may be at work meanwhile, or may each be waiting for the other. Empty until due."""
        now, (then, earlier) = self._now(), self._cpu_seconds
        if not self._checks_collectives or now - self._last_call < _CHECK_INTERVAL or now - then < STANDSTILL:
            return {}
        unmet = set(filter(self.comparison.has_unmet_calls, range(self._world_size)))
        if len(unmet) < 2:
            return {}
        self._cpu_seconds = now, (used := {rank.rank: cpu_seconds(rank.rank) for rank in running})
        suspects = [rank for rank in running if rank.rank in unmet and then > self._last_call]
        look(suspects)
        shares = {rank.rank: (used[rank.rank] - earlier[rank.rank]) / (now - then) for rank in suspects}
        return {rank.rank: is_asleep_in_torch(rank.stacks, shares[rank.rank]) for rank in suspects}


def has_diverged(ranks: Sequence[RankResult]) -> bool:
    """Whether some rank has left the common path. A skip that all have reached is no such thing."""
    all_skipped = all(rank.non_passes and rank.non_passes[0].outcome == "skipped" for rank in ranks)
    shared = 1 if all_skipped else 0
    return any(rank.death or len(rank.non_passes) > shared for rank in ranks)


def should_stop(rank: RankResult, ranks: Sequence[RankResult], seconds_since_divergence: float) -> bool:
    """Whether to stop a rank after another has left the common path. What it waits for must be fresh."""
    phases = [phase for other in ranks for phase in other.non_passes]
    has_failed = any(other.death for other in ranks) or any(phase.outcome == "failed" for phase in phases)
    if not has_failed and all(phase.outcome == "skipped" and not Details(phase.details).limits for phase in phases):
        # It may be on its way to the same skip, and stopping it fails the test. A stack is too little proof for that.
        return rank.is_ahead
    if rank.is_waiting:
        return True
    # A limit or an expected failure settles nothing, since this rank may yet fail in another way.
    # A rank that is cleaning up may take the rest of the test's time.
    return has_failed and rank.current_phase != "teardown" and seconds_since_divergence >= _GRACE_AFTER_FAILURE
