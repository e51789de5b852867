"""The exception that a child died of, and whether that is why its test failed."""

import itertools
import os
import re
import subprocess
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import psutil

from pytest_hwmatrix._model.errors import last_own_place
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._ranks.results import has_lost_a_peer
from pytest_hwmatrix._simulate.children import SCRIPT_NAMES
from pytest_hwmatrix._simulate.limits import limit_behind

_OF_LAUNCHERS = ("CalledProcessError", "ChildFailedError", "ProcessRaisedException")
#: How a test asks for an exit status, or for a call that returns one.
_READS_STATUS = re.compile(r"\b(returncode|exitcode|exit_code|(system|call|wait|poll)\()")


class Death(NamedTuple):
    #: Its own, and then those of its ancestors.
    pids: Sequence[int]
    error: str
    #: The end of its traceback, as its own output has it.
    last_line: str
    text: str
    #: (path, line), outermost first.
    frames: Sequence[tuple[str, int]]
    script: str | None
    limit: str | None
    has_lost_a_peer: bool
    #: Its exception is a launcher's, which says that a child has failed.
    passes_on: bool

    @classmethod
    def of(cls, error: BaseException) -> "Death":
        frames = list(traceback.walk_tb(error.__traceback__))
        scripts = [each.f_code.co_filename for each, _ in frames if each.f_globals.get("__name__") in SCRIPT_NAMES]
        return cls(
            pids=[os.getpid(), *(parent.pid for parent in psutil.Process().parents())],
            error=describe_error(error),
            last_line=f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": "),
            text="".join(traceback.format_exception(error)),
            frames=[(os.path.abspath(frame.f_code.co_filename), line) for frame, line in frames],
            script=os.path.abspath(scripts[-1]) if scripts else None,
            limit=limit_behind(error),
            has_lost_a_peer=has_lost_a_peer(error),
            passes_on=type(error).__name__ in _OF_LAUNCHERS,
        )

    def place(self, root: Path) -> str | None:
        lines = [line for path, line in self.frames if path == self.script]
        in_script = place_in_script(self.script, lines[-1]) if self.script and lines else None
        return last_own_place(self.frames, root) or in_script


def place_in_script(path: str, line: int) -> str | None:
    """For one outside the project, which is installed or temporary. It is the same on every machine."""
    parts = PurePath(path).parts
    start = max((at + 1 for at, part in enumerate(parts) if part in ("site-packages", "dist-packages")), default=-1)
    return f"{'/'.join(parts[start:])}:{line}" if os.path.isfile(path) else None


def first_causes(deaths: Sequence[Death]) -> list[Death]:
    """Those that every process between has passed on, less those launchers and the ranks that lost a peer."""
    launchers = {death.pids[0] for death in deaths if death.passes_on}
    between = [(death, set(itertools.takewhile(os.getpid().__ne__, death.pids[1:]))) for death in deaths]
    reaching = [(death, pids) for death, pids in between if pids <= launchers]
    explained = {pid for _, pids in reaching for pid in pids}
    own = [death for death, _ in reaching if death.pids[0] not in explained]
    return [death for death in own if not death.has_lost_a_peer] or own


def behind(error: BaseException, statement: str, deaths: Sequence[Death], started: Sequence[Any]) -> list[Death]:
    """The deaths from which a test's failure follows. `statement` raised it, and `started` are the test's `Popen`s."""
    failed = [process for process in started if process.returncode]
    for each in _chain(error):
        if isinstance(each, subprocess.CalledProcessError):
            pids = [process.pid for process in failed if process.args == each.cmd][-1:]
            return first_causes([death for death in deaths if not set(pids).isdisjoint(death.pids)])
    words = "\n".join(map(str, _chain(error)))
    if quoted := [death for death in deaths if death.last_line in words]:
        families = [process.pid for process in failed if any(process.pid in death.pids for death in quoted)]
        return first_causes([death for death in deaths if not families or not set(families).isdisjoint(death.pids)])
    # It has only an exit status to go by, so no other process may have given one.
    is_only_failure = all(any(process.pid in death.pids for death in deaths) for process in failed)
    return first_causes(deaths) if is_only_failure and _reads_a_failed_process(error, statement) else []


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _reads_a_failed_process(error: BaseException, statement: str) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = [frame.f_locals.get(name) for frame in frames[-1:] for name in re.findall(r"\w+", statement)]
    return bool(_READS_STATUS.search(statement)) or any(
        value.exitcode if isinstance(value, BaseProcess) else value.returncode
        for value in values
        if isinstance(value, subprocess.CompletedProcess | subprocess.Popen | BaseProcess)
    )
