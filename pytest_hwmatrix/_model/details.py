"""What we read from pytest's reports, and what we add to them."""

import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from pytest_hwmatrix._model.codec import Json

#: The details that a rank measures, and that a result keeps.
MEASUREMENTS = ("peak_memory_bytes", "leaked_bytes", "context_lost", "touched", "also_used", "limits")
#: And all that its owner is told.
FROM_RANKS = (*MEASUREMENTS, "on_other_cards", "notices")


class Details:
    """What we know of a test beside its outcome.

    The fields that have been set are a plain dict. That is the attribute `hwmatrix` of pytest's reports, and so
    crosses from an xdist worker or a rank as it is.
    """

    #: It has a case, though perhaps no backend; and its markers are without a mistake.
    has_case: bool = False
    has_needs: bool = False
    backend: str | None = None
    by_default: bool = False
    smoke: bool = False
    smoke_run: Json | None = None
    #: It ran in other processes.
    elsewhere: bool = False
    shared_device: bool = False
    #: Of a skip; and, from a rank, the reason if all its subtests were skipped.
    category: str | None = None
    only_skips: str | None = None
    #: The kind of its entry in the known-failures file.
    known: str | None = None
    #: Of a failure. No xfail excuses one that is refused, since the test did not run.
    where: str | None = None
    #: What went wrong in a process that the test started. It is for the reason, and goes no further.
    cause: str | None = None
    refused: bool = False
    crashed: bool = False
    unexpected_pass: bool = False
    touched: bool | None = None
    #: The accelerators, other than its own backend, on which it has allocated memory.
    also_used: Sequence[str] = ()
    peak_memory_bytes: int | None = None
    leaked_bytes: int | None = None
    context_lost: bool = False
    limits: Sequence[str] = ()
    #: The ranks that allocated on another rank's card.
    on_other_cards: Sequence[int] = ()
    #: News for the whole run: lines for the summary, an exit status, and the inventory once a card has failed.
    notices: Sequence[str] = ()
    exit_status: int = 0
    inventory: Json | None = None

    def __init__(self, fields: Json | None = None) -> None:
        self.__dict__ = {} if fields is None else fields

    def add(self, later: "Details") -> None:
        """Take over later details. They win, except that notices add up and the first failure keeps its place."""
        where = self.where
        notices = self.notices
        vars(self).update(vars(later))
        if where:
            self.where = where
        if notices:
            self.notices = list(dict.fromkeys([*notices, *later.notices]))

    def add_notice(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices = [*self.notices, notice]

    def only(self, names: Container[str]) -> Json:
        return {name: value for name, value in vars(self).items() if name in names}


def details_of(report: object) -> Details:
    """What is set on them stays on the report."""
    return Details(vars(report).setdefault("hwmatrix", {}))


def skip_reason(longrepr: Any) -> str:
    return str(longrepr[2] if isinstance(longrepr, tuple | list) else longrepr).removeprefix("Skipped: ")


def crash_message(longrepr: Any) -> str:
    """The exception alone. A traceback may show variables, and a report must not."""
    if (crash := getattr(longrepr, "reprcrash", None)) is not None:
        return str(crash.message)
    lines = str(getattr(longrepr, "errorstring", None) or longrepr).strip().splitlines() or [""]
    raised = [line[1:].strip() for line in lines if line.startswith("E ")]
    return raised[-1] if raised else lines[0]


def is_subtest(report: Any) -> bool:
    """pytest's own class, or that of pytest-subtests."""
    return type(report).__name__ in ("SubtestReport", "SubTestReport")


def only_skips(subtests: Sequence[Any]) -> str | None:
    """The reason, if a test had subtests and none of them ran."""
    if not subtests or not all(report.skipped and not hasattr(report, "wasxfail") for report in subtests):
        return None
    reason = getattr(subtests[0], "hwmatrix_blanked", None) or skip_reason(subtests[0].longrepr)
    return f"all its subtests were skipped: {reason}"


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
