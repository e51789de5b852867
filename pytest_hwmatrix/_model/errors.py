"""The errors that the user can correct."""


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


def did_you_mean(name: str, choices: "list[str]") -> str:
    """A suggestion to append to an error about a misspelt name."""
    import difflib

    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.0)
    return f"did you mean {nearest[0]!r}?" if nearest else "there is nothing to choose from."
