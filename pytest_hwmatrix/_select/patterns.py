"""Matching versions and architectures."""

import fnmatch
import functools
import re
from collections.abc import Sequence

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._vendors.lookup import vendor_of

_RELEASE = re.compile(r"[0-9]{1,12}(?:\.[0-9]{1,12})*")


def is_specifier(pattern: str) -> bool:
    """Return whether a pattern is a version specifier such as `>=9.0`. Any other is a glob."""
    return pattern.startswith(tuple("<>=!~"))


def check_specifier(specifier: object) -> str:
    """Return a valid version specifier without its outer spaces, or raise `InputError`."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        if isinstance(specifier, str) and is_specifier(specifier.strip()):
            SpecifierSet(specifier)
            return specifier.strip()
    except InvalidSpecifier:
        pass
    raise InputError(f"{specifier!r} is not a version specifier such as '>=8.0' or '==10.*'.")


def is_arch_suffix(text: str) -> bool:
    """Return whether the text may follow a backend's name, as `>=9.0` and `:gfx94*` may."""
    return not text or is_specifier(text) or text.startswith(":")


def read_arch_suffix(suffix: str) -> str:
    """Return the specifier or glob that follows a backend's name. Raises `InputError`."""
    return check_specifier(suffix) if is_specifier(suffix) else suffix.removeprefix(":").strip()


def check_arch(backend: str, pattern: str) -> None:
    """Raise `InputError` for a pattern that is not written as the backend's vendor names its architectures."""
    vendor = vendor_of(backend)
    mistake = vendor.arch_mistake(pattern, is_specifier(pattern)) or vendor.arch_misspelling(pattern)
    if mistake:
        raise InputError(mistake)


def release_of(version: str | None) -> str | None:
    """Return a version's leading numbers, so that a nightly `2.6.0a0+git1f2e` counts as 2.6.0."""
    match = _RELEASE.match(version or "")
    return match[0] if match else None


@functools.cache
def matches(value: str, pattern: str) -> bool:
    """Return whether a version or an architecture matches a specifier or a glob."""
    if not is_specifier(pattern):
        return fnmatch.fnmatchcase(value.lower(), pattern.lower())
    from packaging.specifiers import SpecifierSet

    release = release_of(value)
    return release is not None and SpecifierSet(pattern).contains(release)


def version_fits(version: str, specifier: str) -> bool:
    """Return whether a package's version meets a specifier.

    A nightly counts as its release, unless a clause names a nightly.
    """
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        exact = Version(version)
    except InvalidVersion:  # such as Ubuntu's 0.23ubuntu1
        release = release_of(version)
        return all(
            clause.version == version or (release is not None and clause.contains(release))
            for clause in SpecifierSet(specifier)
        )
    for clause in SpecifierSet(specifier):
        names_a_release = _RELEASE.fullmatch(clause.version.removesuffix(".*")) is not None
        compared = exact.base_version if exact.is_prerelease and names_a_release else version
        if not clause.contains(compared, prereleases=True):
            return False
    return True


def can_all_hold(patterns: Sequence[str]) -> bool:
    """Return whether some value may match every pattern. It is False only if none at all can."""
    exact = [pattern for pattern in patterns if not is_specifier(pattern) and not set("*?[") & set(pattern)]
    if exact:
        return all(matches(exact[0], pattern) for pattern in patterns)
    specifiers = [pattern for pattern in patterns if is_specifier(pattern)]
    # The answer can only change at a bound, just above one, or where a wildcard's range ends.
    bounds = ["0", *_RELEASE.findall(" ".join(specifiers))]
    successors = [re.sub(r"[0-9]+$", lambda last: str(int(last[0]) + 1), bound) for bound in bounds]
    candidates = [bound + step for bound in bounds + successors for step in ("", ".0.0.0.0.1")]
    return any(all(matches(candidate, specifier) for specifier in specifiers) for candidate in candidates)
