"""Pins a device's faults and its memory on the test that caused them."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.outcomes import details_of
from pytest_hwmatrix._model.backends import own_device_string
from pytest_hwmatrix._model.words import describe_error


class Containment:
    def __init__(self) -> None:
        self._item: pytest.Item | None = None
        self._backend = ""
        self._indices: Sequence[int] = ()
        self._baseline: int | None = None
        #: What fixtures that outlive a test have allocated, which is no leak: (backend, devices, bytes).
        self._held: dict[pytest.FixtureDef[Any], tuple[str, Sequence[int], int]] = {}
        self._lost = self._distributed = False
        #: Some backend can't be used in this process any more.
        self.has_lost_a_context = False

    def begin(self, item: pytest.Item, backend: str, indices: Sequence[int], *, distributed: bool) -> None:
        self._item, self._backend, self._indices, self._lost = item, backend, indices, False
        self._distributed = distributed
        self._baseline = self._loose_bytes()
        if "torch" in sys.modules:
            from pytest_hwmatrix._torch import memory

            memory.reset_peak(backend, indices)

    @contextlib.contextmanager
    def settling(self, when: str) -> Iterator[None]:
        """Waits for the device after a phase, so that an asynchronous error is this test's."""
        __tracebackhide__ = True
        already_failed = self._lost
        try:
            yield
        except (Exception, pytest.fail.Exception):
            if self._distributed:
                # Waiting for a collective that the others never join would hide the failure. These ranks end anyway.
                self._item = None
            if not already_failed:  # otherwise it only repeats that the context is dead
                self._settle(when)
                raise
        except pytest.skip.Exception:
            if (error := self._settle(when)) is not None:
                raise error from None
            raise
        else:
            if not already_failed and (error := self._settle(when)) is not None:
                raise error

    def end(self) -> str | None:
        """Returns the backend if this test has killed its context."""
        item, self._item = self._item, None
        if item is None or "torch" not in sys.modules:
            return None
        if not self._lost:
            self._measure(item)
            return None
        self.has_lost_a_context = True
        details_of(item)["context_lost"] = True
        # Whatever they hold is gone, and their teardown must not fail an innocent test later.
        with contextlib.suppress(Exception, pytest.fail.Exception):
            compat.tear_down_to(item.session, None)
        return self._backend

    @contextlib.contextmanager
    def accounting_for(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        __tracebackhide__ = True
        before = self._loose_bytes() if self._item is not None and fixture.scope != "function" else None
        yield
        if before is not None and (after := self._loose_bytes()) is not None and after > before:
            self._held[fixture] = (self._backend, self._indices, after - before)

    def forget(self, fixture: pytest.FixtureDef[Any]) -> None:
        self._held.pop(fixture, None)

    def _settle(self, when: str) -> Exception | None:
        __tracebackhide__ = True
        if self._item is None or "torch" not in sys.modules:
            return None
        from pytest_hwmatrix._torch import devices

        touched = [index for index in self._indices if devices.is_touched(self._backend, index)]
        try:
            for index in touched:
                devices.synchronize(self._backend, index)
        except Exception as error:
            self._lost = not all(map(self._still_works, touched))
            note = f"Synchronising {self._backend} after this test raised {describe_error(error)}."
            if self._lost:
                note += f" The context is dead, so the remaining {self._backend} tests run in a fresh process."
            self._item.add_report_section(when, "hwmatrix", note)
            return error
        return None

    def _still_works(self, index: int) -> bool:
        from pytest_hwmatrix._torch import devices

        try:
            devices.synchronize(self._backend, index)
            devices.check_arithmetic(own_device_string(self._backend, index))
        except Exception:
            return False
        return True

    def _loose_bytes(self) -> int | None:
        if "torch" not in sys.modules:
            return 0
        from pytest_hwmatrix._torch import memory

        total = memory.allocated(self._backend, self._indices)
        held = [
            size for backend, on, size in self._held.values() if backend == self._backend and on[0] in self._indices
        ]
        return None if total is None else total - sum(held)

    def _growth(self) -> int:
        now = self._loose_bytes()
        return 0 if now is None or self._baseline is None else now - self._baseline

    def _measure(self, item: pytest.Item) -> None:
        from pytest_hwmatrix._torch import memory, private

        details = details_of(item)
        if (peak := memory.peak(self._backend, self._indices)) is not None:
            details["peak_memory_bytes"] = peak
        # Each step is slower than the last, so it is taken only while something is still left.
        for release in (getattr(item, "funcargs", {}).clear, private.free_library_workspaces, gc.collect):
            if self._growth() <= 0:
                return
            release()
        if (leaked := self._growth()) > 0:
            details["leaked_bytes"] = leaked
