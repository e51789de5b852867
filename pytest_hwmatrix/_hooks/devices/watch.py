"""Pins a device's faults, its memory and its use on the test that caused them."""

import contextlib
import functools
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, cast

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.state import Case
from pytest_hwmatrix._model.backends import own_device_string, spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import members_of
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.sizes import MemoryReading
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._vocabulary import MATRIX_FIXTURES

#: What fixtures that outlive a test have allocated, which is no leak: (backend, devices, bytes).
FixtureMemory = dict[pytest.FixtureDef[Any], tuple[str, Sequence[int], int]]


def make_current(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Imports torch only if the test would otherwise land on another device, or not find its vendor's package."""
    spec, loader = spec_of(case.backend), inventory.backend(case.backend).loader
    if spec.group_before_device and case.is_distributed:
        return  # the group picks the device, and refuses to start after anything else has
    if spec.one_device_per_process:  # this stays, as the process keeps that device
        from pytest_hwmatrix._process.environment import binding

        os.environ.update(binding(inventory, case.backend, case.device_index, is_rank=False))
    autoloads = loader is None or (":" in loader and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1")
    names_a_device = not MATRIX_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
    if "torch" in sys.modules or case.device_index != 0 or (names_a_device and not autoloads):
        devices = _torch_side("devices")
        _torch_side("loading").ensure_backend(case.backend, loader)
        if devices.current_index(case.backend) != case.device_index:
            devices.make_current(case.backend, case.device_index)


def give_back_memory(backends: Iterable[str]) -> None:
    """So that a card whose lease is free has its memory free too."""
    if "torch" in sys.modules:
        for backend in backends:
            _torch_side("memory").give_back(backend)


class DeviceWatch:
    """One test's watch on its devices. It ends with that test."""

    def __init__(self, item: pytest.Item, case: Case, indices: Sequence[int], held: FixtureMemory) -> None:
        self._item, self.backend, self._indices = item, case.backend, indices
        self._held, self._has_peers = held, case.rank is not None and case.rank.world_size > 1
        #: The error with which the context died.
        self.fatal_error: Exception | None = None
        self._may_wait, self._has_failed = True, False
        #: Something was allocated or freed, so the allocator may hold memory that nothing needs.
        self.may_have_freed = False
        reading = self._read()
        self._baseline = self._loose_bytes(reading)
        #: What the allocator's total would be had the test itself allocated nothing.
        self._total_if_unused = reading.total
        self._first_reading = reading
        if reading.peak != reading.current and reading.peak is not None:
            _torch_side("memory").reset_peak(self.backend, indices)

    def note_use(self, details: Json) -> None:
        """After the test's call. What wider fixtures and our own checks have allocated does not count."""
        total = self._read().total
        if total is not None and self._total_if_unused is not None:
            details["touched"] = total != self._total_if_unused

    def settling(self, when: str) -> Generator[None]:
        """For a hook's wrapper. Waits for the device after a phase, so that an asynchronous error is this test's."""
        __tracebackhide__ = True
        if self.fatal_error is not None:
            with self._ignoring_repeats():
                yield
            return
        try:
            yield
        except (Exception, pytest.fail.Exception):
            # Waiting for a collective that the others never join would hide the failure. These ranks end anyway.
            self._may_wait, self._has_failed = not self._has_peers, True
            self._settle(when)
            raise
        except pytest.skip.Exception:
            if (error := self._settle(when)) is not None:
                raise error from None
            raise
        if (error := self._settle(when)) is not None:
            raise error

    def ending(self, details: Json) -> Generator[None]:
        """Around the test's teardown. Adds what it has measured to `details`."""
        __tracebackhide__ = True
        try:
            yield from self.settling("teardown")
        finally:
            if self.fatal_error is None and self._may_wait and "torch" in sys.modules:
                self._measure(details)
                self._check_results()
            if self.fatal_error is not None:
                details["context_lost"] = True
                # Whatever they hold is gone, and their teardown must not fail an innocent test later.
                with self._ignoring_repeats():
                    compat.tear_down_to(self._item.session, None)
        if self.fatal_error is not None and not self._has_failed:
            raise self.fatal_error

    @contextlib.contextmanager
    def accounting_for(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        __tracebackhide__ = True
        if fixture.scope == "function":
            yield
            return
        before = self._loose_bytes(self._read())
        with self._leaving_out_others():
            yield
        if before is not None and (after := self._loose_bytes(self._read())) is not None and after > before:
            self._held[fixture] = (self.backend, self._indices, after - before)

    @contextlib.contextmanager
    def _leaving_out_others(self) -> Iterator[None]:
        """What is allocated inside is no use of the device by this test."""
        __tracebackhide__ = True
        before, unused = self._read().total, self._total_if_unused
        yield
        after = self._read().total
        self._total_if_unused = None if before is None or after is None or unused is None else unused + after - before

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
        devices = _torch_side("devices")
        touched = self._touched()
        try:
            for index in touched:
                devices.synchronize(self.backend, index)
        except Exception as error:
            self._has_failed = True
            note = f"Synchronising {self.backend} after this test raised {describe_error(error)}."
            if not all(map(self._still_works, touched)):
                self.fatal_error = error
                note += f" The context is dead, so the remaining {self.backend} tests run in a fresh process."
            self._item.add_report_section(when, "hwmatrix", note)
            return error
        return None

    def _touched(self) -> list[int]:
        return [index for index in self._indices if _torch_side("devices").is_touched(self.backend, index)]

    def _check_results(self) -> None:
        """A device may raise once, in the test, and from then on drop its operators. The test may even catch that."""
        if not (self._has_failed or spec_of(self.backend).fails_silently):
            return
        try:
            # An error here is a mode that the suite has left on, or a full card. A dead context has shown by now.
            with contextlib.suppress(RuntimeError):
                for index in self._touched():
                    _torch_side("devices").check_arithmetic(own_device_string(self.backend, index))
        except ArithmeticError as error:
            self.fatal_error = ArithmeticError(
                f"{self.backend} gives wrong results after this test: {error}. "
                f"The remaining {self.backend} tests run in a fresh process."
            )
            self._item.add_report_section("teardown", "hwmatrix", str(self.fatal_error))

    def _still_works(self, index: int) -> bool:
        devices = _torch_side("devices")
        try:
            with self._leaving_out_others():
                devices.synchronize(self.backend, index)
                devices.check_arithmetic(own_device_string(self.backend, index))
        except Exception:
            return False
        return True

    def _read(self) -> MemoryReading:
        if "torch" not in sys.modules:
            return MemoryReading()
        return cast(MemoryReading, _torch_side("memory").read(self.backend, self._indices))

    def _loose_bytes(self, reading: MemoryReading) -> int | None:
        held = [size for backend, on, size in self._held.values() if backend == self.backend and on[0] in self._indices]
        return None if reading.current is None else reading.current - sum(held)

    def _growth(self, reading: MemoryReading) -> int:
        now = self._loose_bytes(reading)
        return 0 if now is None or self._baseline is None else now - self._baseline

    def _measure(self, details: Json) -> None:
        reading, first = self._read(), self._first_reading
        self.may_have_freed = reading.total is None or (reading.total, reading.current) != (first.total, first.current)
        if reading.peak is not None:
            details["peak_memory_bytes"] = reading.peak
        # Each step is slower than the last, so it is taken only while something is still left.
        for release in (getattr(self._item, "funcargs", {}).clear, gc.collect):
            if self._growth(reading) <= 0:
                return
            release()
            reading = self._read()
        can_tell = self._growth(reading) > 0 and _torch_side("private").free_library_workspaces()
        if can_tell and (leaked := self._growth(self._read())) > 0:
            details["leaked_bytes"] = leaked


@functools.cache
def _torch_side(name: str) -> Any:
    """These import torch, so they are loaded only once a test has. An import statement is too slow for every test."""
    return importlib.import_module(f"pytest_hwmatrix._torch.{name}")


def _leaves(error: BaseException) -> list[BaseException]:
    """pytest raises a group when several fixtures fail in one teardown."""
    return [leaf for member in members_of(error) for leaf in _leaves(member)] or [error]
