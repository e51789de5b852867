"""Numbers, sizes and errors as people write and read them."""

import re
from collections.abc import Iterable

from pytest_hwmatrix._model.errors import InputError

_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_SIZE = re.compile(r"\s*([0-9]{1,20})(?:\.([0-9]{1,12}))?\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE | re.ASCII)


def count_of(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 test" and "2 tests"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def are_present(count: int, noun: str) -> str:
    return f"{count_of(count, noun)} {'is' if count == 1 else 'are'} present"


def listed(words: Iterable[object], conjunction: str = "and") -> str:
    """Join words as a sentence does, as in "a, b and c"."""
    *most, last = [str(word) for word in words] or [""]
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def one_line(text: str, limit: int = 400) -> str:
    """Collapse all white space, and cut the text to `limit` characters."""
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file or a driver can't steer a terminal."""
    if text.isprintable():
        return text
    return re.sub(_CONTROL, lambda match: match[0].encode("unicode_escape").decode(), text)


def describe_error(error: BaseException) -> str:
    """Describe an exception and its direct cause, on one line."""
    text = f"{type(error).__name__}: {error}"
    if error.__cause__ is not None:
        text += f" (caused by {type(error.__cause__).__name__}: {error.__cause__})"
    return one_line(text)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {listed(numbers)}"


def parse_size(text: object) -> int:
    """Return the bytes in `"24GB"` (powers of 1000) or `"24GiB"` (powers of 1024). Raises `InputError`."""
    match = _SIZE.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise InputError(_why_no_size(text))
    whole, fraction, prefix, binary = match.groups(default="")
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    unit: int = base**power
    scale: int = 10 ** len(fraction)
    return int(whole + fraction) * unit // scale


def _why_no_size(text: object) -> str:
    stem = text.strip() if isinstance(text, str) else ""
    lacks_only_the_b = stem[-1:].isalpha() and _SIZE.fullmatch(f"{stem}b")
    if not lacks_only_the_b:
        return f"{text!r} is not a size; give a unit, as in '24GB' (10^9) or '24GiB' (2^30)."
    stem = stem.upper().removesuffix("I")
    return f"{text!r} could be either of two sizes. Write {stem}B for powers of 1000, or {stem}iB for 1024."


def format_size(size: int) -> str:
    """Write a size rounded down, so that a card just short of a requirement never seems to meet it."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size * 10 // scale / 10:.1f} {unit}"
    return f"{size} B"
