"""Runs in each rank: an ordinary pytest session that collects and runs only what the parent sends."""

import importlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import pytest

from pytest_hwmatrix import _compat, _syrupy
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.inventory import Inventory, Rank
from pytest_hwmatrix._model.secret_watch import for_the_report
from pytest_hwmatrix._process import worker
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.worker import arm_stack_dumps, flush_output, leave
from pytest_hwmatrix._ranks import coverage, replay
from pytest_hwmatrix._ranks.rank import runner
from pytest_hwmatrix._ranks.rank.debugger import Debugger
from pytest_hwmatrix._ranks.rank.finder import Finder, TestNotFoundError
from pytest_hwmatrix._ranks.rank.runner import TestInRank, failed_to_start
from pytest_hwmatrix._ranks.results import Phase, TrailWriter, Warned, has_lost_a_peer, label_of, trail_path
from pytest_hwmatrix._select.verdict import Verdict
from pytest_hwmatrix._stash import ACTIVATE, RANK_JOB, STALE_REPORTS_HANDLED
from pytest_hwmatrix._state import CASE, Case, case_of
from pytest_hwmatrix._vendors.lookup import vendor_of

if TYPE_CHECKING:
    from pytest_hwmatrix._ranks.rank.observer import Observer
    from pytest_hwmatrix._stash import Runtime

# The parent holds every deadline, and the group outlives many tests.
_GROUP_TIMEOUT = 24 * 3600.0
# The parent alone distributes, measures and writes files. Options that don't exist are left out.
_PARENTS_OPTIONS: dict[str, Any] = {
    "numprocesses": None,
    "dist": "no",
    "tx": [],
    "distload": False,
    "looponfail": False,
    "cov_source": [],
    "capture": "no",
    "debug": None,
    "maxfail": 0,
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "setupshow"), False),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "json_report", "pastebin", "allure_report_dir")),
    "log_file": os.devnull,
    "forked": False,
    "pyargs": False,
}


def main(channel: Channel, job: Json) -> NoReturn:
    runner.seed_anew()
    sys.argv[:] = job["argv"]
    measuring = coverage.start_in_rank(job["coverage"], job["folder"]) if job["coverage"] else None
    for module in job["preload"]:
        importlib.import_module(module)
    finder = Finder(len(set(job["indices"])) if job["masked_inventory"] else 0 if job["hides_gpus"] else None)
    # This returns only if pytest could not start, and has then said why.
    leave(int(pytest.main(job["args"], plugins=[finder, RankSession(channel, job, finder, measuring)])) or 1)


class RankSession:
    def __init__(self, channel: Channel, job: Json, finder: Finder, measuring: Any) -> None:
        self._channel, self._job, self._finder, self._measuring = channel, job, finder, measuring
        self._group: object = None
        self._trail = TrailWriter(trail_path(job["folder"], job["rank"]))
        self._debugger = Debugger(channel, label_of(job["rank"], job["world_size"] or 1))
        self._observer: Observer | None = None
        self._warnings: list[Warned] = []
        self._keep: pytest.Item | pytest.Collector | None = None
        #: The last test has run, and has left nothing behind.
        self._is_clean = False

    def pytest_addoption(self, pluginmanager: pytest.PytestPluginManager) -> None:
        cast(pytest.Config, pluginmanager.get_plugin("pytestconfig")).stash[STALE_REPORTS_HANDLED] = True

    # Outermost, to come before capture and pytest-cov read their options.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early_config.stash[RANK_JOB] = self._job
        self._override(vars(early_config.known_args_namespace))
        if "PYTEST_XDIST_WORKER" in os.environ:
            early_config.pluginmanager.register(_WorkerIdentity())
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._override(vars(config.option))
        return (yield)

    def _override(self, options: dict[str, Any]) -> None:
        own = {"basetemp": os.path.join(self._job["folder"], f"rank-{self._job['rank']}"), **self._job["options"]}
        options.update({name: value for name, value in (_PARENTS_OPTIONS | own).items() if name in options})

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Only the tests may write to the rank's output. pytest needs a reporter all the same."""
        if config.pluginmanager.unregister(name="terminalreporter") is None:
            return
        nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 - open for the life of the process
        config.pluginmanager.register(pytest.TerminalReporter(config, nowhere), "terminalreporter")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        """Never returns, so that no plugin gets to write its end-of-run files from a rank."""
        runtime = session.config.stash[ACTIVATE]()
        arm_stack_dumps()
        pass_on_logs(session.config, self._trail.note)
        session.config.pluginmanager.register(self._debugger)
        while order := self._channel.receive():
            if order["do"] == "run":
                with self._debugger.available():
                    self._serve(runtime, session, order)
            else:
                self._tear_down(runtime, session, order)
        leave(0)

    def _tear_down(self, runtime: "Runtime", session: pytest.Session, order: Json) -> None:
        self._keep = self._keep.listchain()[order["keep"] - 1] if self._keep and order["keep"] else None
        error, lost_peer, exit_status = None, False, 0
        try:
            _compat.tear_down_to(session, self._keep)
            if order["do"] == "close":
                exit_status = _compat.finish_for_conftests(session)
                _compat.raise_end_of_run_errors(session.config)
            if order.get("in_step") and self._observer is not None:
                from pytest_hwmatrix._ranks.group import close_group

                close_group(self._job["backend"])
        except BaseException as raised:  # the parent reports it
            error = for_the_report(traceback.format_exc())
            lost_peer = has_lost_a_peer(raised)
        if order["do"] != "close":
            runtime.start_lifecycle().give_back_memory()
        self._save_coverage()
        if order["do"] == "close":
            worker.run_exit_handlers()
        flush_output()
        self._channel.send(error=error, lost_peer=lost_peer, exit_status=exit_status)

    def _serve(self, runtime: "Runtime", session: pytest.Session, order: Json) -> None:
        self._warnings, self._is_clean, lifecycle = [], False, runtime.start_lifecycle()
        try:
            self._join(runtime.context.inventory)
            item = self._finder.find(session, order)
        except Exception as error:
            self._send_phase(failed_to_start(error, str(error) if isinstance(error, TestNotFoundError) else None))
        else:
            item.stash[CASE] = self._placed(case_of(item) or lifecycle.assign(item), runtime.context.inventory, order)
            self._finder.overrule_skips(item)
            replay.apply_marks(item, order["marks"])
            self._keep = item.listchain()[order["keep"] - 1] if order["keep"] else None
            self._trail.note("started")
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        usable = self._is_clean and not lifecycle.has_lost_a_context
        self._save_coverage()
        flush_output()
        state = (runner.group_state(self._group) if self._group is not None else {}) if usable else None
        self._channel.send(event="finished", warnings=self._warnings, group_state=state)

    def _join(self, inventory: Inventory) -> None:
        job = self._job
        if job["threads"] and "torch" in sys.modules and not self._finder.has_collected:
            sys.modules["torch"].set_num_threads(job["threads"])
        if job["world_size"] is None or self._observer is not None:
            return
        from pytest_hwmatrix._ranks import group
        from pytest_hwmatrix._ranks.rank import observer
        from pytest_hwmatrix._torch import devices

        devices.ensure_backend(job["backend"], inventory.backend(job["backend"]).loader)
        rank, size = job["rank"], job["world_size"]
        group.keep_stores_on_loopback()
        if job["init_group"]:
            store = group.file_store(os.path.join(job["folder"], "store"), size)
            self._group = group.join_group(
                job["backend"], job["index"], job["collective"], store, rank, size, _GROUP_TIMEOUT
            )
            job["index"] = job["indices"][rank] = group.index_in_group(job["backend"], job["index"])
        self._observer = observer.Observer(rank, size)
        self._observer.listener = self._trail.note

    def _placed(self, case: Case, inventory: Inventory, order: Json) -> Case:
        """On the devices that the parent has chosen."""
        job, backend = self._job, self._job["backend"]
        devices = [inventory.device_string(backend, index) for index in job["indices"]]
        devices[job["rank"]] = vendor_of(backend).own_device_string(job["index"])
        case = case._replace(verdict=Verdict(backend, tuple(job["indices"])), devices=tuple(devices))
        if job["world_size"] is None:
            return case
        rank = Rank(
            rank=job["rank"],
            local_rank=job["local_rank"],
            world_size=job["world_size"],
            device=devices[job["rank"]],
            collective=job["collective"],
            shared_path=Path(order["shared_path"]),
        )
        return case._replace(rank=rank)

    # Reached through the hook, so that warning filters and assertion rewriting are in force.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        self._is_clean = TestInRank(item, self._keep, self._send_phase, self._trail.note).run()
        _syrupy.write_from_rank(item.config, Path(self._job["folder"]))
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._trail.note("timeout", settings.timeout)
        return True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """The parent sees only that this rank has ended, and shows what it wrote."""
        frames = traceback.format_tb(excinfo.tb)[-2:]
        remedy = "This ends only the rank. To end the run, do it in a test or a hook of pytest's own process."
        print(*frames, f"{excinfo.typename}: {excinfo.value}\n{remedy}", sep="", file=sys.stderr)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """pytest would show it through the reporter, which in a rank writes nowhere."""
        frames = traceback.extract_tb(excinfo.tb)
        hook = next((at for at in reversed(range(len(frames))) if frames[at].name.startswith("pytest_")), 0)
        print(*traceback.format_list(frames[hook:]), excinfo.exconly(), sep="", file=sys.stderr)
        if frames[hook].name in ("pytest_configure", "pytest_sessionstart"):
            print(
                f"Each rank is a pytest session of its own, so {frames[hook].name} runs again in it. Put what must "
                'happen once under `if "LOCAL_RANK" not in os.environ`, or into a session fixture.',
                file=sys.stderr,
            )

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found = warning_message
            self._warnings.append((str(found.message), found.category.__name__, found.filename, found.lineno))

    def _send_phase(self, phase: Phase) -> None:
        if self._observer is not None and self._observer.notice is not None:
            Details(phase.details).add_notice(self._observer.notice)
        if phase.outcome != "passed":
            self._save_coverage()  # this rank may be stopped before it finishes
        self._trail.note("result", vars(phase))

    def _save_coverage(self) -> None:
        if self._measuring is not None:
            self._measuring.save()


def pass_on_logs(config: pytest.Config, note: Callable[[str, str], None]) -> None:
    if (handlers := _compat.log_handlers(config)) is None:
        return
    for_report, live = handlers

    def keep(record: logging.LogRecord) -> bool:
        note("log", for_report.format(record))
        return True

    def show(record: logging.LogRecord) -> bool:
        note("live log", live.format(record))
        return False

    for_report.addFilter(keep)
    if isinstance(live, logging.StreamHandler):  # without log_cli, it is one that does nothing
        live.addFilter(show)


class _WorkerIdentity:
    """xdist's fixtures, as the worker that started the rank has them."""

    @pytest.fixture(scope="session")
    @classmethod
    def worker_id(cls) -> str:
        return os.environ["PYTEST_XDIST_WORKER"]

    @pytest.fixture(scope="session")
    @classmethod
    def testrun_uid(cls) -> str:
        return os.environ["PYTEST_XDIST_TESTRUNUID"]
