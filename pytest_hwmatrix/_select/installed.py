"""Finds what is installed under a name, from metadata and files alone. Nothing here imports a package."""

import contextlib
import csv
import functools
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import re
import site
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

#: Wheels ship these by mistake, and they seldom import.
_STRAY_MODULES = ("test", "tests", "docs", "example", "examples", "benchmarks", "scripts", "setup", "conftest")
_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pyd")


class Installed(NamedTuple):
    """The distributions or the module that are installed under a name."""

    #: The version of each distribution. It is empty for a module that has no metadata.
    versions: dict[str, str]
    #: The module whose import shows that it works, if there is one.
    module: str | None
    #: Where its top-level modules are.
    folders: Sequence[str]


def find_installed(name: str) -> Installed | None:
    """Return the distribution of that name, or else the installed module of that name."""
    for distribution in map(_Distribution, importlib.metadata.distributions(name=name)):
        if distribution.versions:
            return Installed(distribution.versions, distribution.main_module(), distribution.folders)
    module = name.replace("-", "_")
    for spelling in dict.fromkeys([module, module.lower()]):
        installed = _from_distributions(spelling) or _from_python(spelling) or _without_metadata(spelling)
        if installed is not None:
            return installed
    return None


def installed_packages() -> dict[str, str]:
    """Return each distribution's version. Of two with one name, the first on the path is the one that is imported."""
    versions: dict[str, str] = {}
    for distribution in map(_Distribution, importlib.metadata.distributions()):
        for name, version in distribution.versions.items():
            versions.setdefault(name, version)
    versions.pop("hwmatrix-simulated-device", None)
    return dict(sorted(versions.items()))


def _from_distributions(module: str) -> Installed | None:
    """Find the distributions that provide a module."""
    # `packages_distributions` won't do. It parses every README, and knows neither submodules nor editable installs.
    distributions = list(map(_Distribution, importlib.metadata.distributions()))
    providers = [candidate for candidate in distributions if candidate.lists(module) and candidate.versions]
    if not providers:
        providers = [candidate for candidate in distributions if candidate.links_to(module) and candidate.versions]
    if not providers:
        return None
    # Those in one folder have written over each other's files. Those in a later folder are hidden.
    first = providers[0]
    versions: dict[str, str] = {}
    for provider in providers:
        if provider.root == first.root:
            versions |= provider.versions
    return Installed(versions, module, first.folders)


def _from_python(module: str) -> Installed | None:
    """Find a module of the standard library."""
    top_level = module.partition(".")[0]
    if top_level not in sys.stdlib_module_names or importlib.util.find_spec(top_level) is None:
        return None
    folders = [os.path.dirname(os.__file__)]
    return Installed({}, module if has_code(module, folders) else None, folders)


def _without_metadata(module: str) -> Installed | None:
    """Find a module that was copied or built into place, as Debian's and conda's OpenCV is.

    The folders that pytest adds to the path are left out, since `tests/deepspeed/` does not install DeepSpeed.
    """
    sites = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        sites = [*sites, site.getusersitepackages()]
    exported = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [*map(os.path.abspath, filter(None, exported)), *sites]
    for folder in sites:
        folders += _folders_added_by(Path(folder).glob("*.pth"))
    return Installed({}, module, folders) if has_code(module, folders) else None


class _Distribution:
    """A distribution's metadata, each part of which is read when it is first needed."""

    def __init__(self, distribution: importlib.metadata.Distribution) -> None:
        self._read = distribution.read_text
        self.root = os.path.abspath(str(distribution.locate_file("")))

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        """Its version by its name. This is empty for the remains of one that was uninstalled."""
        from packaging.utils import canonicalize_name  # slow to import, and most suites require no package

        # An old egg-info is a single file.
        text = self._read("METADATA") or self._read("PKG-INFO") or self._read("") or ""
        # Only the heading is read, since parsing every package's README would take a second.
        heading = text.partition("\n\n")[0]
        name = re.search(r"(?m)^Name: *(\S+)", heading)
        version = re.search(r"(?m)^Version: *(\S+)", heading)
        if name is None or version is None:
            return {}
        return {canonicalize_name(name[1]): version[1]}

    @functools.cached_property
    def folders(self) -> list[str]:
        """The folders that it adds to the path, and then the one that it is installed in."""
        return [*_folders_added_by(self._pth_files), self.root]

    def lists(self, module: str) -> bool:
        """Whether its metadata names the module."""
        # The search of the text spares us from parsing nearly every RECORD.
        if module.replace(".", "/") in self._record:
            parts = tuple(module.split("."))
            if any(file.parts[: len(parts)] == parts for file in self._files):
                return True
        top_level = module.partition(".")[0]
        return top_level in self._top_level and not self._listed_modules and has_code(module, self.folders)

    def links_to(self, module: str) -> bool:
        """Whether it is an editable install that leads to the module, by a folder on the path or by an import hook."""
        if not self._pth_files:
            return False
        if has_code(module, self.folders[:-1], ask_hooks=False):
            return True
        spec = locate(module, [])
        if spec is None or spec.origin is None or not os.path.isabs(spec.origin):
            return False
        return any(folder.as_uri() == self._checkout for folder in Path(spec.origin).parents)

    def main_module(self) -> str | None:
        """Return its module of its own name, or else its only one. Of several, any may need an optional package."""
        [name] = self.versions
        own_names = [name.replace("-", "_"), name.replace("-", ".")]
        modules = self._listed_modules
        is_editable = bool(self._pth_files)
        if not modules and (is_editable or not self._record):
            candidates = {*own_names, *filter(_is_public, self._top_level)}
            modules = {module for module in candidates if has_code(module, self.folders)}
        named = [module for module in modules if module.lower() in own_names]
        if named or len(modules) == 1:
            return min(named or modules)
        return None

    @functools.cached_property
    def _checkout(self) -> str | None:
        """The address of the folder that it was installed from."""
        try:
            return str(json.loads(self._read("direct_url.json") or "")["url"]).removesuffix("/")
        except (ValueError, KeyError, TypeError):
            return None

    @functools.cached_property
    def _record(self) -> str:
        """The list of its installed files, which Debian's packages and some of conda's lack."""
        return self._read("RECORD") or ""

    @functools.cached_property
    def _top_level(self) -> list[str]:
        return (self._read("top_level.txt") or "").split()

    @functools.cached_property
    def _pth_files(self) -> list[Path]:
        if ".pth," not in self._record:
            return []
        return [Path(self.root, name) for name in re.findall(r"(?m)^([^/,\n]+\.pth),", self._record)]

    @functools.cached_property
    def _files(self) -> list["_ModuleFile"]:
        """The files of its RECORD that may be imported."""
        prefixes = [Path(folder).as_posix() + "/" for folder in self.folders]
        files = []
        for row in csv.reader(self._record.splitlines()):
            if row and row[0].endswith(_MODULE_SUFFIXES) and "__pycache__" not in row[0]:
                path = prefixes[-1] + row[0]
                # A file belongs to the innermost of the folders that are on the path.
                prefix = max(filter(path.startswith, prefixes), key=len)
                *folders, name = path.removeprefix(prefix).split("/")
                stem, _, suffix = name.partition(".")
                files.append(_ModuleFile((*folders, stem), suffix))
        return files

    @functools.cached_property
    def _listed_modules(self) -> set[str]:
        """Its outermost public modules. A namespace always imports, so the modules within it count instead."""
        packages = {file.parts[:-1] for file in self._files if file.parts[-1] == "__init__"}
        modules = set()
        for file in self._files:
            if file.suffix == "so":  # without Python's tag, it may be a C library
                continue
            parents = (file.parts[:depth] for depth in range(1, len(file.parts)))
            outermost = next((parent for parent in parents if parent in packages), file.parts)
            modules.add(".".join(outermost))
        return set(filter(_is_public, modules))


class _ModuleFile(NamedTuple):
    """A line of a RECORD that may be imported."""

    #: The parts of its dotted name.
    parts: tuple[str, ...]
    suffix: str


def _is_public(module: str) -> bool:
    parts = module.split(".")
    return parts[0] not in _STRAY_MODULES and all(part.isidentifier() and not part.startswith("_") for part in parts)


def _folders_added_by(pth_files: Iterable[Path]) -> list[str]:
    """List the existing folders that these .pth files add to the path."""
    folders = []
    for file in pth_files:
        with contextlib.suppress(OSError):  # Python ignores one that it can't read
            for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines():
                folder = os.path.abspath(file.parent / line.rstrip())
                if line.strip() and os.path.isdir(folder):
                    folders.append(folder)
    return folders


def has_code(module: str, folders: Sequence[str], *, ask_hooks: bool = True) -> bool:
    """Whether a module is in these folders and is more than a folder itself. Python takes any for a namespace."""
    spec = locate(module, folders, ask_hooks=ask_hooks)
    return spec is not None and spec.origin is not None


def locate(module: str, folders: Sequence[str], *, ask_hooks: bool = True) -> ModuleSpec | None:
    """Return what an import would find if the path were `folders`. `find_spec` would import the module's parents."""
    parent = module.rpartition(".")[0]
    if parent:
        package = locate(parent, folders, ask_hooks=ask_hooks)
        if package is not None and package.submodule_search_locations is None:
            return None
        # An import hook may know a module whose namespace is in no folder.
        folders = []
        if package is not None:
            folders = list(package.submodule_search_locations or [])
    portions: list[str] = []
    for finder in filter(None, map(pkgutil.get_importer, folders)):
        spec = finder.find_spec(module)
        if spec is not None and spec.loader is not None:
            return spec
        if spec is not None:
            portions += spec.submodule_search_locations or []
    if ask_hooks:
        spec = _ask_import_hooks(module, folders if parent else None)
        if spec is not None:
            return spec
    if not portions:
        return None
    namespace = ModuleSpec(module, None)
    namespace.submodule_search_locations = portions
    return namespace


def _ask_import_hooks(module: str, parents_folders: Sequence[str] | None) -> ModuleSpec | None:
    """Ask the finders that editable installs add."""
    for finder in sys.meta_path:
        if finder is PathFinder or not hasattr(finder, "find_spec"):
            continue
        # A finder that finds a namespace looks its parent up in `sys.modules`.
        with contextlib.suppress(KeyError):
            spec = finder.find_spec(module, parents_folders)
            if spec is not None:
                return spec
    return None
