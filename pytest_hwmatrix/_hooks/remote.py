"""Runs a test in other processes. Here it goes through pytest's usual phases, which replay the ranks' results.

That keeps skip marks, reruns, capture and every reporting plugin working as they do for any other test.
"""

import builtins
import functools
import json
import sys
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.cases import CASE, Case, names_in_file
from pytest_hwmatrix._hooks.engine import Engine
from pytest_hwmatrix._hooks.outcomes import details_of, refuse
from pytest_hwmatrix._hooks.phases import apply_verdict
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._ranks.combine import Verdict, combine
from pytest_hwmatrix._ranks.coverage import collect_from_ranks
from pytest_hwmatrix._ranks.exceptions import rebuild
from pytest_hwmatrix._ranks.results import RankResult, When
from pytest_hwmatrix._ranks.team import Team

_METHODS: dict[str, When] = {"setup": "setup", "runtest": "call", "teardown": "teardown"}
_IDLE_TEAM_LIMIT = 3


class _Key(NamedTuple):
    backend: str
    indices: tuple[int, ...]
    distributed: bool


class _Running(NamedTuple):
    team: Team
    folder: Path
    #: The nodes whose fixtures its ranks still hold, from the session down.
    kept: list[Any]


class Remote:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._config = engine, engine.config
        self._launcher = engine.gate.launcher()
        self._launcher.remember_environment()
        #: Least recently used first.
        self._teams: dict[_Key, _Running] = {}
        self._item: pytest.Item | None = None
        self._verdict: Verdict | None = None
        self._output: list[RankResult] = []
        self._raised: BaseException | None = None
        self._close_errors: list[str] = []
        self._config.add_cleanup(self._abandon)

    def stand_in_for(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """From before its setup until its teardown has been reported."""
        self._item, self._verdict = item, None
        for name, when in _METHODS.items():
            setattr(item, name, functools.partial(self._replay, item, when, nextitem))

    @property
    def holds_devices(self) -> bool:
        return any(map(self._needs_its_lease, self._teams))

    def dismiss_idle_ranks(self, nextitem: pytest.Item | None, is_contended: Callable[[], bool]) -> list[str]:
        """Called after every test. Returns the errors of the fixtures that this tears down."""
        wanted = self._key_to_reuse(nextitem)
        for position, (key, running) in enumerate(reversed(list(self._teams.items()))):
            in_the_way = self._needs_its_lease(key) and (key != wanted or is_contended())
            shared = _shared_parents(running.kept, nextitem)
            if nextitem is None or not running.team.sound or in_the_way or position >= _IDLE_TEAM_LIMIT:
                self._close(key)
            elif shared != running.kept:  # a test of this process was the last of their class or module
                running.kept[:] = shared
                self._close_errors += running.team.tear_down_to(len(shared))
        errors, self._close_errors = self._close_errors, []
        return errors

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """The template answers once, so this process has to hear it, and not one of pytest-forked's children."""
        if (self._config.getoption("forked", False) or item.get_closest_marker("forked")) and self._key(item):
            self._launcher.forks(self._engine.inventory)
        return (yield)

    # Outermost, so that nothing judges the ranks' outcome a second time.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item is self._item and self._verdict and (call.excinfo is None or call.excinfo.value is self._raised):
            apply_verdict(report, item, self._verdict)
        if item is self._item and call.when == "teardown":
            self._item = self._verdict = self._raised = None
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The rank reports its own timer, and the team enforces it."""
        return True if self._key(item) else None

    # Innermost, so that the ranks' lines are in before pytest-cov reports. For runs that end early.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._abandon()

    def _key(self, item: pytest.Item | None) -> _Key | None:
        case = item.stash.get(CASE, None) if item else None
        if case is None or not self._engine.devices.runs_elsewhere(case):
            return None
        size = case.needs.world_size
        indices = case.verdict.devices[: None if size == "all" else size or 1]
        return _Key(case.backend or "", indices, case.is_distributed)

    def _key_to_reuse(self, item: pytest.Item | None) -> _Key | None:
        return (
            None if item is None or (CASE in item.stash and _wants_new_processes(item.stash[CASE])) else self._key(item)
        )

    def _needs_its_lease(self, key: _Key) -> bool:
        return key.backend != "cpu" and (key.distributed or self._engine.devices.leases.is_single_process(key.backend))

    def _replay(self, item: pytest.Item, when: When, nextitem: pytest.Item | None) -> None:
        __tracebackhide__ = True
        if self._config.getoption("setuponly", False):
            return
        if when == "setup":
            check_can_run_apart(item)
            self._verdict = self._play(item, nextitem)
        if self._verdict is None:
            if when == "call":
                refuse(item, "another plugin has replaced this test's setup, so its ranks never started.")
            return
        phase = self._verdict.phases[when]
        if when != "setup" or phase.outcome != "passed":
            self._show_output()
        for title, text in phase.sections:
            item.add_report_section(when, title, text)
        item.user_properties.extend(tuple(pair) for pair in phase.properties)  # type: ignore[misc]
        details_of(item).update(phase.details)
        if phase.outcome == "failed" and phase.exception:
            self._raised = rebuild(phase.exception)
            raise self._raised
        if phase.outcome in ("failed", "skipped", "xfailed"):
            outcome = {"failed": pytest.fail, "skipped": pytest.skip, "xfailed": pytest.xfail}[phase.outcome]
            self._raised = outcome.Exception(phase.message, pytrace=False)  # type: ignore[attr-defined]
            raise self._raised

    def _play(self, item: pytest.Item, nextitem: pytest.Item | None) -> Verdict:
        case, key = item.stash[CASE], self._key(item)
        assert key is not None
        once = _wants_new_processes(case)
        if key in self._teams and (once or not self._teams[key].team.is_ready()):
            self._close(key)
        running = self._teams.pop(key) if key in self._teams else self._start(item, case, key)
        team, folder, kept = self._teams[key] = running
        kept[:] = [] if once else _shared_parents(item.listchain()[:-1], nextitem)
        job = {
            "path": str(item.path),
            "names": names_in_file(item),
            "indices": case.verdict.devices,
            "keep": len(kept),
            "shared_path": str(self._launcher.new_folder("shared-"))
            if "hw_rank" in getattr(item, "fixturenames", ())
            else str(folder),
        }
        timeout = case.marked.timeout
        played = team.play(job, timeout, max(timeout or 0, self._engine.settings.probe_timeout))
        if once:
            self._close(key)
        self._output = played.ranks
        self._warn_again(item, played.ranks)
        return combine(played.ranks, str(item.path), played.timeout)

    def _start(self, item: pytest.Item, case: Case, key: _Key) -> _Running:
        inventory, folder = self._engine.inventory, self._launcher.new_folder("ranks-")
        children = self._launcher.start(inventory, case, key.indices, folder)
        if self._launcher.obstacle is not None:
            details_of(item)["notice"] = (
                f"ranks start as fresh interpreters, which is slower: {self._launcher.obstacle}"
            )
        devices = [inventory.device_string(key.backend, index) for index in key.indices]
        return _Running(Team(children, devices), folder, [])

    def _close(self, key: _Key, *, in_a_hurry: bool = False) -> None:
        running = self._teams.pop(key)
        self._close_errors += running.team.close(in_a_hurry=in_a_hurry)
        collect_from_ranks(running.folder)

    def _abandon(self) -> None:
        for key in list(self._teams):
            self._close(key, in_a_hurry=True)

    def _show_output(self) -> None:
        """Through our own streams, so that capture and `-s` treat it like any test's output."""
        ranks, self._output = self._output, []
        for rank in ranks:
            label = f"[rank {rank.rank}] " if len(ranks) > 1 else ""
            for stream, text in ((sys.stdout, rank.stdout), (sys.stderr, rank.stderr)):
                encoding = stream.encoding or "utf-8"
                lines = "".join(f"{label}{line}\n" for line in text.splitlines())
                stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))

    def _warn_again(self, item: pytest.Item, ranks: list[RankResult]) -> None:
        """The ranks have applied the filters, so these go straight to the summary."""
        for found in {json.dumps(each): each for rank in ranks for each in rank.warnings}.values():
            category: Any = getattr(builtins, found["category"], None) or getattr(pytest, found["category"], None)
            text = found["message"] if category else f"{found['category']}: {found['message']}"
            category = category or UserWarning
            message = warnings.WarningMessage(category(text), category, found["path"], found["line"])
            arguments = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def check_can_run_apart(item: pytest.Item) -> None:
    try:
        compat.check_for_ranks()
    except IncompatibleError as error:
        refuse(item, f"To run a test in another process, {error}")
    if "snapshot" in getattr(item, "fixturenames", ()) and item.config.getoption("update_snapshots", False):
        item.config.option.no_cleanup = True  # or syrupy would delete this test's snapshots as unused
        refuse(
            item,
            "syrupy writes snapshots when pytest ends, and does not see those of a test that runs in another process. "
            "Update this one while it is a plain test, or compare with hw_expected.",
        )


def _wants_new_processes(case: Case) -> bool:
    return case.marked.fresh or case.marked.isolated


def _shared_parents(parents: list[Any], nextitem: pytest.Item | None) -> list[Any]:
    needed = nextitem.listchain() if nextitem else []
    return [node for node in parents if node in needed]
