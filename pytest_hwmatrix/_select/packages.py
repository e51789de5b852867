"""The packages that a test or a contract requires: whether they are installed, which imports nothing, and import."""

import collections
import functools
import importlib
import importlib.metadata
import importlib.util
import re
from typing import Literal, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel

#: Wheels ship these by mistake, and they seldom import.
_NO_MODULES = ("test", "tests", "docs", "examples", "benchmarks", "scripts")


class Lack(NamedTuple):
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
    requirement = Requirement(text)
    if not _applies(requirement):
        return None
    try:
        version = importlib.metadata.version(requirement.name)
        # A nightly is what is installed, so it counts.
        fits = not requirement.specifier or requirement.specifier.contains(version, prereleases=True)
    except importlib.metadata.PackageNotFoundError:
        return Lack("absent", f"{requirement.name} is not installed")
    except InvalidVersion:
        fits = False
    return None if fits else Lack("insufficient", f"found {requirement.name} {version}")


@functools.cache
def import_error(text: str) -> Exception | None:
    """It is kept, since a second import of a half-built package may seem to work."""
    requirement = Requirement(text)
    try:
        for module in _modules_of(requirement.name) if _applies(requirement) else ():
            importlib.import_module(module)
    except Exception as error:
        return error
    return None


def answer_about_import(channel: Channel, text: str) -> None:
    error = import_error(text)
    channel.send(error=error and describe_error(error))


def _modules_of(name: str) -> list[str]:
    """The one of its own name, or else its largest. A namespace always imports, so that takes a package within it."""
    own = canonicalize_name(name).replace("-", "_")
    files = [file for file in importlib.metadata.files(name) or () if file.suffix in (".py", ".so", ".pyd")]
    packages = {file.parts[:-1] for file in files if file.name == "__init__.py"}
    sizes: collections.Counter[str] = collections.Counter()
    for file in files:
        folders = (file.parts[:depth] for depth in range(1, len(file.parts)))
        parts = next(filter(packages.__contains__, folders), (*file.parts[:-1], file.name.partition(".")[0]))
        if all(map(str.isidentifier, parts)) and not parts[0].startswith("_") and parts[0] not in _NO_MODULES:
            sizes[".".join(parts)] += 1
    if not sizes:  # as in an editable install
        return [own] if importlib.util.find_spec(own) else []
    return [max(sizes, key=lambda module: (module.replace(".", "_").lower() == own, sizes[module]))]


def installed_packages() -> dict[str, str]:
    """Of two with one name, the first on the path is the one that is imported."""
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # Only the heading: parsing every package's README would take a second.
        heading = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition("\n\n")[0]
        fields = dict(reversed(re.findall(r"(?m)^(Name|Version): *(\S+)", heading)))
        if len(fields) == 2:
            found.setdefault(canonicalize_name(fields["Name"]), fields["Version"])
    found.pop("hwmatrix-simulated-device", None)
    return dict(sorted(found.items()))
