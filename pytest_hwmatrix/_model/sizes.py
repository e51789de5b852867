"""Memory sizes as people write them."""

import itertools
import re
from typing import NamedTuple

from pytest_hwmatrix._model.errors import InputError

_SIZE = re.compile(r"\s*([0-9]{1,20})(?:\.([0-9]{1,12}))?\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE | re.ASCII)


def parse_size(text: object) -> int:
    """Bytes in `"24GB"` (powers of 1000) or `"24GiB"` (powers of 1024)."""
    match = _SIZE.fullmatch(text) if isinstance(text, str) else None
    if match is None and isinstance(text, str) and _SIZE.fullmatch(f"{text.strip()}b") and text.strip()[-1].isalpha():
        stem = text.strip().upper().removesuffix("I")
        raise InputError(
            f"{text!r} could be either of two sizes. Write {stem}B for powers of 1000, or {stem}iB for 1024."
        )
    if match is None:
        raise InputError(f"{text!r} is not a size; give a unit, as in '24GB' (10^9) or '24GiB' (2^30).")
    whole, fraction, prefix, binary = match.groups(default="")
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    scale: int = 10 ** len(fraction)
    return int(whole + fraction) * unit // scale


def format_size(size: int) -> str:
    """Rounded down, so that a card just short of a requirement never seems to meet it."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size * 10 // scale / 10:.1f} {unit}"
    return f"{size} B"


class MemoryReading(NamedTuple):
    """In bytes. None where the backend can't tell."""

    current: int | None = 0
    #: On the fullest device, since the last reset.
    peak: int | None = 0
    #: For each device that has started: all that has ever been allocated there, and its peak.
    marks: tuple[tuple[int, int], ...] | None = ()

    def shows_use_since(self, earlier: "MemoryReading") -> bool | None:
        """A test may reset either mark. That sets the total to 0, and never raises the peak."""
        if self.marks is None or earlier.marks is None:
            return None
        pairs = itertools.zip_longest(self.marks, earlier.marks, fillvalue=(0, 0))
        return any(total not in (0, old_total) or peak > old_peak for (total, peak), (old_total, old_peak) in pairs)
