"""The heading of a section in the known-failures file: where its entries apply."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from pytest_hwmatrix._model.backends import check_name
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._select.patterns import (
    check_specifier,
    is_arch_suffix,
    is_specifier,
    matches,
    read_arch_suffix,
    release_of,
)
from pytest_hwmatrix._vendors.base import vendor_of

_VERSIONED = ("torch", "driver", "nccl")
_TERM = re.compile(r"(\w+) ?(.*)")


class Situation(NamedTuple):
    """Where a test runs."""

    backend: str
    #: Of the devices that it may be on. A term holds if it does for all.
    archs: tuple[str | None, ...]
    versions: Mapping[str, str | None]
    runner: str
    is_simulated: bool


class Requirement(NamedTuple):
    #: A backend, one of `_VERSIONED`, "runner" or "simulated".
    subject: str
    pattern: str = ""

    def holds(self, situation: Situation) -> bool:
        if self.subject == "simulated":
            return situation.is_simulated
        if self.subject == "runner":
            return _plain(situation.runner) == self.pattern
        if self.subject in _VERSIONED:
            version = release_of(situation.versions.get(self.subject))
            return version is not None and matches(version, self.pattern)
        if self.subject != situation.backend:
            return False
        if not self.pattern:
            return True
        return bool(situation.archs) and all(
            arch is not None and matches(arch, self.pattern) for arch in situation.archs
        )


Section = frozenset[Requirement]
SIMULATED = Requirement("simulated")


def parse_section(text: str, known_backends: Collection[str] | None) -> Section:
    """`text` is what the brackets hold. Without `known_backends`, any name may be one. Raises `InputError`."""
    # The comma in "torch>=2.6,<2.9" does not end a term.
    terms = [term.strip() for term in re.split(r",(?! ?[<>=!~])", _plain(text))]
    section = frozenset(_parse_term(term, known_backends) for term in terms if term not in ("*", "default"))
    backends = sorted({term.subject for term in section} - {*_VERSIONED, "runner", "simulated"})
    if len(backends) > 1:
        raise InputError(
            f"all terms must hold, and no test is on both {backends[0]} and {backends[1]}. Give each a section."
        )
    return section


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _parse_term(term: str, known_backends: Collection[str] | None) -> Requirement:
    subject, rest = match.groups() if (match := _TERM.fullmatch(term)) else ("", "")
    if subject == "runner" and rest.startswith("=") and rest.strip("= "):
        return Requirement(subject, rest.lstrip("= "))
    if subject in _VERSIONED:
        return Requirement(subject, check_specifier(rest))
    if subject == "simulated" and not rest:
        return SIMULATED
    if subject in ("", "runner", "simulated") or not is_arch_suffix(rest):
        raise InputError(f"{term!r} is no condition.")
    if known_backends is not None:
        check_name(subject, known_backends)
    pattern = read_arch_suffix(rest)
    if pattern and (mistake := vendor_of(subject).arch_mistake(pattern, is_specifier(pattern))):
        raise InputError(mistake)
    return Requirement(subject, pattern)
