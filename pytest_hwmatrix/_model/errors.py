"""The errors that the user can correct."""

from typing import Any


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


def members_of(error: BaseException) -> tuple[BaseException, ...]:
    """Of an exception group, which Python 3.10 has only as a backport. Empty for any other exception."""
    return tuple(getattr(error, "exceptions", ())) if type(error).__name__.endswith("ExceptionGroup") else ()


def did_you_mean(name: str, choices: "list[str]") -> str:
    """A suggestion to append to an error about a misspelt name."""
    import difflib

    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.0)
    return f"did you mean {nearest[0]!r}?" if nearest else "there is nothing to choose from."
