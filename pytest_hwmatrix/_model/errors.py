"""The errors that the user can correct, and where an exception has come from."""

import functools
import opcode
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from traceback import walk_tb  # bound now, since a test may mock it
from typing import Any

_OURS = Path(__file__).parents[1]
#: Gives the exceptions to which one leads on.
Links = Callable[[BaseException], list[BaseException]]


class InputError(ValueError):
    """A bad option, marker or file. The message is complete, so callers show it without a traceback."""


class IncompatibleError(InputError):
    """A private name of another package is gone, or no longer does what it did."""

    def __init__(self, needed: str, package: str) -> None:
        from importlib.metadata import version

        super().__init__(
            f"pytest-hwmatrix {version('pytest-hwmatrix')} needs {needed}, and {package} {version(package)} does not "
            f"have that. Upgrade pytest-hwmatrix, or go back to an earlier {package}."
        )


def private_attribute(owner: Any, path: str, package: str) -> Any:
    """`owner.path`, where `path` may have dots, and `package` is the distribution that may drop it."""
    found = owner
    try:
        for name in path.split("."):
            found = getattr(found, name)
    except AttributeError:
        raise IncompatibleError(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}", package) from None
    return found


def is_instance(error: BaseException, *classes: str) -> bool:
    """Do as `isinstance` does, by the classes' full names. Their modules may be absent, or a test may mock them."""
    return any(f"{kind.__module__}.{kind.__name__}" in classes for kind in type(error).__mro__)


def members_of(error: BaseException) -> tuple[BaseException, ...]:
    """Of an exception group, which Python 3.10 has only as a backport. Empty for any other exception."""
    return tuple(getattr(error, "exceptions", ())) if type(error).__name__.endswith("ExceptionGroup") else ()


def direct_causes(error: BaseException) -> list[BaseException]:
    """Return the members of an exception group, or else the exception that this one was raised `from`."""
    members = members_of(error)
    if members:
        return list(members)
    return [] if error.__cause__ is None else [error.__cause__]


def _all_links(error: BaseException) -> list[BaseException]:
    links = [*members_of(error), error.__cause__, error.__context__]
    return [link for link in links if link is not None]


def exception_chain(error: BaseException, links: Links = _all_links) -> Iterator[BaseException]:
    """Yield an exception and all that is chained to it, depth first and each once, even if the chain is a cycle.

    By default that is every cause, context and member of a group. `links` narrows it.
    """
    waiting = [error]
    seen = set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.extend(reversed(links(each)))


def root_causes(
    error: BaseException, is_root: Callable[[BaseException], bool], links: Links = direct_causes
) -> list[BaseException]:
    """Return the exceptions of one kind that account for the whole of `error`, which may itself be one.

    There are none if some part of it, such as one member of a group, does not lead to such an exception.
    """

    def links_above_roots(each: BaseException) -> list[BaseException]:
        return [] if is_root(each) else links(each)

    chain = list(exception_chain(error, links_above_roots))
    effects: dict[int, list[BaseException]] = {id(each): [] for each in chain}
    for each in chain:
        for cause in links_above_roots(each):
            effects[id(cause)].append(each)
    roots = list(filter(is_root, chain))
    explained = {id(each) for root in roots for each in exception_chain(root, lambda cause: effects[id(cause)])}
    return roots if len(explained) == len(chain) else []


def message_of(error: BaseException) -> str:
    """Return `str(error)`, or the placeholder that a traceback shows if the exception's own `__str__` raises."""
    try:
        return str(error)
    except Exception:  # that is the test's own code, and its failure is reported all the same
        return "<exception str() failed>"


def did_you_mean(name: str, choices: "list[str]") -> str:
    """A suggestion to append to an error about a misspelt name."""
    import difflib

    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else "none has a name like it."


def last_own_place(frames: Iterable[tuple[str, int]], root: Path) -> str | None:
    """`frames` are (path, line), outermost first."""
    places = [f"{own}:{line}" for path, line in frames if (own := _within_project(path, root))]
    return places[-1] if places else None


def modules_passed_by(error: BaseException) -> list[str]:
    """Of each frame in its traceback, outermost first."""
    return [str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__)]


def is_raised_by_torch(error: BaseException) -> bool:
    """By torch's Python, or by compiled code. No `raise` or `assert` of anybody else has worded it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    is_statement = opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not is_statement or modules_passed_by(error)[-1].partition(".")[0] == "torch"


@functools.cache
def _within_project(path: str, root: Path) -> str | None:
    """A virtual environment often lies within the root too."""
    file = Path(os.path.normpath(root / path))
    if not file.is_relative_to(root) or file.is_relative_to(_OURS) or not path or path.startswith("<"):
        return None
    inner = file.relative_to(root)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(inner.parts)
    return inner.as_posix() if not is_installed and os.path.isfile(file) else None
