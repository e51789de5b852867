"""The error for mistakes that the user can correct."""


class InputError(ValueError):
    """A bad option, marker or file. The message is complete, so callers show it without a traceback."""


def did_you_mean(name: str, choices: "list[str]") -> str:
    """A suggestion to append to an error about a misspelt name."""
    import difflib

    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.0)
    return f"did you mean {nearest[0]!r}?" if nearest else "there is nothing to choose from."
