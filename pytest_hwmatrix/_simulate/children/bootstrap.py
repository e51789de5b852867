"""Brings the simulation into a new interpreter, or logs that it can't.

A simulated run copies this file into its folder, as `hwmatrix_simulated.py`. It runs in every Python that the run
starts, which may be an old one and may lack the plugin. So it imports only the standard library, and spells out the
few names that it shares with the package.
"""

import importlib.machinery
import importlib.util
import os
import sys

#: The files in the run's folder that say what the run itself has.
PACKAGE_FILE = "package"
PREFIX_FILE = "prefix"
PYTHON_FILE = "python"
TORCH_FILE = "torch-version"

_FOLDER = os.path.dirname(os.path.abspath(__file__))
#: Read now, since the child may clear its environment.
_LOG_FOLDER = os.environ.get("HWMATRIX_SIMULATED_CHILDREN")
_DEPENDENCIES = ("packaging", "psutil", "wrapt")

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class AfterTorch:
    """An import hook that calls a function once torch is imported, whatever TORCH_DEVICE_BACKEND_AUTOLOAD says."""

    def __init__(self, function: "Callable[[], None]") -> None:
        self._function = function
        self._is_searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Find torch through the other finders, and have its loader call our function after the import."""
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.origin is None:
            return spec
        run_module = spec.loader.exec_module

        def exec_module(module: "Any") -> None:
            run_module(module)
            if module.__name__ == "torch":  # a loader may serve other modules too
                self._function()

        spec.loader.exec_module = exec_module
        return spec


def start() -> None:
    """Do the work of the run's `sitecustomize`."""
    if any(isinstance(finder, AfterTorch) for finder in sys.meta_path):
        return  # the project's own `sitecustomize` has called ours in turn
    sys.meta_path.insert(0, AfterTorch(autoload))
    if _LOG_FOLDER and _has_the_plugin():
        from pytest_hwmatrix._simulate.children import in_child  # only now is the package known to be there

        in_child.start()
    _forget_shadowed_modules()
    _run_hidden_sitecustomize()


def autoload() -> None:
    """Register the simulated device with torch. This is also the run's `torch.backends` entry point."""
    if not os.path.isdir(_FOLDER):  # a child may outlive the run
        return
    if not _has_the_plugin():
        _log_unsimulated("an environment without this pytest-hwmatrix")
    elif not has_the_runs_torch(_FOLDER):
        _log_unsimulated("an environment with another torch")
    else:
        importlib.import_module("pytest_hwmatrix._simulate.autoload").autoload()


def has_the_runs_torch(folder: str) -> bool:
    """Say whether this interpreter's torch is the build for which the run in `folder` was set up."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = os.path.join(os.path.dirname(spec.origin), "version.py")
    wanted = _read(os.path.join(folder, TORCH_FILE))
    return wanted is not None and wanted == _read(version)


def _has_the_plugin() -> bool:
    """Say whether the run's release of the plugin can be imported. In the run's own environment, see to it."""
    if sys.implementation.cache_tag != _read_run_file(PYTHON_FILE):
        return False
    package = _read_run_file(PACKAGE_FILE)
    spec = importlib.util.find_spec("pytest_hwmatrix")
    if spec is None or spec.origin is None:
        if sys.prefix != _read_run_file(PREFIX_FILE):
            return False
        sys.path.append(os.path.dirname(package))  # the run has it on a PYTHONPATH that this child was not given
    elif not _is_same_code(package, os.path.dirname(spec.origin)):
        return False
    return all(importlib.util.find_spec(name) is not None for name in _DEPENDENCIES)


def _is_same_code(package: str, other: str) -> bool:
    """Say whether the folder `other` has each Python file of `package`, with the same bytes."""
    if os.path.realpath(package) == os.path.realpath(other):
        return True
    for folder, _, names in os.walk(package):
        twin = os.path.join(other, os.path.relpath(folder, package))
        for name in names:
            if name.endswith(".py") and _read(os.path.join(folder, name)) != _read(os.path.join(twin, name)):
                return False
    return True


def _log_unsimulated(environment: str) -> None:
    """Add an entry to the log, as `_simulate/log.py` would."""
    if not _LOG_FOLDER or not os.path.isdir(_LOG_FOLDER):
        return
    line = f'["bypassed", {os.getpid()}, "devices for a child in {environment}"]\n'
    with open(os.path.join(_LOG_FOLDER, "log"), "ab", buffering=0) as log:
        log.write(line.encode())


def _forget_shadowed_modules() -> None:
    """Forget each standard module that we have imported, if the program has one of that name beside it."""
    loaded = list(sys.modules)
    if "sitecustomize" not in loaded:
        return
    # A module is listed from the start of its import, so all that follows this one is our doing.
    ours = loaded[loaded.index("sitecustomize") :]
    folder = _programs_folder()
    if folder is None:
        return
    for name in set(ours).intersection(getattr(sys, "stdlib_module_names", ())):
        sibling = importlib.machinery.PathFinder.find_spec(name, [folder])
        own_file = getattr(sys.modules[name], "__file__", None)  # a built-in module has none, and can't be hidden
        if sibling is None or not sibling.has_location:
            continue
        if own_file in (None, sibling.origin):
            continue
        for module_name in ours:
            if module_name.partition(".")[0] == name:
                del sys.modules[module_name]


def _programs_folder() -> "str | None":
    """Return the folder that Python is about to put first on `sys.path`."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return None
    program: str = getattr(sys, "argv", [""])[0]
    if program in ("", "-", "-c", "-m"):
        return ""
    try:
        program = os.path.realpath(program)
    except FileNotFoundError:  # the working directory has been removed
        return None
    return program if os.path.isdir(program) else os.path.dirname(program)


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have found without ours, and give it that name back."""
    others = [folder for folder in sys.path if not os.path.exists(os.path.join(folder, "hwmatrix_simulated.py"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


def _read_run_file(name: str) -> str:
    """Return the text of a file in the run's folder, or "" if it is gone."""
    return os.fsdecode(_read(os.path.join(_FOLDER, name)) or b"")


def _read(path: str) -> "bytes | None":
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
