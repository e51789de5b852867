"""A run's report files, from before its first test to its end, whatever that end is."""

import os
from collections.abc import Sequence
from os import getpid
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import LIVE_REPORTS_VARIABLE
from pytest_hwmatrix._model.secrets import Secrets
from pytest_hwmatrix._output.rescuer import Rescuer
from pytest_hwmatrix._output.writing import check_writable, unwritable, write_report
from pytest_hwmatrix._report.run import Journal, journals_of


class ReportFiles:
    """Report files that begin together. Until then, what an earlier run has left at their paths stays."""

    def __init__(self, paths: Sequence[Path], run_id: str, secrets: Secrets) -> None:
        self.paths = paths
        #: None until they have begun.
        self.journal: Journal | None = None
        self._secrets = secrets
        self._owner = getpid()
        self._is_finished = False
        # It starts now, before any test module can change how a process starts. It acts only on a journal of this run.
        first_journal = next(iter(journals_of(paths)))
        self._rescuer = Rescuer(run_id, first_journal, paths)
        self._inherited_live_reports = os.environ.get(LIVE_REPORTS_VARIABLE, "")
        live_reports = [self._inherited_live_reports, *map(os.path.realpath, paths)]
        os.environ[LIVE_REPORTS_VARIABLE] = os.pathsep.join(live_reports)

    def begin(self, heading: Json) -> None:
        """Replace the files with `heading`, which is the report without results. Raises `InputError`."""
        for path in self.paths:
            write_report(self._secrets.conceal_in(heading), path, "run")
        try:
            self.journal = Journal(self.paths, heading, self._secrets)
        except OSError as error:
            raise unwritable(Path(error.filename), error) from None

    def finish(self, report: Json) -> list[str]:
        """Write the files if they have begun, and return the errors."""
        is_fork = getpid() != self._owner  # a test's fork may go on running pytest
        if is_fork or self.journal is None:
            return []
        errors = []
        report = self._secrets.conceal_in(report)
        for path in self.paths:
            try:
                write_report(report, path, "run")
            except InputError as error:
                errors.append(f"error: {error}")
        self._is_finished = True
        self._rescuer.stop(rescue=False)
        if not errors:
            self.journal.remove()
        return errors

    def close(self) -> None:
        """Stop the rescuer. If pytest has given up without finishing, the reports get what the journal has."""
        if self.journal is not None:
            self.journal.close()
        os.environ[LIVE_REPORTS_VARIABLE] = self._inherited_live_reports
        if getpid() == self._owner and not self._is_finished:
            self._rescuer.stop(rescue=self.journal is not None)


def check_paths(reports: Sequence[Path]) -> None:
    """Raise `InputError` unless a run may write these reports and their journals."""
    for path in reports:
        check_writable(path, "run")
    for path in journals_of(reports):
        check_writable(path, "journal")
