"""How long to wait for the other ranks once one of them has failed, skipped or died."""

from collections.abc import Sequence

from pytest_hwmatrix._process.blame import is_waiting_for_peers
from pytest_hwmatrix._ranks.results import RankResult

#: How often the ranks that are still running are asked where they are.
LOOK_INTERVAL = 1.0
_AFTER_FAILURE = 3.0
# Longer, because the others may be on their way to the same skip.
_AFTER_SKIP = 15.0


def has_setback(ranks: Sequence[RankResult]) -> bool:
    """Whether some rank has left the common path. A skip that all have reached is no such thing."""
    all_skipped = all(rank.setbacks and rank.setbacks[0].outcome == "skipped" for rank in ranks)
    return any(rank.death or rank.setbacks[all_skipped:] for rank in ranks)


def is_hopeless(rank: RankResult, ranks: Sequence[RankResult], seconds_since_setback: float) -> bool:
    """`rank.stacks` must be fresh. A rank that is cleaning up may take the rest of the test's time."""
    if is_waiting_for_peers(rank.stacks):
        return True
    # An expected failure settles nothing: this rank may yet fail in another way.
    only_expected = not any(other.death or any(each.outcome != "xfailed" for each in other.setbacks) for other in ranks)
    if rank.current_phase == "teardown" or only_expected:
        return False
    only_skips = not any(other.death or any(each.outcome != "skipped" for each in other.setbacks) for other in ranks)
    return seconds_since_setback >= (_AFTER_SKIP if only_skips else _AFTER_FAILURE)
