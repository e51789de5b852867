"""Pins a device's faults on the test that caused them."""

import contextlib
import sys
import traceback
from collections.abc import Generator, Iterator, Sequence

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.devices.ledger import FixtureMemory, MemoryLedger
from pytest_hwmatrix._hooks.devices.torch_side import torch_side
from pytest_hwmatrix._hooks.state import Case
from pytest_hwmatrix._model.backends import own_device_string, spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import members_of
from pytest_hwmatrix._model.words import describe_error


class DeviceWatch:
    """One test's watch on its devices. It ends with that test."""

    def __init__(self, item: pytest.Item, case: Case, indices: Sequence[int], held: FixtureMemory) -> None:
        self._item, self.backend, self._indices = item, case.backend, indices
        self.memory = MemoryLedger(item, case.backend, indices, held)
        self._has_peers = case.rank is not None and case.rank.world_size > 1
        #: The error with which the context died.
        self.fatal_error: Exception | None = None
        self._may_wait, self._has_failed = True, False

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
                self.memory.measure(details)
                self._check_results()
            if self.fatal_error is not None:
                details["context_lost"] = True
                # Whatever they hold is gone, and their teardown must not fail an innocent test later.
                with self._ignoring_repeats():
                    compat.tear_down_to(self._item.session, None)
        if self.fatal_error is not None and not self._has_failed:
            raise self.fatal_error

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
        devices = torch_side("devices")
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
        return [index for index in self._indices if torch_side("devices").is_touched(self.backend, index)]

    def _check_results(self) -> None:
        """A device may raise once, in the test, and from then on drop its operators. The test may even catch that."""
        if not (self._has_failed or spec_of(self.backend).fails_silently):
            return
        try:
            # An error here is a mode that the suite has left on, or a full card. A dead context has shown by now.
            with contextlib.suppress(RuntimeError):
                for index in self._touched():
                    torch_side("devices").check_arithmetic(own_device_string(self.backend, index))
        except ArithmeticError as error:
            self.fatal_error = ArithmeticError(
                f"{self.backend} gives wrong results after this test: {error}. "
                f"The remaining {self.backend} tests run in a fresh process."
            )
            self._item.add_report_section("teardown", "hwmatrix", str(self.fatal_error))

    def _still_works(self, index: int) -> bool:
        devices = torch_side("devices")
        try:
            with self.memory.leaving_out_others():
                devices.synchronize(self.backend, index)
                devices.check_arithmetic(own_device_string(self.backend, index))
        except Exception:
            return False
        return True


def _leaves(error: BaseException) -> list[BaseException]:
    """pytest raises a group when several fixtures fail in one teardown."""
    return [leaf for member in members_of(error) for leaf in _leaves(member)] or [error]
