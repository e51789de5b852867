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
    def __init__(self, paths: Sequence[Path], heading: Json) -> None:
        """`heading` is the report without results. Raises `InputError`."""
        self._paths, self._owner, self._finished = paths, getpid(), False
        self._secrets = Secrets(os.environ)
        for path in paths:
            write_report(self._secrets.conceal_in(heading), path, "run")
        try:
            self.journal = Journal(paths, heading, self._secrets)
        except OSError as error:
            raise unwritable(Path(error.filename), error) from None
        self._rescuer = Rescuer(heading["run_id"], self.journal.paths[0], paths)
        self._inherited = os.environ.get(LIVE_REPORTS_VARIABLE, "")
        os.environ[LIVE_REPORTS_VARIABLE] = os.pathsep.join([self._inherited, *map(os.path.realpath, paths)])

    def finish(self, report: Json) -> list[str]:
        """Returns the errors."""
        if getpid() != self._owner:  # a test's fork that went on running pytest
            return []
        errors, report = [], self._secrets.conceal_in(report)
        for path in self._paths:
            try:
                write_report(report, path, "run")
            except InputError as error:
                errors.append(f"error: {error}")
        self._finished = True
        self._rescuer.stop(rescue=False)
        if not errors:
            self.journal.remove()
        return errors

    def close(self) -> None:
        """If pytest has given up without finishing its session, the reports get what the journal has."""
        self.journal.close()
        os.environ[LIVE_REPORTS_VARIABLE] = self._inherited
        if getpid() == self._owner and not self._finished:
            self._rescuer.stop(rescue=True)


def check_paths(reports: Sequence[Path]) -> None:
    for path in reports:
        check_writable(path, "run")
    for path in journals_of(reports):
        check_writable(path, "journal")
