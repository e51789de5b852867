"""What the always-on hooks and the rest tell each other through pytest's stash."""

from typing import Any

import pytest

#: In a rank, what the parent has sent: the inventory, and the rank's place.
RANK_JOB = pytest.StashKey[dict[str, Any]]()
#: While a test runs: its item, and the next one.
RUNNING = pytest.StashKey[tuple[pytest.Item, pytest.Item | None]]()
#: Set once an earlier run's reports have been dealt with, or where they are another process's business.
OLD_REPORTS_HANDLED = pytest.StashKey[bool]()
