"""Results as they come, in a file beside the report, so that a run that dies has lost none.

One JSON object per line. The first is the report as it was written before the tests. Each later one has one key:
`update` (fields of the report), `started` (a node id) or `result`.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from os import getpid
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import create_like, read_bytes
from pytest_hwmatrix._model.secrets import Secrets
from pytest_hwmatrix._process.channel import to_json
from pytest_hwmatrix._report.recorder import new_result
from pytest_hwmatrix._system import remove_file

_DIED = "pytest was killed or crashed"


def journal_of(report: Path) -> Path:
    target = Path(os.path.realpath(report))
    return target.with_name(f"{target.name}.journal")


def journals_of(reports: Sequence[Path]) -> dict[Path, Path]:
    """Those that a run keeps, each with its report."""
    mergeable = [path for path in reports if path.suffix.lower() == ".json"]
    return {journal_of(report): report for report in mergeable or reports[:1]}


class Journal:
    """Unbuffered, so that each line is with the kernel when the call returns. Raises `OSError` if it can't start."""

    def __init__(self, reports: Sequence[Path], heading: Json, secrets: Secrets) -> None:
        journals = journals_of(reports)
        self.paths, self._owner, self._secrets = list(journals), getpid(), secrets
        for path, report in journals.items():
            path.unlink(missing_ok=True)
            create_like(path, report)
        self._files = [path.open("wb", buffering=0) for path in self.paths]
        self._append(to_json(secrets.conceal_in(heading)))

    def update(self, **fields: object) -> None:
        self._append(to_json({"update": self._secrets.conceal_in(fields)}))

    def started(self, nodeid: str) -> None:
        self._append(f'{{"started": {to_json(self._secrets.conceal_in_id(nodeid))}}}')

    def result(self, result: Json) -> None:
        self._append(f'{{"result": {to_json(self._secrets.conceal_in(result))}}}')

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def remove(self) -> None:
        self.close()
        for path in self.paths:
            remove_file(path)

    def _append(self, line: str) -> None:
        if getpid() != self._owner:  # a test's fork that went on running pytest
            return
        data = line.encode() + b"\n"
        try:
            for file in self._files:
                file.write(data)
        except OSError:
            # A full disk must not stop the tests. What is there stays true, and the final report says if it lasts.
            self.close()


def recover(journal: Path, run_id: object) -> Json | None:
    """The report of a run that died. None if there is no journal of that run."""
    if not journal.is_file():
        return None
    events, lines = [], read_bytes(journal).splitlines()
    with contextlib.suppress(ValueError, RecursionError):  # the last line may have been cut short
        for line in lines:
            events.append(json.loads(line))
    if not events or not isinstance(events[0], dict) or events[0].get("run_id") != run_id:
        return None
    try:
        return _replay(events[0], events[1:])
    except (KeyError, TypeError, AttributeError, ValueError):
        raise InputError(f"{journal} is damaged. Remove it to merge the report without its results") from None


def _replay(report: Json, events: list[Json]) -> Json:
    results: dict[str, Json] = {}
    running: dict[str, None] = {}
    for event in events:
        if "started" in event:
            running[event["started"]] = None
        elif "result" in event:
            results[event["result"]["nodeid"]] = event["result"]
            running.pop(event["result"]["nodeid"], None)
        else:
            report |= event["update"]
            results |= {result["nodeid"]: result for result in event["update"].get("results", ())}
    for nodeid in running:
        result = results.setdefault(nodeid, new_result(nodeid, nodeid, None))
        result.update(outcome="error", category=None, crashed=True, reason=f"{_DIED} while this test was running")
    reason = f"{_DIED} in {', '.join(running)}" if running else f"{_DIED} while no test was running"
    duration = round(sum(result["duration"] for result in results.values()), 3)
    return report | {"incomplete_reason": reason, "duration": duration, "results": list(results.values())}
