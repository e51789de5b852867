"""The packages that a test or a contract requires: whether they are installed, which imports nothing, and import."""

import functools
import importlib
import os
import sys
import warnings
from typing import Literal, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._select.installed import find_installed, has_code, locate
from pytest_hwmatrix._select.patterns import version_fits


class Lack(NamedTuple):
    """Why a requirement is not met."""

    category: Literal["absent", "insufficient"]
    found: str


def check_requirement(text: object) -> str:
    try:
        requirement = Requirement(text) if isinstance(text, str) else None
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url or requirement.extras:
        raise InputError(f"{text!r} is not a package's name and specifier, such as 'flash-attn>=2.5'.")
    return str(requirement)


def _applies(requirement: Requirement) -> bool:
    return requirement.marker is None or requirement.marker.evaluate()


@functools.cache
def lack_of(text: str) -> Lack | None:
    """Return what keeps this environment from meeting the requirement, if anything does."""
    requirement = Requirement(text)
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
    top, dot, _ = name.partition(".")
    parent = find_installed(top) if dot else None
    if parent is not None and has_code(top, parent.folders):
        return f"{top} is installed, but has no file for {name}"
    return f"{name} is not installed"


@functools.cache
def import_error(text: str) -> Exception | None:
    """Import the required package, and return what that raises.

    The answer is kept, since a second import of a half-built package may seem to work.
    """
    requirement = Requirement(text)
    installed = find_installed(requirement.name) if _applies(requirement) else None
    if installed is None or installed.module is None:
        return None
    own = locate(installed.module, installed.folders)
    first = locate(installed.module, sys.path)
    if own is None and first is None:
        return ModuleNotFoundError(f"No module named {installed.module!r}", name=installed.module)
    if own is None or first is None or not _is_same_file(own.origin, first.origin):
        return None  # the name leads to somebody else's code, which is not ours to run, or to none
    try:
        # The filters are those of the first test, and the answer is for all.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(installed.module)
    except Exception as error:
        return error
    return None


def _is_same_file(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and os.path.realpath(one) == os.path.realpath(other)


def answer_about_import(channel: Channel, text: str) -> None:
    error = import_error(text)
    channel.send(error=error and describe_error(error))
