"""One test's devices: their faults, which are pinned on that test, and their memory.

torch is imported only once a test has done so.
"""

import contextlib
import gc
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.details import Details, MemoryReading
from pytest_hwmatrix._model.errors import exception_chain, members_of
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._names import MATRIX_FIXTURES
from pytest_hwmatrix._state import Case
from pytest_hwmatrix._system import ChildrenSince
from pytest_hwmatrix._vendors.lookup import vendor_of

# These frames lie around every test, and say nothing about its failure.
__tracebackhide__ = True
#: What fixtures that outlive a test have allocated, which is no leak: (backend, devices, bytes).
FixtureMemory = dict[pytest.FixtureDef[Any], tuple[str, Sequence[int], int]]
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LAST_EXCEPTION = ("last_type", "last_value", "last_traceback", "last_exc")


def has_imported_torch() -> bool:
    """Whether torch is imported. A test may put None or a mock in its place."""
    return type(sys.modules.get("torch")) is ModuleType and "torch._C" in sys.modules


class DeviceWatch:
    """One test's watch on its devices. It ends with that test."""

    def __init__(
        self,
        item: pytest.Item,
        case: Case,
        indices: Sequence[int],
        held: FixtureMemory,
        children_used: Callable[[], bool] | None,
    ) -> None:
        """`children_used` tells whether the test's children have used a device, where they are followed."""
        self._item, self.backend, self._indices = item, case.backend, indices
        self.memory = MemoryLedger(item, case.backend, indices, held)
        self._has_peers = case.rank is not None and case.rank.world_size > 1
        self._rank = case.rank.rank if case.rank else 0
        sees_peers = self._has_peers and spec_of(case.backend).masks_ranks
        self._peers_cards = sorted(set(case.verdict.devices) - set(indices)) if sees_peers else []
        self._on_peers_cards = _read_memory(case.backend, self._peers_cards)
        #: The error with which the context died.
        self.fatal_error: Exception | None = None
        self._may_wait, self._has_failed = True, False
        self._children = children_used or ChildrenSince()

    def note_use(self, details: Details) -> None:
        """After the test's call. On real hardware, nothing tells what its children have done."""
        has_used = self.memory.has_been_used()
        if not isinstance(self._children, ChildrenSince):
            has_used = self._children() or has_used
        elif has_used is False and self._children.were_started():
            has_used = None
        if has_used is not None:
            details.touched = has_used

    def settling(self, when: str) -> Generator[None]:
        """For a hook's wrapper. Waits for the device after a phase, so that an asynchronous error is this test's."""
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

    def ending(self, details: Details) -> Generator[None]:
        """Around the test's teardown. Adds what it has measured to `details`."""
        try:
            yield from self.settling("teardown")
        finally:
            if self.fatal_error is None and self._may_wait and has_imported_torch():
                self.memory.measure(details)
                if _read_memory(self.backend, self._peers_cards).shows_use_since(self._on_peers_cards):
                    details.on_other_cards = [self._rank]
                self._check_results()
            if self.fatal_error is not None:
                details.context_lost = True
                # Whatever they hold is gone, and their teardown must not fail an innocent test later.
                with self._ignoring_repeats():
                    _compat.tear_down_to(self._item.session, None)
        if self.fatal_error is not None and not self._has_failed:
            raise self.fatal_error

    @contextlib.contextmanager
    def _ignoring_repeats(self) -> Iterator[None]:
        """A dead context answers every call with the error for which this test has already been failed."""
        words = "".join(traceback.format_exception_only(self.fatal_error)).partition("\n")[0]
        try:
            yield
        except Exception as error:
            if not all(words in "".join(traceback.format_exception_only(each)) for each in _leaves(error)):
                raise

    def _settle(self, when: str) -> Exception | None:
        if not self._may_wait or not has_imported_torch():
            return None
        from pytest_hwmatrix._torch import devices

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
        from pytest_hwmatrix._torch import devices

        return [index for index in self._indices if devices.is_touched(self.backend, index)]

    def _check_results(self) -> None:
        """A device may raise once, in the test, and from then on drop its operators. The test may even catch that."""
        if not vendor_of(self.backend).needs_check_after_test(has_failed=self._has_failed):
            return
        from pytest_hwmatrix._torch import devices

        try:
            # An error here is a mode that the suite has left on, or a full card. A dead context has shown by now.
            with contextlib.suppress(RuntimeError):
                for index in self._touched():
                    devices.check_arithmetic(vendor_of(self.backend).own_device_string(index))
        except ArithmeticError as error:
            self.fatal_error = ArithmeticError(
                f"{self.backend} gives wrong results after this test: {error}. "
                f"The remaining {self.backend} tests run in a fresh process."
            )
            self._item.add_report_section("teardown", "hwmatrix", str(self.fatal_error))

    def _still_works(self, index: int) -> bool:
        from pytest_hwmatrix._torch import devices

        try:
            with self.memory.leaving_out_others():
                devices.synchronize(self.backend, index)
                devices.check_arithmetic(vendor_of(self.backend).own_device_string(index))
        except Exception:
            return False
        return True


def _leaves(error: BaseException) -> list[BaseException]:
    """pytest raises a group when several fixtures fail in one teardown."""
    return [leaf for member in members_of(error) for leaf in _leaves(member)] or [error]


def _read_memory(backend: str, indices: Sequence[int]) -> MemoryReading:
    if not has_imported_torch() or not indices:
        return MemoryReading()
    from pytest_hwmatrix._torch import devices

    return devices.read_memory(backend, indices)


class MemoryLedger:
    def __init__(self, item: pytest.Item, backend: str, indices: Sequence[int], held: FixtureMemory) -> None:
        self._item, self._backend, self._indices, self._held = item, backend, indices, held
        #: Something was allocated or freed, so the allocator may hold memory that nothing needs.
        self.may_have_freed = False
        reading = self._read()
        self._baseline = self._loose_bytes(reading)
        if reading.peak != reading.current and reading.peak is not None:
            from pytest_hwmatrix._torch import devices

            devices.reset_peak(self._backend, indices)
            reading = self._read()
        self._first_reading = reading
        #: From this reading on, all that is allocated is the test's. And whether it had allocated anything before.
        self._since, self._has_used = reading, False

    def has_been_used(self) -> bool | None:
        """What wider fixtures and our own checks have allocated does not count."""
        return self._has_used or self._read().shows_use_since(self._since)

    @contextlib.contextmanager
    def accounting_for(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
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
        self._has_used = self._has_used or bool(self._read().shows_use_since(self._since))
        yield
        self._since = self._read()

    def _read(self) -> MemoryReading:
        return _read_memory(self._backend, self._indices)

    def _loose_bytes(self, reading: MemoryReading) -> int | None:
        held = [
            size for backend, on, size in self._held.values() if backend == self._backend and on[0] in self._indices
        ]
        return None if reading.current is None else reading.current - sum(held)

    def _growth(self, reading: MemoryReading) -> int:
        now = self._loose_bytes(reading)
        return 0 if now is None or self._baseline is None else now - self._baseline

    def measure(self, details: Details) -> None:
        reading, first = self._read(), self._first_reading
        self.may_have_freed = reading.marks is None or reading != first
        if reading.peak is not None:
            details.peak_memory_bytes = reading.peak
        # Each step is slower than the last, so it is taken only while something is still left.
        for release in (getattr(self._item, "funcargs", {}).clear, gc.collect):
            if self._growth(reading) <= 0:
                return
            release()
            reading = self._read()
        from pytest_hwmatrix._torch import private

        can_tell = self._growth(reading) > 0 and private.free_library_workspaces()
        if can_tell and (leaked := self._growth(self._read())) > 0:
            details.leaked_bytes = leaked


def make_current(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Make a test's device the current one, as far as its vendor allows."""
    vendor = vendor_of(case.backend)
    # This stays set, as the process keeps that device.
    os.environ.update(vendor.binding(inventory, case.device_index, is_rank=False))
    if case.is_distributed:
        vendor.before_group(lambda: _set_device(item, case, inventory))
    else:
        _set_device(item, case, inventory)


def _set_device(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Import torch only if the test would otherwise land on another device, or not find its vendor's package."""
    loader = inventory.backend(case.backend).loader
    autoloads = loader is None or (":" in loader and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1")
    names_a_device = not MATRIX_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
    if has_imported_torch() or case.device_index != 0 or (names_a_device and not autoloads):
        from pytest_hwmatrix._torch import devices

        devices.ensure_backend(case.backend, loader)
        devices.remember_functions(case.backend)
        if devices.current_index(case.backend) != case.device_index:
            devices.make_current(case.backend, case.device_index)


def has_started(backend: str) -> bool:
    if not has_imported_torch():
        return False
    from pytest_hwmatrix._torch import devices

    return devices.is_started(backend)


def give_back_memory(backends: Iterable[str]) -> None:
    """So that a card whose lease is free has its memory free too."""
    if has_imported_torch():
        from pytest_hwmatrix._torch import devices

        for backend in backends:
            devices.give_back_memory(backend)


def clear_frames(error: BaseException) -> None:
    """Empties the frames of a failure and of all that is chained to it."""
    for name in _LAST_EXCEPTION:
        vars(sys).pop(name, None)
    for each in exception_chain(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # Clearing a suspended generator would close it, and with it perhaps a fixture.
            if not frame.f_code.co_flags & _RESUMABLE:
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
                    frame.f_locals  # noqa: B018 - before Python 3.13, this refreshes a copy of the variables
    if has_imported_torch():
        gc.collect()
