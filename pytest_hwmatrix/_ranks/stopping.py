"""Decides whether to stop a rank that is still running after another has failed, skipped or died."""

from collections.abc import Sequence

from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._ranks.results import Phase, RankResult

_GRACE_AFTER_FAILURE = 3.0


def has_diverged(ranks: Sequence[RankResult]) -> bool:
    """Say whether some rank has left the common path. A skip that all have reached is part of that path."""
    all_skipped = all(rank.non_passes and rank.non_passes[0].outcome == "skipped" for rank in ranks)
    shared_non_passes = 1 if all_skipped else 0
    return any(rank.death or len(rank.non_passes) > shared_non_passes for rank in ranks)


def should_stop(rank: RankResult, ranks: Sequence[RankResult], seconds_since_divergence: float) -> bool:
    """Say whether to stop a rank after another has left the common path. The rank must have just been inspected."""
    non_passes = [phase for other in ranks for phase in other.non_passes]
    has_death = any(other.death for other in ranks)
    has_failure = has_death or any(phase.outcome == "failed" for phase in non_passes)
    if not has_failure and all(map(_is_plain_skip, non_passes)):
        # It may be on its way to the same skip, and stopping it fails the test. A stack is too little proof for that.
        return rank.is_ahead
    if rank.is_waiting:
        return True
    if not has_failure:
        return False  # a limit or an expected failure decides nothing, since this rank may yet fail in another way
    if rank.current_phase == "teardown":
        return False  # a rank that is cleaning up may take the rest of the test's time
    return seconds_since_divergence >= _GRACE_AFTER_FAILURE


def _is_plain_skip(phase: Phase) -> bool:
    return phase.outcome == "skipped" and not Details(phase.details).limits
