"""Which cards a test claims, and what it is told when it can't have them."""

import contextlib
import getpass
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix._hooks.cases import Case
from pytest_hwmatrix._hooks.engine import Engine
from pytest_hwmatrix._hooks.outcomes import details_of, refuse
from pytest_hwmatrix._lease.claims import Claim, card_key
from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._model.words import printable

if TYPE_CHECKING:
    from pytest_hwmatrix._lease.queue import Queue


#: pytest-timeout's settings, once it has started its timer for a test.
TIMER = pytest.StashKey[object]()


class Leases:
    def __init__(self, engine: Engine) -> None:
        self._config, self._settings, self._inventory = engine.config, engine.settings, engine.inventory
        self._queue: Queue | None = None
        self._unusable = False
        self._process = f"pid {os.getpid()}, user {_user()}"
        #: CPU tests queue only in a suite where one of them is `hw_exclusive`.
        self.covers_cpu = False

    def is_single_process(self, backend: str) -> bool:
        cards = filter(None, map(self._inventory.card_of, self._inventory.backend(backend).devices))
        return spec_of(backend).exclusive or any(card.compute_mode == "exclusive" for card in cards)

    def devices_of(self, item: pytest.Item, case: Case) -> Sequence[Device]:
        """A multi-device test that is not told its devices could touch any."""
        untold = not case.is_distributed and "hw_devices" not in getattr(item, "fixturenames", ())
        spec = spec_of(case.backend or "")
        # Outside a process group, Neuron's runtime takes every core.
        greedy = spec.exclusive and not spec.one_device_per_process and not case.is_distributed
        everything = (case.needs.multi_device and untold) or greedy
        devices = self._inventory.backend(case.backend or "").devices
        return [device for device in devices if everything or device.index in case.verdict.devices]

    def acquire(self, item: pytest.Item, case: Case) -> None:
        backend = case.backend or ""
        if backend != "cpu":
            alone = case.needs.multi_device or case.is_distributed or self.is_single_process(backend)
            self.claim(item, backend, self.devices_of(item, case), exclusive=alone or case.marked.exclusive)
        elif self.covers_cpu:
            self._wait_for(item, Claim(cards=("cpu",), exclusive=case.marked.exclusive, holder=self._holder(item)))

    def claim(self, item: pytest.Item, backend: str, devices: Sequence[Device], *, exclusive: bool) -> None:
        cards = tuple(card_key(self._inventory, backend, device) for device in devices)
        limit = self._settings.tests_per_device
        self._wait_for(item, Claim(cards=cards, exclusive=exclusive, limit=limit, holder=self._holder(item)))

    def release(self) -> None:
        if self._queue is not None:
            self._queue.release()

    def keep(self) -> None:
        """For a device that this process holds until it exits."""
        if self._queue is not None:
            self._queue.keep()

    def is_contended(self) -> bool:
        return self._queue is not None and self._queue.is_contended()

    def _holder(self, item: pytest.Item) -> str:
        return f"{item.nodeid[:500]} ({self._process})"

    def _wait_for(self, item: pytest.Item, claim: Claim) -> None:
        from pytest_hwmatrix._lease.queue import LeaseTimeoutError, Queue, default_folder

        chosen, timeout = self._settings.lock_dir, self._settings.lock_timeout
        folder = Path(chosen) if chosen else default_folder()
        try:
            if self._queue is None and not self._unusable:
                self._queue = Queue(folder, follow_link=chosen is not None)
                self._config.add_cleanup(self._queue.close)
            if self._queue is not None:
                held = self._queue.held
                if not (held and held.exclusive and set(claim.cards) <= set(held.cards)):
                    with _timer_stopped(item):
                        self._queue.acquire(claim, timeout, lambda who: self._say(f"{item.nodeid} waits for {who}"))
        except LeaseTimeoutError as holders:
            refuse(
                item,
                printable(
                    f"needs {', '.join(claim.cards)}; after {timeout:g} s it is still behind {holders}. "
                    "End that run, or raise --hw-lock-timeout."
                ),
            )
        except (OSError, NotImplementedError) as error:
            problem = f"device leases can't be kept in {folder} ({error})"
            if chosen:
                refuse(item, f"{problem}. Give --hw-lock-dir a writable folder on a local disk.")
            self._queue, self._unusable = None, True
            details_of(item)["notice"] = f"{problem}, so tests may have shared their cards. Set --hw-lock-dir."

    def _say(self, text: str) -> None:
        """Past the capture, since the wait may end with the job's own timeout."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        line = f"\nhwmatrix: {printable(text)}\n".encode(errors="replace")
        if capture is None:
            os.write(2, line)
            return
        with capture.global_and_fixture_disabled():
            os.write(2, line)


@contextlib.contextmanager
def _timer_stopped(item: pytest.Item) -> Iterator[None]:
    """Waiting for a card has its own limit, and must not use up the test's time."""
    settings: Any = item.stash.get(TIMER, None)
    if settings is None or settings.func_only:
        yield
        return
    item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
