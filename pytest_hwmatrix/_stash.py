"""What the always-on hooks and the rest tell each other through pytest's stash."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pytest

if TYPE_CHECKING:
    from pytest_hwmatrix._state import Case, Context

    class TestLifecycle(Protocol):
        """What fixtures and ranks need of `Lifecycle`, which lies in a higher layer."""

        @property
        def has_lost_a_context(self) -> bool: ...
        def assign(self, item: pytest.Item) -> Case: ...
        def running_case(self, asker: str, reads: str = ...) -> Case: ...
        def give_back_memory(self) -> None: ...

    class RankJob(Protocol):
        """What the hooks need of `_ranks.protocol.RankJob`."""

        @property
        def inventory(self) -> dict[str, Any]: ...
        @property
        def masked_inventory(self) -> dict[str, Any] | None: ...

    class Runtime(Protocol):
        """What fixtures and ranks need of `Assembly`, which lies in a higher layer."""

        context: Context

        def start_lifecycle(self) -> TestLifecycle: ...


class Running(NamedTuple):
    """The test that is running, and the one that will run next."""

    item: pytest.Item
    nextitem: pytest.Item | None


#: Loads the plugin and detects the machine, the first time that it is called.
ACTIVATE = pytest.StashKey[Callable[[], "Runtime"]]()
#: In a rank, the job that its owner has sent.
RANK_JOB = pytest.StashKey["RankJob"]()
#: Set while a test runs.
RUNNING = pytest.StashKey[Running]()
#: On an item: pytest-timeout's settings while its timer runs, and otherwise None.
TIMER = pytest.StashKey[Any]()
#: Set once an earlier run's reports have been dealt with, or where they are another process's business.
STALE_REPORTS_HANDLED = pytest.StashKey[bool]()
