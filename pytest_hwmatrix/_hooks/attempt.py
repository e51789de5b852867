"""The state of the running test, which must not outlive it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix._hooks.device_watch import DeviceWatch
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._state import case_of

if TYPE_CHECKING:
    from pytest_hwmatrix._ranks.replay import Replay


class Attempt:
    """All that belongs to one try of one test. It ends with the report of its teardown."""

    def __init__(self, item: pytest.Item, replay: "Replay | None" = None) -> None:
        self.item = item
        self.case = case_of(item)
        #: The ranks' result, if the test runs elsewhere.
        self.replay = replay
        #: The watch on its devices, if it has an accelerator in this process.
        self.watch: DeviceWatch | None = None
        #: Whether the test's own setup has begun in this process.
        self.is_set_up = False
        self.failure: BaseException | None = None
        self.details = Details()
        #: What the item itself had under the names of the methods that we have replaced. Other plugins do that too.
        self._replaced: dict[str, object] = {}

    def replace_methods(self, **methods: Callable[..., object]) -> None:
        """Have pytest call these in place of the item's own methods, until `restore_methods`."""
        members = vars(self.item)
        self._replaced = {name: members.get(name) for name in methods}
        members.update(methods)

    def restore_methods(self) -> None:
        members = vars(self.item)
        for name, earlier in self._replaced.items():
            del members[name]
            if earlier is not None:
                members[name] = earlier
