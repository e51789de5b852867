"""One test as a rank runs it: its phases are passed on instead of logged, and it leaves no state behind."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from os import getpid  # bound now, since a test may mock it
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.worker import leave, set_environment
from pytest_hwmatrix._ranks import replay
from pytest_hwmatrix._ranks.replay import phase_of
from pytest_hwmatrix._ranks.results import NON_PASSES, Phase, has_lost_a_peer

# These frames lie around every test, and say nothing about its failure.
__tracebackhide__ = True
# Every subgroup keeps sockets and threads, so ranks that have made this many are replaced.
_GROUP_LIMIT = 64


def failed_to_start(error: Exception, text: str | None = None) -> Phase:
    """The only phase of a rank that could not join its group, or find the test."""
    text = text or "".join(traceback.format_exception(error))
    return Phase(
        when="setup", outcome="failed", message=describe_error(error), text=text, lost_peer=has_lost_a_peer(error)
    )


class TestInRank:
    """A plugin for the length of one test. Being the last to be registered, it sees each report as it finally is."""

    def __init__(
        self,
        item: pytest.Item,
        keep: pytest.Item | pytest.Collector | None,
        send: Callable[[Phase], None],
        note: Callable[[str, Any], None],
    ) -> None:
        """`note` is for the rank's trail."""
        self._item, self._keep, self._send, self._note, self._pid = item, keep, send, note, getpid()
        self._snapshot: Snapshot | None = None
        self._subtests: list[pytest.TestReport] = []
        self._exception: list[Json] = []
        self._in_call = self._has_lost_a_peer = False

    def run(self) -> bool:
        """Afterwards only the fixtures of `keep` remain. False if it has left state that can't be put back."""
        plugins = self._item.config.pluginmanager
        plugins.register(self)
        # Our group is bound to no device, so that is nothing the test could fix. pytest resets the filters.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        try:
            _compat.run_phases(self._item, self._keep)
        finally:
            plugins.unregister(self)
        snapshot, self._snapshot = self._snapshot, None  # pytest remembers every plugin that it has seen
        return snapshot is None or snapshot.is_restorable

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._guard_state()
        elif self._snapshot is not None:  # a wider fixture that `getfixturevalue` reached late
            with self._snapshot.keeping_variables():
                return (yield)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._guard_state()
        self._in_call = True
        try:
            return (yield)
        finally:
            self._in_call = False

    # Innermost, so before the device's watch waits for what the test has queued.
    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_call")
    def pytest_runtest_call_ends(self) -> Generator[None]:
        try:
            yield
        except pytest.skip.Exception:
            self._note("synchronize", None)
            raise
        self._note("synchronize", None)

    def _guard_state(self) -> None:
        """From the test's first own fixture on, so that what wider fixtures have set stays."""
        if self._snapshot is None:
            self._snapshot = Snapshot()
            self._item.addfinalizer(self._snapshot.restore)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests are logged in a rank."""
        self._subtests.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if getpid() != self._pid:
            leave(_exit_status(call))  # a fork that the test has made must not speak for the rank
        report = yield
        if report.failed and call.excinfo is not None:
            self._exception = replay.describe_exception(call.excinfo.value)
        if call.excinfo is not None:
            self._has_lost_a_peer = has_lost_a_peer(call.excinfo.value)
        if not self._in_call:  # subtests make their reports during the call
            phase = phase_of(report, self._item, self._subtests)
            phase.exception, self._exception, self._subtests = self._exception, [], []
            phase.lost_peer, self._has_lost_a_peer = self._has_lost_a_peer, False
            self._note("phase", {"when": phase.when, "passed": phase.outcome not in NON_PASSES})
            self._send(phase)
        return report


def _exit_status(call: pytest.CallInfo[None]) -> int:
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 0 if error is None else 1


class Snapshot:
    """The environment, the working directory and the libraries' global state."""

    def __init__(self) -> None:
        self._environment, self._directory = dict(os.environ), os.getcwd()
        self._restore_torch: Callable[[], bool] = lambda: True
        self._accelerate = []
        if "torch" in sys.modules:
            from pytest_hwmatrix._torch.state import snapshot

            self._restore_torch = snapshot()
        if "accelerate" in sys.modules:
            from pytest_hwmatrix._torch.accelerate import read_state

            self._accelerate.append(read_state())
        #: False once `restore` has met something that it can't put back.
        self.is_restorable = True

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        """Those that are set inside stay set."""
        before = dict(os.environ)
        yield
        self._environment.update(os.environ.items() - before.items())

    def restore(self) -> None:
        set_environment(self._environment)
        os.chdir(self._directory)
        self.is_restorable = self._restore_torch()
        if "accelerate" in sys.modules:
            from pytest_hwmatrix._torch.accelerate import restore_state

            restore_state(*self._accelerate)


def group_state(group: object) -> dict[str, int | None] | None:
    """Counts that differ between ranks after a stray collective. None if `group` is no longer usable."""
    import torch

    from pytest_hwmatrix._torch.private import collectives_issued

    distributed = torch.distributed
    if not distributed.is_initialized() or distributed.group.WORLD is not group or torch.is_inference_mode_enabled():
        return None
    groups = distributed.get_pg_count()
    return {**collectives_issued(), "groups made": groups} if groups <= _GROUP_LIMIT else None


def seed_anew() -> None:
    """Forks share the state of their template's generators. Fresh interpreters don't."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
