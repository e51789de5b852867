"""Which children an exception is about, and which shells pass a child's failure on.

The exceptions of torch's launchers have process ids. A `CalledProcessError` has none, so it is given them when it is
made. This runs at the start of each Python child, so it imports little.
"""

import functools
import os
import subprocess
import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

__tracebackhide__ = True
#: The attribute in which a `CalledProcessError` keeps its children's ids.
_PIDS = "hwmatrix_pids"
_SHELLS = ("sh", "bash", "dash", "zsh")
#: After these, a shell's exit status is still that of the command that failed.
_HARMLESS_OPERATORS = ("&&", "<", ">", ">>", ">&")
#: With one of these as a command, it need not be.
_SHELL_WORDS = ("!", ".", "eval", "source", "trap")
_PUNCTUATION = "();<>|&\n"


class FailedChild(NamedTuple):
    """A process whose failure an exception reports."""

    pid: int
    #: Its launcher has ended it, because another had failed.
    was_stopped: bool = False


class _Started(NamedTuple):
    """What is kept of a `Popen`. The object itself would keep its pipes open."""

    command: Any
    thread: int
    status: int | None = None


#: This process's children that have failed or are still running, by id and oldest first.
_started: dict[int, _Started] = {}


def pids_of(error: BaseException) -> Sequence[int]:
    """Return the ids that a `CalledProcessError` was given when it was made."""
    pids: Sequence[int] = vars(error).get(_PIDS, ())
    return pids


def passes_failure_on(command: Sequence[str]) -> bool:
    """Say whether a process with this command line is a shell that must fail as soon as its child does.

    That holds for one command, or several joined by `&&`. Any other script may go on, and fail for its own reason.
    """
    import shlex

    if len(command) < 3 or os.path.basename(command[0]) not in _SHELLS or command[1] != "-c":
        return False
    script = command[2].replace("\\\n", "").strip()
    if "`" in script or "$(" in script:
        return False
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_PUNCTUATION)
    lexer.whitespace = " \t"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        words = list(lexer)
    except ValueError:  # a quote in a comment, say
        return False
    operators = [word for word in words if word and not word.strip(_PUNCTUATION)]
    if any(operator not in _HARMLESS_OPERATORS for operator in operators):
        return False
    commands = [word for index, word in enumerate(words) if index == 0 or words[index - 1] == "&&"]
    return not any(word in _SHELL_WORDS for word in commands)


def note_start(process: "subprocess.Popen[Any]") -> None:
    """Remember a child that this thread has just started."""
    _started.pop(process.pid, None)  # ids are reused, and the order matters
    _started[process.pid] = _Started(process.args, get_ident())


def forget_children(is_running: Callable[[int], bool]) -> None:
    """Forget the children that have ended, since they belong to a test that is over."""
    for pid in list(_started):
        if not is_running(pid):
            _started.pop(pid, None)


@functools.cache
def watch_failures() -> None:
    """From now on, note each child's exit status, and give each `CalledProcessError` the ids of its children."""
    original = subprocess.CalledProcessError.__init__

    @functools.wraps(original)
    def initialise(error: subprocess.CalledProcessError, *args: Any, **options: Any) -> None:
        original(error, *args, **options)
        maker = sys._getframe(1)
        has_waited = maker.f_globals is vars(subprocess) and maker.f_code.co_name in ("run", "check_call")
        vars(error)[_PIDS] = _pids_for(error, has_waited=has_waited)

    subprocess.CalledProcessError.__init__ = initialise  # type: ignore[method-assign,assignment]
    # asyncio and psutil wait for a child by themselves, and then set this attribute.
    subprocess.Popen.returncode = property(_get_status, _set_status)


def _pids_for(error: subprocess.CalledProcessError, *, has_waited: bool) -> list[int]:
    """Return the child that this thread has just started and waited for, or else all that the error may be about."""
    same_command = {pid: child for pid, child in _started.copy().items() if child.command == error.cmd}
    if has_waited:
        from_this_thread = [pid for pid, child in same_command.items() if child.thread == get_ident()]
        return from_this_thread[-1:]
    return [pid for pid, child in same_command.items() if child.status is not None and child.status == error.returncode]


def _get_status(process: Any) -> Any:
    return vars(process).get("returncode")


def _set_status(process: Any, status: Any) -> None:
    """Set a `Popen`'s `returncode`. Remember it if the child has failed, and forget the child if it has not."""
    vars(process)["returncode"] = status
    pid = vars(process).get("pid", 0)
    child = _started.get(pid)
    if child is None or status is None:
        return
    if status == 0:
        _started.pop(pid, None)
    else:
        _started[pid] = child._replace(status=status)
