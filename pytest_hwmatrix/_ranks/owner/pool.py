"""Runs tests on ranks that we start, and keeps those that the next tests can use."""

import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._ranks import replay
from pytest_hwmatrix._ranks.coverage import collect_from_ranks
from pytest_hwmatrix._ranks.owner.launcher import launcher_of
from pytest_hwmatrix._ranks.owner.team import Console, Team, WatchLimits
from pytest_hwmatrix._ranks.replay import Replay, names_in_file
from pytest_hwmatrix._ranks.results import TeamResult
from pytest_hwmatrix._ranks.starting import LaunchError, again_after_cooldown
from pytest_hwmatrix._state import CASE, Case, Context, abort_test, case_of
from pytest_hwmatrix._vendors.lookup import vendor_of

_IDLE_TEAM_LIMIT = 3


class _TeamKey(NamedTuple):
    backend: str
    indices: tuple[int, ...]
    #: None for the single process of a test that is not distributed.
    world_size: int | None
    collective: str | None


class _LiveTeam(NamedTuple):
    team: Team
    folder: Path
    #: The nodes whose fixtures its ranks still hold, from the session down.
    kept: list[Any]


class RankPool:
    def __init__(self, context: Context) -> None:
        self._context, self._launcher = context, launcher_of(context.config, context.settings)
        self._launcher.remember_environment()
        #: Least recently used first.
        self._teams: dict[_TeamKey, _LiveTeam] = {}
        self._close_errors: list[str] = []
        #: For the next report, if a conftest file has ended a rank's session with a failing exit status.
        self._news = Details()
        #: For each backend, when ranks last ended without closing their collective library.
        self._killed_at: dict[str, float] = {}
        context.config.add_cleanup(self._abandon)

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> Replay | None:
        if self._context.config.getoption("setuponly", False):
            return None
        _refuse_if_unfit(item)
        case, console = item.stash[CASE], Console(self._context.config)
        if not case.marked.init_group and case.backend in self._killed_at:
            # The test itself would meet the error, and a test is never run twice.
            time.sleep(vendor_of(case.backend).seconds_until_start(time.monotonic() - self._killed_at[case.backend]))
        result = again_after_cooldown(case.backend, lambda: self._run_once(item, nextitem, console), _start_errors)
        return Replay(item, result, [console.refusal, self._launcher.notice])

    def _run_once(self, item: pytest.Item, nextitem: pytest.Item | None, console: Console) -> TeamResult:
        case = item.stash[CASE]
        key, is_single_use = _key_of(case), _wants_new_processes(case)
        if key in self._teams and (is_single_use or not self._teams[key].team.is_ready()):
            self._close(key)
        team, folder, kept = self._teams[key] = self._teams.pop(key) if key in self._teams else self._start(case, key)
        kept[:] = [] if is_single_use else _shared_parents(item.listchain()[:-1], nextitem)
        shared_path = self._launcher.new_folder("shared-") if "hw_rank" in getattr(item, "fixturenames", ()) else folder
        job: dict[str, Any] = {"path": str(item.path), "names": names_in_file(item), "keep": len(kept)}
        job["marks"] = replay.describe_marks(item)
        timeout = case.marked.timeout
        limits = WatchLimits(
            max(timeout or 0, self._context.settings.probe_timeout), timeout, case.marked.check_collectives
        )
        result = team.run(job | {"shared_path": str(shared_path)}, limits, console)
        if is_single_use or (vendor_of(case.backend).needs_orderly_exit() and _start_errors(result)):
            self._close(key)
        return result

    @property
    def hold_devices(self) -> bool:
        return any(map(self._needs_its_lease, self._teams))

    def dismiss_idle(
        self, nextitem: pytest.Item | None, may_keep_cards: Callable[[], bool], details: Details
    ) -> list[str]:
        """Called after every test. Returns the errors of the fixtures that this tears down."""
        case = case_of(nextitem)
        wanted = _key_of(case) if case and not _wants_new_processes(case) else None
        for position, (key, live) in enumerate(reversed(list(self._teams.items()))):
            is_in_the_way = self._needs_its_lease(key) and not (key == wanted and may_keep_cards())
            shared = _shared_parents(live.kept, nextitem)
            if nextitem is None or not live.team.is_reusable or is_in_the_way or position >= _IDLE_TEAM_LIMIT:
                self._close(key)
            elif shared != live.kept:  # a test of this process was the last of their class or module
                live.kept[:] = shared
                self._close_errors += live.team.tear_down_to(len(shared))
        details.add(self._news)
        errors, self._close_errors, self._news = self._close_errors, [], Details()
        return errors

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """The template answers once, so this process has to hear it, and not one of pytest-forked's children."""
        if item.config.getoption("forked", False) or item.get_closest_marker("forked"):
            self._launcher.forker(self._context.inventory)
        return (yield)

    # Innermost, so that the ranks' lines are in before pytest-cov reports. For runs that end early.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._abandon()

    def _needs_its_lease(self, key: _TeamKey) -> bool:
        return key.backend != "cpu" and (
            key.world_size is not None or self._context.inventory.is_exclusive(key.backend)
        )

    def _start(self, case: Case, key: _TeamKey) -> _LiveTeam:
        inventory, folder = self._context.inventory, self._launcher.new_folder("ranks-")
        try:
            children = self._launcher.start(inventory, case, key.world_size, folder)
        except LaunchError as error:
            abort_test(f"The ranks {error}")
        return _LiveTeam(Team(children, case.devices[: len(children)], folder), folder, [])

    def _close(self, key: _TeamKey, *, quickly: bool = False) -> None:
        live = self._teams.pop(key)
        self._close_errors += live.team.close(quickly=quickly)
        if live.team.verdict is not None:
            status, said = live.team.verdict
            notice = f"in a rank, a conftest file's pytest_sessionfinish has set the exit status to {status}."
            self._news.exit_status = status
            self._news.add_notice(one_line(f"{notice} {said}"))
        if not live.team.is_in_step:
            self._killed_at[key.backend] = time.monotonic()
        collect_from_ranks(live.folder)

    def _abandon(self) -> None:
        for key in list(self._teams):
            self._close(key, quickly=True)


def _key_of(case: Case) -> _TeamKey:
    size = len(case.verdict.devices) if case.needs.world_size == "all" else case.needs.world_size
    return _TeamKey(case.backend, case.verdict.devices, size, case.needs.collective)


def _start_errors(result: TeamResult) -> list[str]:
    """Those that ranks met before any had begun the test."""
    has_begun = any(rank.started for rank in result.ranks)
    return [] if has_begun else [phase.text for rank in result.ranks for phase in rank.phases]


def _refuse_if_unfit(item: pytest.Item) -> None:
    try:
        _compat.check_for_ranks()
    except IncompatibleError as error:
        abort_test(f"To run a test in another process, {error}")


def _wants_new_processes(case: Case) -> bool:
    """A script that makes its own group expects a new process, and a port that nobody has used."""
    return case.marked.fresh or case.marked.isolated or not case.marked.init_group


def _shared_parents(parents: list[Any], nextitem: pytest.Item | None) -> list[Any]:
    needed = nextitem.listchain() if nextitem else []
    return [node for node in parents if node in needed]
