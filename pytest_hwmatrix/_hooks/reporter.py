"""The header, the summary, the report files and the exit status. Never in a worker or a rank."""

import os
import time
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._hooks.options import keeps_earlier_reports
from pytest_hwmatrix._model.codec import Json, decode, encode
from pytest_hwmatrix._model.files import is_live_report
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._process.environment import claim_torchrun
from pytest_hwmatrix._report import summary
from pytest_hwmatrix._report.hardware import header_lines
from pytest_hwmatrix._report.recorder import RAN, Recorder, counts_for
from pytest_hwmatrix._select.verdict import Cell
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._state import Context
from pytest_hwmatrix._syrupy import SnapshotKeeper, has_syrupy

if TYPE_CHECKING:
    from pytest_hwmatrix._output.run_files import ReportFiles
    from pytest_hwmatrix._select.contract import Breach, Contract, Term
    from pytest_hwmatrix._smoke.results import SmokeRun

_Exit = pytest.ExitCode
_COUNTED = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")
_INTERNAL_ERROR = "pytest had an internal error"


class Reporter:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        """Raises `InputError` for a report that could not be written."""
        self._config, self._settings = config, settings
        self._recorder = Recorder(self._keep_result)
        self._files: ReportFiles | None = None
        self._snapshots = SnapshotKeeper(config, settings.extra_backends) if has_syrupy(config) else None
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
        paths = [config.invocation_params.dir / os.path.expanduser(path) for path in settings.report]
        self._paths = [path for path in paths if not is_live_report(path)]
        #: Reports of a real run, which one that runs nothing leaves alone.
        self._kept = [path for path in self._paths if path.exists() and keeps_earlier_reports(config)]
        self._paths = [path for path in self._paths if path not in self._kept]
        if (job := claim_torchrun()) is not None and job.rank != 0:
            self._paths = []
            _compat.stop_writing_junit(config)
        if self._paths:
            from pytest_hwmatrix._output.run_files import check_paths

            check_paths(self._paths)

    def take_inventory(self, inventory: Inventory) -> None:
        self._inventory = self._inventory or inventory

    def take_manifest(self, manifest: Json) -> None:
        self._recorder.take_manifest(manifest)
        if self._files is not None:
            self._files.journal.update(
                results=self._recorder.results,
                requirements=self._recorder.requirements,
                scope=encode(self._recorder.scope),
            )

    def take_findings(self, findings: Json) -> None:
        """Of collection."""
        self._recorder.notices |= dict.fromkeys(findings["notices"])
        self._known = findings["known"]

    def check_promises(self, context: Context, terms: "list[Term]") -> bool:
        """Whether the machine has what `--hw-default-backend` and `--hw-expect` say. Raises `InputError`."""
        name = self._settings.default_backend
        if name and (lack := context.matrix.judge(Needs(), Cell(name)).reason):  # skipping everything would be green
            self._halt = f"--hw-default-backend={name} {lack}. Run `hwmatrix doctor`, or name another backend."
        if terms:
            from pytest_hwmatrix._smoke.plugin import check_contract

            self._contract, self._smoke_runs = check_contract(context, terms)
            if self._files is not None:
                self._files.journal.update(contract=self._contract.to_json(), smoke=encode(self._smoke_runs))
        return not (self._halt or self._breaches)

    def begin(self) -> None:
        """From here on, the reports get every result however pytest ends. Raises `InputError`."""
        if self._paths:
            from pytest_hwmatrix._output.run_files import ReportFiles

            self._files = ReportFiles(self._paths, self._document("pytest ended before it could write its results"))
            self._config.add_cleanup(self._files.close)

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
        if self._files is not None:
            self._files.journal.started(nodeid)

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
            errors = []
            if self._files is not None:
                errors = self._files.finish(self._document(self._why_incomplete(session)) | {"_aside": self._aside()})
            self._closing_lines = [printable(line) for line in errors or (f"report: {path}" for path in self._paths)]
            if self._config.get_verbosity() >= 0:  # scripts read the output of `--collect-only -q`
                self._closing_lines += [printable(f"kept, as this runs no test: {path}") for path in self._kept]
            session.exitstatus = session.exitstatus or (_Exit.TESTS_FAILED if errors else _Exit.OK)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        evidence = self._inventory.evidence if self._inventory else "real"
        verbosity, shown = self._config.get_verbosity(), [] if self._config.option.collectonly else self._results
        lines = summary.terminal_summary(shown, evidence, self._aside(), verbosity)
        if self._smoke_runs:
            from pytest_hwmatrix._smoke import results

            label = "" if evidence == "real" else f"{evidence} "
            describe = results.describe if verbosity > 0 else results.brief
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

    def _keep_result(self, result: Json) -> None:
        if self._files is not None:
            self._files.journal.result(result)
            if self._recorder.smoke_runs and result.get("smoke"):
                self._files.journal.update(smoke=encode(self._smoke_runs) + self._recorder.smoke_runs)

    def _decoded_smoke_runs(self) -> "list[SmokeRun]":
        if not self._recorder.smoke_runs:
            return []
        from pytest_hwmatrix._smoke.results import SmokeRun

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


def _idle_backends(contract: "Contract", tests: list[Json]) -> "tuple[Breach, ...]":
    from pytest_hwmatrix._select.contract import Breach

    used = {counts_for(result) for result in tests if result["outcome"] in RAN}
    cause = (
        "its tests were skipped or deselected, never used it, or have none of our markers and fixtures. "
        "For an unmarked suite, pass --hw-default-backend or --hw-device-param."
    )
    return tuple(Breach(name, f"that no test ran on {name}", cause) for name in contract.backends if name not in used)
