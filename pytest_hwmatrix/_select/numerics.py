"""Choosing by backend: the tolerances of `hw_assert_close`, and the entries of `hw_expected`."""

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
    backend: str
    dtype: str
    #: None keeps torch's default.
    rtol: float | None
    atol: float | None
    line: str


def parse_tolerances(lines: Iterable[str], known: Collection[str]) -> list[Tolerance]:
    tolerances = []
    for line in lines:
        try:
            if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
                tolerances.append(_parse_tolerance(words, line, known))
        except InputError as error:
            raise InputError(f"hw_tolerances, in the line {line!r}: {error} {_FORM}") from None
    return tolerances


def _parse_tolerance(words: list[str], line: str, known: Collection[str]) -> Tolerance:
    if len(words) < 3:
        raise InputError("something is missing.")
    backend, dtype = normalise(words[0]), words[1] if words[1] == _ANY else dtype_name(words[1])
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
    """A named backend beats a named dtype, and a later line beats an earlier one."""
    # Integers stay exact unless a line names their dtype.
    dtypes = (dtype, _ANY) if "float" in dtype or "complex" in dtype else (dtype,)
    fitting = [each for each in tolerances if each.backend in (backend, _ANY) and each.dtype in dtypes]
    return max(reversed(fitting), key=lambda each: (each.backend != _ANY, each.dtype != _ANY), default=None)


def pick_expected(entries: Mapping[str, T], backend: str, arch: str | None, known: Collection[str]) -> T:
    """Every key is checked, so that a typo shows on every machine."""
    ranked = [(rank, key) for key in entries if (rank := _specificity(key, backend, arch, known)) is not None]
    here = f"{backend} (architecture {arch})" if arch else backend
    if not ranked:
        raise InputError(
            f"hw_expected needs an entry for {here}; found only {', '.join(map(repr, entries)) or 'none'}. "
            f"Add {backend!r} or 'default'."
        )
    best = [key for rank, key in ranked if rank == max(ranked)[0]]
    if len(best) > 1:
        raise InputError(f"hw_expected: {best[0]!r} and {best[1]!r} fit {here} equally well. Narrow one of them.")
    return entries[best[0]]


def _specificity(key: object, backend: str, arch: str | None, known: Collection[str]) -> tuple[float, ...] | None:
    """Higher is more specific. None if the key does not fit."""
    match = _KEY.fullmatch(key) if isinstance(key, str) else None
    name, pattern = (normalise(match[1]), match[2]) if match else ("", "")
    try:
        if not match or not patterns.is_arch_suffix(pattern):
            raise InputError("keys look like 'cuda>=9.0', 'rocm:gfx94*', 'cuda' or 'default'.")
        if (name, pattern) == ("default", ""):
            return (0,)
        check_name(name, known)
        if pattern := patterns.read_arch_suffix(pattern):
            patterns.check_arch(name, pattern)
    except InputError as error:
        raise InputError(f"hw_expected, in the key {key!r}: {error}") from None
    if name != backend or (pattern and (arch is None or not patterns.matches(arch, pattern))):
        return None
    if not pattern:
        return (1,)
    if not patterns.is_specifier(pattern):
        return _specificity_of_name(pattern)
    clauses = [clause.strip() for clause in pattern.split(",")]
    if exact := [clause for clause in clauses if clause.startswith("==")]:
        return _specificity_of_name(exact[0])
    # Among ranges, the one with more bounds, and then the one whose bound is nearest.
    distance = min(abs(_number(arch) - _number(clause.lstrip("<>=!~ "))) for clause in clauses)
    return 2, len(clauses), -distance


def _specificity_of_name(pattern: str) -> tuple[int, int]:
    """One without a wildcard comes first, and then the longer."""
    return (3 if "*" in pattern else 4), len(pattern)


def _number(version: str | None) -> float:
    return sum(int(part) / 1000.0**place for place, part in enumerate((patterns.release_of(version) or "0").split(".")))
