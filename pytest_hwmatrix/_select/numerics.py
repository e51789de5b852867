"""Chooses values by backend: the tolerances of `hw_assert_close`, and the entries of `hw_expected`."""

import enum
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from pytest_hwmatrix._model.backends import check_name, normalise
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.needs import dtype_name
from pytest_hwmatrix._select import patterns

T = TypeVar("T")
_ANY = "*"
_FORM = "Each line is 'BACKEND DTYPE rtol=R atol=A', where * stands for any, as in 'npu float16 rtol=1e-2 atol=1e-3'."
_KEY = re.compile(r"\s*(\w+)\s*(.*?)\s*")


class Tolerance(NamedTuple):
    """One line of the `hw_tolerances` setting. Its backend and its dtype may each be "*"."""

    backend: str
    dtype: str
    #: None keeps torch's default.
    rtol: float | None
    atol: float | None
    line: str


def parse_tolerances(lines: Iterable[str], known: Collection[str]) -> list[Tolerance]:
    """Parse the `hw_tolerances` setting. `known` are the backends beyond the table. Raises `InputError`."""
    tolerances = []
    for line in lines:
        without_comment = line.partition("#")[0]
        words = re.sub(r"\s*=\s*", "=", without_comment).split()
        if not words:
            continue
        try:
            tolerances.append(_parse_tolerance(words, line, known))
        except InputError as error:
            raise InputError(f"hw_tolerances, in the line {line!r}: {error} {_FORM}") from None
    return tolerances


def _parse_tolerance(words: list[str], line: str, known: Collection[str]) -> Tolerance:
    """Parse the words of one line."""
    if len(words) < 3:
        raise InputError("something is missing.")
    backend = normalise(words[0])
    dtype = _ANY if words[1] == _ANY else dtype_name(words[1])
    if backend != _ANY:
        check_name(backend, known)
    values: dict[str, float] = {}
    for word in words[2:]:
        name, _, number = word.partition("=")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if name not in ("rtol", "atol") or name in values or not 0 <= value < math.inf:
            raise InputError(f"{word!r} is not rtol= or atol=, given once, with a number of 0 or more.")
        values[name] = value
    return Tolerance(backend, dtype, values.get("rtol"), values.get("atol"), line)


def tolerance_for(tolerances: Sequence[Tolerance], backend: str, dtype: str) -> Tolerance | None:
    """Return the line that applies, if any. A named backend beats a named dtype, and a later line an earlier one."""
    # Integers stay exact unless a line names their dtype.
    is_inexact = "float" in dtype or "complex" in dtype
    dtypes = (dtype, _ANY) if is_inexact else (dtype,)
    for wanted_backend in (backend, _ANY):
        for wanted_dtype in dtypes:
            for tolerance in reversed(tolerances):
                if tolerance.backend == wanted_backend and tolerance.dtype == wanted_dtype:
                    return tolerance
    return None


def pick_expected(entries: Mapping[str, T], backend: str, arch: str | None, known: Collection[str]) -> T:
    """Return the entry whose key fits this backend and architecture most closely. Raises `InputError`.

    Every key is checked, so that a typo shows on every machine.
    """
    fitting: dict[str, _Specificity] = {}
    for key in entries:
        specificity = _specificity(_parse_key(key, known), backend, arch)
        if specificity is not None:
            fitting[key] = specificity
    here = f"{backend} (architecture {arch})" if arch else backend
    if not fitting:
        keys = ", ".join(map(repr, entries)) or "none"
        raise InputError(f"hw_expected needs an entry for {here}; found only {keys}. Add {backend!r} or 'default'.")
    highest = max(fitting.values())
    best = [key for key, specificity in fitting.items() if specificity == highest]
    if len(best) > 1:
        raise InputError(f"hw_expected: {best[0]!r} and {best[1]!r} fit {here} equally well. Narrow one of them.")
    return entries[best[0]]


class _Key(NamedTuple):
    """A key of `hw_expected`."""

    #: None for "default".
    backend: str | None
    #: A specifier or a glob for the architecture. It is empty if any will do.
    pattern: str = ""


class _KeyKind(enum.IntEnum):
    """The kinds of key, from the least specific to the most."""

    DEFAULT = enum.auto()
    BACKEND = enum.auto()
    ARCH_RANGE = enum.auto()
    ARCH_WILDCARD = enum.auto()
    ARCH_NAME = enum.auto()


class _Specificity(NamedTuple):
    """How closely a key fits. The greatest wins, field by field."""

    kind: _KeyKind
    #: The number of a range's bounds, or the length of a name.
    detail: int = 0
    #: The distance from the architecture to a range's nearest bound, negated.
    nearness: float = 0


def _parse_key(key: object, known: Collection[str]) -> _Key:
    """Parse and check a key. Raises `InputError`."""
    match = _KEY.fullmatch(key) if isinstance(key, str) else None
    try:
        if match is None or not patterns.is_arch_suffix(match[2]):
            raise InputError("keys look like 'cuda>=9.0', 'rocm:gfx94*', 'cuda' or 'default'.")
        backend = normalise(match[1])
        suffix = match[2]
        if backend == "default" and not suffix:
            return _Key(None)
        check_name(backend, known)
        pattern = patterns.read_arch_suffix(suffix)
        if pattern:
            patterns.check_arch(backend, pattern)
    except InputError as error:
        raise InputError(f"hw_expected, in the key {key!r}: {error}") from None
    return _Key(backend, pattern)


def _specificity(key: _Key, backend: str, arch: str | None) -> _Specificity | None:
    """Say how closely a key fits this backend and architecture. None if it does not fit."""
    if key.backend is None:
        return _Specificity(_KeyKind.DEFAULT)
    if key.backend != backend:
        return None
    if not key.pattern:
        return _Specificity(_KeyKind.BACKEND)
    if arch is None or not patterns.matches(arch, key.pattern):
        return None
    if not patterns.is_specifier(key.pattern):
        return _specificity_of_name(key.pattern)
    clauses = [clause.strip() for clause in key.pattern.split(",")]
    for clause in clauses:
        if clause.startswith("=="):
            return _specificity_of_name(clause)
    bounds = [_as_number(clause.lstrip("<>=!~ ")) for clause in clauses]
    distance = min(abs(_as_number(arch) - bound) for bound in bounds)
    return _Specificity(_KeyKind.ARCH_RANGE, len(clauses), -distance)


def _specificity_of_name(pattern: str) -> _Specificity:
    kind = _KeyKind.ARCH_WILDCARD if "*" in pattern else _KeyKind.ARCH_NAME
    return _Specificity(kind, len(pattern))


def _as_number(version: str) -> float:
    """Turn a version into a number that keeps its order, as 8.6 into 8.006."""
    parts = (patterns.release_of(version) or "0").split(".")
    return sum(int(part) / 1000.0**place for place, part in enumerate(parts))
