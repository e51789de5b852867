"""Checks the packages that a test or a contract requires.

Whether one is installed is found without importing anything. Whether it imports is a separate check.
"""

import functools
import importlib
import os
import sys
import warnings
from typing import TYPE_CHECKING, Literal, NamedTuple

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._select.installed import find_installed, has_code, locate
from pytest_hwmatrix._select.patterns import version_fits

if TYPE_CHECKING:
    from packaging.requirements import Requirement


class Lack(NamedTuple):
    """Why a requirement is not met."""

    category: Literal["absent", "insufficient"]
    found: str


def _parse(text: str) -> "Requirement":
    from packaging.requirements import Requirement  # slow to import, and most suites require no package

    return Requirement(text)


def check_requirement(text: object) -> str:
    """Return a requirement in its canonical form. Raises `InputError` unless it is a name and a specifier."""
    try:
        requirement = _parse(text) if isinstance(text, str) else None
    except ValueError:  # packaging's InvalidRequirement
        requirement = None
    if requirement is None or requirement.url or requirement.extras:
        raise InputError(f"{text!r} is not a package's name and specifier, such as 'flash-attn>=2.5'.")
    return str(requirement)


def _applies(requirement: "Requirement") -> bool:
    """Whether a requirement's environment marker, if it has one, holds here."""
    return requirement.marker is None or requirement.marker.evaluate()


@functools.cache
def lack_of(text: str) -> Lack | None:
    """Return what keeps this environment from meeting the requirement, if anything does."""
    requirement = _parse(text)
    if not _applies(requirement):
        return None
    installed = find_installed(requirement.name)
    if installed is None:
        return Lack("absent", _describe_absence(requirement.name))
    specifier = str(requirement.specifier)
    if not specifier or any(version_fits(version, specifier) for version in installed.versions.values()):
        return None
    if not installed.versions:
        return Lack("insufficient", f"found {requirement.name}, but no metadata with its version")
    found = " and ".join(f"{name} {version}" for name, version in sorted(installed.versions.items()))
    return Lack("insufficient", f"found {found}")


def _describe_absence(name: str) -> str:
    top_level, dot, _ = name.partition(".")
    parent = find_installed(top_level) if dot else None
    if parent is not None and has_code(top_level, parent.folders):
        return f"{top_level} is installed, but has no file for {name}"
    return f"{name} is not installed"


@functools.cache
def import_error(text: str) -> Exception | None:
    """Import the required package, and return what that raises.

    The answer is kept, since a second import of a half-built package may seem to work.
    """
    requirement = _parse(text)
    installed = find_installed(requirement.name) if _applies(requirement) else None
    if installed is None or installed.module is None:
        return None
    installed_spec = locate(installed.module, installed.folders)
    spec_on_path = locate(installed.module, sys.path)
    if installed_spec is None and spec_on_path is None:
        return ModuleNotFoundError(f"No module named {installed.module!r}", name=installed.module)
    if installed_spec is None or spec_on_path is None or not _is_same_file(installed_spec.origin, spec_on_path.origin):
        # The name leads to no code, or to somebody else's, which is not ours to run.
        return None
    try:
        # The filters are those of the first test, and the answer is for all.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(installed.module)
    except Exception as error:
        return error
    return None


def _is_same_file(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and os.path.realpath(first) == os.path.realpath(second)


def answer_about_import(channel: Channel, text: str) -> None:
    """Import the required package in this child, and send what that raises."""
    error = import_error(text)
    channel.send(error=None if error is None else describe_error(error))
