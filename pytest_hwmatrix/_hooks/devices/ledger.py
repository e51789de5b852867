"""One test's use of device memory: whether it allocated any, its peak, and what it left behind."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pytest

from pytest_hwmatrix._hooks.devices.torch_side import torch_side
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.sizes import MemoryReading

#: What fixtures that outlive a test have allocated, which is no leak: (backend, devices, bytes).
FixtureMemory = dict[pytest.FixtureDef[Any], tuple[str, Sequence[int], int]]


class MemoryLedger:
    def __init__(self, item: pytest.Item, backend: str, indices: Sequence[int], held: FixtureMemory) -> None:
        self._item, self._backend, self._indices, self._held = item, backend, indices, held
        #: Something was allocated or freed, so the allocator may hold memory that nothing needs.
        self.may_have_freed = False
        reading = self._read()
        self._baseline = self._loose_bytes(reading)
        if reading.peak != reading.current and reading.peak is not None:
            torch_side("memory").reset_peak(self._backend, indices)
            reading = self._read()
        self._first_reading = reading
        #: From this reading on, all that is allocated is the test's. And whether it had allocated anything before.
        self._since, self._has_used = reading, False

    def note_use(self, details: Json) -> None:
        """After the test's call. What wider fixtures and our own checks have allocated does not count."""
        if (has_used := self._has_used or self._read().shows_use_since(self._since)) is not None:
            details["touched"] = has_used

    @contextlib.contextmanager
    def accounting_for(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        __tracebackhide__ = True
        if fixture.scope == "function":
            yield
            return
        before = self._loose_bytes(self._read())
        with self.leaving_out_others():
            yield
        if before is not None and (after := self._loose_bytes(self._read())) is not None and after > before:
            self._held[fixture] = (self._backend, self._indices, after - before)

    @contextlib.contextmanager
    def leaving_out_others(self) -> Iterator[None]:
        """What is allocated inside is no use of the device by this test."""
        __tracebackhide__ = True
        self._has_used = self._has_used or bool(self._read().shows_use_since(self._since))
        yield
        self._since = self._read()

    def _read(self) -> MemoryReading:
        if "torch" not in sys.modules:
            return MemoryReading()
        return cast(MemoryReading, torch_side("memory").read(self._backend, self._indices))

    def _loose_bytes(self, reading: MemoryReading) -> int | None:
        held = [
            size for backend, on, size in self._held.values() if backend == self._backend and on[0] in self._indices
        ]
        return None if reading.current is None else reading.current - sum(held)

    def _growth(self, reading: MemoryReading) -> int:
        now = self._loose_bytes(reading)
        return 0 if now is None or self._baseline is None else now - self._baseline

    def measure(self, details: Json) -> None:
        reading, first = self._read(), self._first_reading
        self.may_have_freed = reading.marks is None or reading != first
        if reading.peak is not None:
            details["peak_memory_bytes"] = reading.peak
        # Each step is slower than the last, so it is taken only while something is still left.
        for release in (getattr(self._item, "funcargs", {}).clear, gc.collect):
            if self._growth(reading) <= 0:
                return
            release()
            reading = self._read()
        can_tell = self._growth(reading) > 0 and torch_side("private").free_library_workspaces()
        if can_tell and (leaked := self._growth(self._read())) > 0:
            details["leaked_bytes"] = leaked
