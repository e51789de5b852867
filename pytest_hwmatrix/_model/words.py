"""Small helpers for messages."""

import re
from collections.abc import Iterable

_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def are_present(count: int, noun: str) -> str:
    return f"{count_of(count, noun)} {'is' if count == 1 else 'are'} present"


def listed(words: Iterable[object], conjunction: str = "and") -> str:
    *most, last = [str(word) for word in words] or [""]
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def one_line(text: str, limit: int = 400) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file or a driver can't steer a terminal."""
    if text.isprintable():
        return text
    return re.sub(_CONTROL, lambda match: match[0].encode("unicode_escape").decode(), text)


def describe_error(error: BaseException) -> str:
    """An exception and its root cause, on one line."""
    text = f"{type(error).__name__}: {error}"
    if error.__cause__ is not None:
        text += f" (caused by {type(error.__cause__).__name__}: {error.__cause__})"
    return one_line(text)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {listed(numbers)}"
