"""When to stop the other ranks, once one of them has failed, skipped or died."""

from collections.abc import Sequence

from pytest_hwmatrix._ranks.results import RankResult

#: How often the ranks that are still running are asked where they are.
CHECK_INTERVAL = 1.0
_GRACE_AFTER_FAILURE = 3.0
# Longer, because the others may be on their way to the same skip.
_GRACE_AFTER_SKIP = 15.0


def has_diverged(ranks: Sequence[RankResult]) -> bool:
    """Whether some rank has left the common path. A skip that all have reached is no such thing."""
    all_skipped = all(rank.non_passes and rank.non_passes[0].outcome == "skipped" for rank in ranks)
    shared = 1 if all_skipped else 0
    return any(rank.death or len(rank.non_passes) > shared for rank in ranks)


def should_stop(rank: RankResult, ranks: Sequence[RankResult], seconds_since_divergence: float) -> bool:
    """What `rank` waits for must be fresh. A rank that is cleaning up may take the rest of the test's time."""
    if rank.is_waiting:
        return True
    outcomes = {phase.outcome for other in ranks for phase in other.non_passes}
    outcomes |= {"failed" for other in ranks if other.death}
    # An expected failure settles nothing: this rank may yet fail in another way.
    if rank.current_phase == "teardown" or outcomes <= {"xfailed"}:
        return False
    return seconds_since_divergence >= (_GRACE_AFTER_SKIP if outcomes == {"skipped"} else _GRACE_AFTER_FAILURE)
