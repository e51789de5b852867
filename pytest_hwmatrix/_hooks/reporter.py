"""The header, the summary, the report files and the exit status. Never in a worker or a rank."""

import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._hooks.options import named_reports, report_path, usage_errors
from pytest_hwmatrix._model.codec import Json, decode, encode
from pytest_hwmatrix._model.files import is_live_report
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.public_ids import public_ids
from pytest_hwmatrix._model.secret_watch import current_watch
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._process.environment import claim_torchrun
from pytest_hwmatrix._report import summary
from pytest_hwmatrix._report.hardware import header_lines
from pytest_hwmatrix._report.recorder import FAILURES, RAN, Recorder, counts_for
from pytest_hwmatrix._select.verdict import Variant
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._state import Context
from pytest_hwmatrix._syrupy import SnapshotKeeper, has_syrupy

if TYPE_CHECKING:
    from pytest_hwmatrix._model.terms import Term
    from pytest_hwmatrix._output.run_files import ReportFiles
    from pytest_hwmatrix._report.run import Journal
    from pytest_hwmatrix._select.contract import Breach, Contract
    from pytest_hwmatrix._smoke.outcome import SmokeRun

_Exit = pytest.ExitCode
_COUNTED = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")
_INTERNAL_ERROR = "pytest had an internal error"
_UNFINISHED = "pytest ended before it could write its results"


class Reporter:
    """Gathers the results of a run, and writes them to the terminal and to the report files."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        """Raises `InputError` for a report that could not be written."""
        self._config, self._settings = config, settings
        self._recorder = Recorder(self._keep_result)
        self._files: list[ReportFiles] = []
        #: Those of them that have not begun, since they would replace earlier reports.
        self._waiting: ReportFiles | None = None
        self._watch = current_watch() if settings.report else None
        self._snapshots = SnapshotKeeper(config, settings.extra_backends) if has_syrupy(config) else None
        self._provisional_ids: dict[str, str] = {}
        self._run_id = os.urandom(8).hex()
        self._running: dict[str, None] = {}
        self._started = time.monotonic()
        self._header_shown = bool(config.getoption("no_header", False))
        self._results: list[Json] = []
        self._closing_lines: list[str] = []
        self._interruption: str | None = None
        self._inventory: Inventory | None = None
        self._contract: Contract | None = None
        self._smoke_runs: list[SmokeRun] = []
        #: Why no test may run, other than for the contract.
        self._halt: str | None = None
        self._known: Json | None = None
        paths = [report_path(config, name) for name in settings.report]
        paths = [path for path in paths if not is_live_report(path)]
        if (job := claim_torchrun()) is not None and job.rank != 0:
            paths = []
            _compat.stop_writing_junit(config)
        named = named_reports(config) if paths else set()
        #: Earlier reports that the command line does not name. Only a run of some test replaces them.
        self._earlier = [path for path in paths if path.exists() and path not in named]
        self._paths = [path for path in paths if path not in self._earlier]
        if paths:
            from pytest_hwmatrix._output.run_files import check_paths

            check_paths(self._paths)
            if self._is_meant_to_run_tests:
                check_paths(self._earlier)

    def take_inventory(self, inventory: Inventory) -> None:
        self._inventory = self._inventory or inventory

    def take_manifest(self, manifest: Json) -> None:
        self._recorder.take_manifest(manifest)
        if self._watch is not None:
            self._watch.secrets.take_ids(manifest["blanked_ids"])
        for journal in self._journals():
            self._bring_up_to_date(journal)
        if any(map(_is_news, self._recorder.results)):
            self._replace_earlier_reports()

    def take_findings(self, findings: Json) -> None:
        """Of collection."""
        self._recorder.notices |= dict.fromkeys(findings["notices"])
        self._known = findings["known"]

    def check_promises(self, context: Context, terms: "list[Term]") -> bool:
        """Whether the machine has what `--hw-default-backend` and `--hw-expect` say. Raises `InputError`."""
        name = self._settings.default_backend
        if name and (lack := context.matrix.judge(Needs(), Variant(name)).reason):  # skipping everything would be green
            self._halt = f"--hw-default-backend={name} {lack}. Run `hwmatrix doctor`, or name another backend."
        if terms:
            from pytest_hwmatrix._smoke.hooks import check_contract

            self._contract, self._smoke_runs = check_contract(context, terms)
            for journal in self._journals():
                journal.update(contract=self._contract.to_json(), smoke=encode(self._smoke_runs))
        return not (self._halt or self._breaches)

    def begin(self) -> None:
        """From here on, the reports get every result however pytest ends. Raises `InputError`."""
        if self._paths:
            self._add_files(self._paths).begin(self._document(_UNFINISHED))
        if self._earlier and self._is_meant_to_run_tests:
            self._waiting = self._add_files(self._earlier)

    def show_header(self) -> None:
        """For xdist's controller, whose status line has to be overwritten first."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and (lines := self.pytest_report_collectionfinish()):
            if reporter.isatty:
                reporter.rewrite("", erase=True)
                reporter.write("\r")
            for line in lines:
                reporter.write_line(line)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running[nodeid] = None
        if self._watch is not None and not self._recorder.has_manifest and nodeid not in self._provisional_ids:
            # A remote xdist worker sends its list last. Until then, only the secrets of this process are known.
            self._provisional_ids |= public_ids([nodeid], os.environ, taken=self._provisional_ids.values())
            self._watch.secrets.take_ids(self._provisional_ids)
        for journal in self._journals():
            journal.started(nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._running.pop(nodeid, None)

    def pytest_report_collectionfinish(self) -> list[str]:
        # Scripts read the output of `--collect-only -q` as a list of ids.
        is_id_list = self._config.option.collectonly and self._config.get_verbosity() < 0
        if self._header_shown or self._inventory is None or is_id_list:
            return []
        self._header_shown = True
        return header_lines(self._inventory)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._recorder.take_collection(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._recorder.take(report)
        if self._snapshots is not None:
            self._snapshots.take(report)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        where = f" in {', '.join(self._running)}" if self._running else ""
        self._interruption = (str(excinfo.value) or "it was interrupted from the keyboard") + where

    def pytest_internalerror(self) -> None:
        self._interruption = _INTERNAL_ERROR

    # Innermost, so that the terminal's own wrapper prints its summary afterwards.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._results = self._recorder.finish()
            self._smoke_runs += self._decoded_smoke_runs()
            self._settle_exit_status(session)
            errors = self._finish_files(session)
            self._closing_lines = [printable(line) for line in errors or (f"report: {path}" for path in self._paths)]
            if self._config.get_verbosity() >= 0:  # scripts read the output of `--collect-only -q`
                self._closing_lines += [printable(f"kept, as this runs no test: {path}") for path in self._earlier]
            session.exitstatus = session.exitstatus or (_Exit.TESTS_FAILED if errors else _Exit.OK)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        evidence = self._inventory.evidence if self._inventory else "real"
        verbosity, shown = self._config.get_verbosity(), [] if self._config.option.collectonly else self._results
        lines = summary.terminal_summary(shown, evidence, self._aside(), verbosity)
        if self._smoke_runs:
            from pytest_hwmatrix._smoke import outcome

            label = "" if evidence == "real" else f"{evidence} "
            describe = outcome.describe if verbosity > 0 else outcome.brief
            lines += ["", *(f"smoke test, {label}{describe(run)}" for run in self._smoke_runs)]
        breaches = [f"--hw-expect is not met: {each}" for each in self._breaches]
        breaches += ["To check each layer of this machine, run `hwmatrix doctor`."] if breaches else []
        if self._halt:
            breaches.append(self._halt)
        if not (lines or breaches or self._closing_lines):
            return
        terminalreporter.write_sep("=", "hwmatrix" if evidence == "real" else f"hwmatrix ({evidence})")
        for line in [*self.pytest_report_collectionfinish(), *lines, *self._closing_lines]:
            terminalreporter.write_line(line)
        for breach in breaches:
            terminalreporter.write_line(printable(breach), red=True, bold=True)

    def _aside(self) -> Json:
        """What the summaries show beside the results."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        stats = terminal.stats if terminal and self._mode == "run" else None
        totals = stats and {
            outcome: sum(getattr(report, "count_towards_summary", True) for report in stats.get(outcome, ()))
            for outcome in _COUNTED
        }
        strays = [{"nodeid": nodeid, "ranks": ranks} for nodeid, ranks in self._recorder.on_other_cards.items()]
        return {"totals": totals, "on_other_cards": strays, "known": self._known, "notes": list(self._recorder.notices)}

    @property
    def _mode(self) -> str:
        if self._settings.plan is not None:
            return "plan"
        runs_nothing = self._config.option.collectonly or self._config.getoption("setuponly", False)
        return "collect-only" if runs_nothing else "run"

    @property
    def _breaches(self) -> "tuple[Breach, ...]":
        return self._contract.breaches if self._contract else ()

    @property
    def _is_meant_to_run_tests(self) -> bool:
        lists_fixtures = any(self._config.getoption(name, False) for name in ("showfixtures", "show_fixtures_per_test"))
        return self._mode == "run" and not lists_fixtures

    def _add_files(self, paths: list[Path]) -> "ReportFiles":
        from pytest_hwmatrix._output.run_files import ReportFiles

        assert self._watch is not None
        files = ReportFiles(paths, self._run_id, self._watch.secrets)
        self._config.add_cleanup(files.close)
        self._files.append(files)
        return files

    def _journals(self) -> "Iterator[Journal]":
        if self._watch is not None:
            self._watch.catch_up()
        for files in self._files:
            if files.journal is not None:
                yield files.journal

    def _bring_up_to_date(self, journal: "Journal") -> None:
        recorder = self._recorder
        journal.update(results=recorder.results, requirements=recorder.requirements, scope=encode(recorder.scope))

    def _replace_earlier_reports(self) -> None:
        files = self._waiting
        if files is None:
            return
        self._waiting = None
        with usage_errors():
            files.begin(self._document(_UNFINISHED))
        assert files.journal is not None
        self._bring_up_to_date(files.journal)
        self._paths = [*self._paths, *self._earlier]
        self._earlier = []

    def _keep_result(self, result: Json) -> None:
        if _is_news(result):
            self._replace_earlier_reports()
        for journal in self._journals():
            journal.result(result)
            if self._recorder.smoke_runs and result.get("smoke"):
                journal.update(smoke=encode(self._smoke_runs) + self._recorder.smoke_runs)

    def _finish_files(self, session: pytest.Session) -> list[str]:
        """Writes the reports that have begun, and returns the errors."""
        if not self._paths or self._watch is None:
            return []
        self._watch.catch_up()
        report = self._document(self._why_incomplete(session)) | {"_aside": self._aside()}
        return [error for files in self._files for error in files.finish(report)]

    def _decoded_smoke_runs(self) -> "list[SmokeRun]":
        if not self._recorder.smoke_runs:
            return []
        from pytest_hwmatrix._smoke.outcome import SmokeRun

        return [decode(SmokeRun, run) for run in self._recorder.smoke_runs]

    def _settle_exit_status(self, session: pytest.Session) -> None:
        if session.exitstatus not in (_Exit.OK, _Exit.NO_TESTS_COLLECTED, _Exit.TESTS_FAILED):
            return
        if self._interruption == _INTERNAL_ERROR:  # xdist exits with 0 if all its workers have one while they collect
            session.exitstatus = _Exit.INTERNAL_ERROR
            return
        tests = [result for result in self._results if not result.get("smoke") and not result.get("collector")]
        selected = any(result["outcome"] != "deselected" for result in tests)
        if self._mode == "plan" and selected and session.exitstatus == _Exit.NO_TESTS_COLLECTED:
            has_errors = any(result["outcome"] == "error" for result in tests)
            session.exitstatus = _Exit.TESTS_FAILED if has_errors else _Exit.OK
        if self._mode == "run":
            passed_with_smoke = self._settings.smoke and session.exitstatus == _Exit.OK
            if passed_with_smoke and session.testscollected <= sum("smoke" in each for each in self._results):
                session.exitstatus = _Exit.NO_TESTS_COLLECTED
            met_limits = any(result.get("limits") for result in self._results)
            if met_limits and session.exitstatus == _Exit.OK and not any(each["outcome"] in RAN for each in tests):
                session.exitstatus = _Exit.NO_TESTS_COLLECTED
                self._recorder.notices["no test ran, for the limits of the simulation, so the exit status is 5."] = None
            if self._recorder.exit_status and session.exitstatus != _Exit.TESTS_FAILED:
                session.exitstatus = self._recorder.exit_status
            if self._contract is not None and not (self._breaches or self._halt):
                self._contract = self._contract._replace(breaches=_idle_backends(self._contract, tests))
        if self._halt is not None or self._breaches:
            session.exitstatus = _Exit.TESTS_FAILED

    def _why_incomplete(self, session: pytest.Session) -> str | None:
        unfinished = self._mode == "run" and any(result["outcome"] == "not-run" for result in self._results)
        causes = [
            self._recorder.incomplete_reason,
            self._interruption,
            self._halt,
            None if self._recorder.has_manifest else "collection did not finish",
            "pytest was given bad arguments" if session.exitstatus == _Exit.USAGE_ERROR else None,
        ]
        if unfinished:
            if stop := session.shouldfail or session.shouldstop:
                causes.append(str(stop))
            causes.append("--hw-expect is not met" if self._breaches else "not every test was run")
        return next(filter(None, causes), None)

    def _document(self, why_incomplete: str | None) -> Json:
        from pytest_hwmatrix._report.run import new_report

        assert self._inventory is not None
        return new_report(
            decode(Inventory, self._recorder.inventory) if self._recorder.inventory else self._inventory,
            self._config.rootpath,
            run_id=self._run_id,
            runner=self._settings.runner_name,
            mode=self._mode,
            narrowed=any("::" in each for each in self._config.args) or bool(self._config.getoption("lf", False)),
            scope=encode(self._recorder.scope),
            complete=why_incomplete is None,
            incomplete_reason=why_incomplete,
            duration=round(time.monotonic() - self._started, 3),
            contract=self._contract and self._contract.to_json(),
            smoke=encode(self._smoke_runs),
            requirements=self._recorder.requirements,
            results=self._results,
        )


def _is_news(result: Json) -> bool:
    """Whether a result outdates an earlier report: it is a failure, or that of a selected test of the suite."""
    if result["outcome"] in FAILURES:
        return True
    return result["outcome"] != "deselected" and not result.get("collector") and not result.get("smoke")


def _idle_backends(contract: "Contract", tests: list[Json]) -> "tuple[Breach, ...]":
    from pytest_hwmatrix._select.contract import Breach

    used = {counts_for(result) for result in tests if result["outcome"] in RAN}
    cause = (
        "its tests were skipped or deselected, never used it, or have none of our markers and fixtures. "
        "For an unmarked suite, pass --hw-default-backend or --hw-device-param."
    )
    return tuple(Breach(name, f"that no test ran on {name}", cause) for name in contract.backends if name not in used)
