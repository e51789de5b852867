"""What happens around a test that has devices: its lease, its process, and the watch for faults."""

import contextlib
import os
import sys
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix._hooks.cases import CASE, Case
from pytest_hwmatrix._hooks.containment import DeviceWatch, FixtureMemory
from pytest_hwmatrix._hooks.engine import Engine
from pytest_hwmatrix._hooks.leases import TIMER, Leases
from pytest_hwmatrix._hooks.outcomes import refuse
from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._vocabulary import MATRIX_FIXTURES

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.remote import Remote


class Devices:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._inventory = engine, engine.inventory
        self._in_rank = engine.gate.rank_job is not None
        self.leases = Leases(engine)
        #: Of the running test, if it has an accelerator in this process.
        self._watch: DeviceWatch | None = None
        self._held: FixtureMemory = {}
        #: Some backend can't be used in this process any more.
        self.has_lost_a_context = False
        self._remote: Remote | None = None
        #: Backends whose tests can't run in this process.
        self._hosted: set[str] = set()

    def expect(self, cases: Sequence[Case]) -> None:
        """Told of all the cases that may run."""
        self.leases.covers_cpu = any(case.backend == "cpu" and case.marked.exclusive for case in cases)
        for case in cases:
            backend = case.backend or ""
            launched = case.marked.isolated or (case.is_distributed and self._engine.torchrun is None)
            # A device that belongs to its first process must stay free for the ranks and the other workers.
            wanted_elsewhere = launched or self._engine.worker is not None
            bound = spec_of(backend).one_device_per_process and case.verdict.devices[0] != 0
            if (wanted_elsewhere and self.leases.is_single_process(backend)) or bound:
                self._hosted.add(backend)
            if launched or self._hosted:
                self._start_remote()

    def runs_elsewhere(self, case: Case) -> bool:
        if self._in_rank or not case.devices:
            return False
        if case.is_distributed:
            return self._engine.torchrun is None
        return case.marked.isolated or case.backend in self._hosted

    def _start_remote(self) -> None:
        if self._remote is None:
            from pytest_hwmatrix._hooks.remote import Remote

            self._remote = Remote(self._engine)
            self._engine.config.pluginmanager.register(self._remote, "hwmatrix-remote")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """The test enters from its own `setup`, which pytest calls once no hook has skipped it."""
        case = item.stash.get(CASE, None)
        if case is None or not case.devices:
            return
        if self._remote is not None and self.runs_elsewhere(case):
            self._remote.stand_in_for(item, self._engine.gate.nextitem)
        setup, teardown = item.setup, item.teardown
        entered = []

        def enter_and_set_up() -> None:
            __tracebackhide__ = True
            self._enter(item, case)
            entered.append(True)
            setup()

        vars(item).update(setup=enter_and_set_up, teardown=lambda: entered and teardown())

    def enter_late(self, item: pytest.Item, case: Case) -> None:
        """For a `TestCase` that asks for its device when it is already running in this process."""
        if self.runs_elsewhere(case):
            refuse(
                item,
                f"needs {case.backend}, which this process can't use, and asked for it too late to get another. "
                "Import current_device in the test's own module, so that this is known at collection.",
            )
        self._enter(item, case)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        item.stash[TIMER] = settings

    def _enter(self, item: pytest.Item, case: Case) -> None:
        backend = case.backend or ""
        if not self._in_rank and not (case.is_distributed and self._engine.torchrun):
            self.leases.acquire(item, case)
        if backend != "cpu" and not self.runs_elsewhere(case):
            self._make_current(item, case)
            self._watch = DeviceWatch(
                item, backend, self._watched(item, case), self._held, distributed=case.is_distributed
            )

    def _make_current(self, item: pytest.Item, case: Case) -> None:
        backend, index = case.backend or "", case.verdict.devices[case.own]
        loader = self._inventory.backend(backend).loader
        autoloads = loader is None or (":" in loader and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1")
        names_a_device = not MATRIX_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
        if "torch" in sys.modules or index != 0 or (names_a_device and not autoloads):
            from pytest_hwmatrix._torch import devices, loading

            loading.ensure_backend(backend, loader)
            if devices.current_index(backend) != index:
                devices.make_current(backend, index)

    def _watched(self, item: pytest.Item, case: Case) -> Sequence[int]:
        if case.is_distributed:
            return [case.verdict.devices[case.own]]
        return [device.index for device in self.leases.devices_of(item, case)]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        with self._watch.accounting_for(fixturedef) if self._watch else contextlib.nullcontext():
            return (yield)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._held.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        # A `TestCase` may get its watch only during the call, and is then settled in its teardown.
        with self._watch.settling("call") if self._watch else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        __tracebackhide__ = True
        watch, self._watch = self._watch, None
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave, item, nextitem, watch)
            if watch is not None:
                stack.callback(watch.end)
                stack.enter_context(watch.settling("teardown"))
            yield

    def _leave(self, item: pytest.Item, nextitem: pytest.Item | None, watch: DeviceWatch | None) -> None:
        __tracebackhide__ = True
        for name in ("setup", "runtest", "teardown"):
            vars(item).pop(name, None)
        if watch is not None and watch.fatal_error is not None:
            self.has_lost_a_context = True
            if not self._in_rank:
                self._hosted.add(watch.backend)
                self._start_remote()
        errors = self._remote.dismiss_idle_ranks(nextitem, self.leases.is_contended) if self._remote else []
        if watch is not None and self.leases.is_single_process(watch.backend):
            self.leases.keep()
        if not (self._remote and self._remote.holds_devices):
            self.leases.release()
        if errors:
            refuse(item, "Ranks failed in cleaning up after their tests.\n\n" + "\n".join(errors))
