"""Pins a device's faults and its memory on the test that caused them."""

import contextlib
import gc
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.state import Case
from pytest_hwmatrix._model.backends import own_device_string
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import members_of
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._vocabulary import MATRIX_FIXTURES

#: What fixtures that outlive a test have allocated, which is no leak: (backend, devices, bytes).
FixtureMemory = dict[pytest.FixtureDef[Any], tuple[str, Sequence[int], int]]


def make_current(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Imports torch only if the test would otherwise land on another device, or not find its vendor's package."""
    loader = inventory.backend(case.backend).loader
    autoloads = loader is None or (":" in loader and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1")
    names_a_device = not MATRIX_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
    if "torch" in sys.modules or case.device_index != 0 or (names_a_device and not autoloads):
        from pytest_hwmatrix._torch import devices, loading

        loading.ensure_backend(case.backend, loader)
        if devices.current_index(case.backend) != case.device_index:
            devices.make_current(case.backend, case.device_index)


def give_back_memory(backends: Iterable[str]) -> None:
    """So that a card whose lease is free has its memory free too."""
    if "torch" in sys.modules:
        from pytest_hwmatrix._torch import memory

        for backend in backends:
            memory.give_back(backend)


class DeviceWatch:
    """One test's watch on its devices. It ends with that test."""

    def __init__(self, item: pytest.Item, case: Case, indices: Sequence[int], held: FixtureMemory) -> None:
        self._item, self.backend, self._indices = item, case.backend, indices
        self._held, self._has_peers = held, case.rank is not None and case.rank.world_size > 1
        #: The error with which the context died.
        self.fatal_error: Exception | None = None
        self._may_wait = True
        self._baseline = self._loose_bytes()
        if "torch" in sys.modules:
            from pytest_hwmatrix._torch import memory

            memory.reset_peak(self.backend, indices)

    @contextlib.contextmanager
    def settling(self, when: str) -> Iterator[None]:
        """Waits for the device after a phase, so that an asynchronous error is this test's."""
        __tracebackhide__ = True
        if self.fatal_error is not None:
            with self._ignoring_repeats():
                yield
            return
        try:
            yield
        except (Exception, pytest.fail.Exception):
            # Waiting for a collective that the others never join would hide the failure. These ranks end anyway.
            self._may_wait = not self._has_peers
            self._settle(when)
            raise
        except pytest.skip.Exception:
            if (error := self._settle(when)) is not None:
                raise error from None
            raise
        if (error := self._settle(when)) is not None:
            raise error

    @contextlib.contextmanager
    def ending(self, details: Json) -> Iterator[None]:
        """Around the test's teardown. Adds what it has measured to `details`."""
        __tracebackhide__ = True
        try:
            with self.settling("teardown"):
                yield
        finally:
            if self.fatal_error is not None:
                details["context_lost"] = True
                # Whatever they hold is gone, and their teardown must not fail an innocent test later.
                with self._ignoring_repeats():
                    compat.tear_down_to(self._item.session, None)
            elif self._may_wait and "torch" in sys.modules:
                self._measure(details)

    @contextlib.contextmanager
    def accounting_for(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        __tracebackhide__ = True
        before = self._loose_bytes() if fixture.scope != "function" else None
        yield
        if before is not None and (after := self._loose_bytes()) is not None and after > before:
            self._held[fixture] = (self.backend, self._indices, after - before)

    @contextlib.contextmanager
    def _ignoring_repeats(self) -> Iterator[None]:
        """A dead context answers every call with the error for which this test has already been failed."""
        __tracebackhide__ = True
        words = "".join(traceback.format_exception_only(self.fatal_error)).partition("\n")[0]
        try:
            yield
        except Exception as error:
            if not all(words in "".join(traceback.format_exception_only(each)) for each in _leaves(error)):
                raise

    def _settle(self, when: str) -> Exception | None:
        __tracebackhide__ = True
        if not self._may_wait or "torch" not in sys.modules:
            return None
        from pytest_hwmatrix._torch import devices

        touched = [index for index in self._indices if devices.is_touched(self.backend, index)]
        try:
            for index in touched:
                devices.synchronize(self.backend, index)
        except Exception as error:
            note = f"Synchronising {self.backend} after this test raised {describe_error(error)}."
            if not all(map(self._still_works, touched)):
                self.fatal_error = error
                note += f" The context is dead, so the remaining {self.backend} tests run in a fresh process."
            self._item.add_report_section(when, "hwmatrix", note)
            return error
        return None

    def _still_works(self, index: int) -> bool:
        from pytest_hwmatrix._torch import devices

        try:
            devices.synchronize(self.backend, index)
            devices.check_arithmetic(own_device_string(self.backend, index))
        except Exception:
            return False
        return True

    def _loose_bytes(self) -> int | None:
        if "torch" not in sys.modules:
            return 0
        from pytest_hwmatrix._torch import memory

        total = memory.allocated(self.backend, self._indices)
        held = [size for backend, on, size in self._held.values() if backend == self.backend and on[0] in self._indices]
        return None if total is None else total - sum(held)

    def _growth(self) -> int:
        now = self._loose_bytes()
        return 0 if now is None or self._baseline is None else now - self._baseline

    def _measure(self, details: Json) -> None:
        from pytest_hwmatrix._torch import memory, private

        if (peak := memory.peak(self.backend, self._indices)) is not None:
            details["peak_memory_bytes"] = peak
        # Each step is slower than the last, so it is taken only while something is still left.
        for release in (getattr(self._item, "funcargs", {}).clear, gc.collect):
            if self._growth() <= 0:
                return
            release()
        if self._growth() > 0 and private.free_library_workspaces() and (leaked := self._growth()) > 0:
            details["leaked_bytes"] = leaked


def _leaves(error: BaseException) -> list[BaseException]:
    """pytest raises a group when several fixtures fail in one teardown."""
    return [leaf for member in members_of(error) for leaf in _leaves(member)] or [error]
