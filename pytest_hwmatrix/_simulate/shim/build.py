"""Compiles the shim against the installed torch, once. Imports no torch, so that a refusal is quick."""

import hashlib
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import locked
from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._process.worker import leave
from pytest_hwmatrix._simulate.installed_torch import torch_build, torch_folder, torch_headers
from pytest_hwmatrix._system import NAME as SYSTEM

_TESTED = ("2.13",)
_GET_TORCH = "pip install --force-reinstall torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
_GET_COMPILER = {"darwin": "xcode-select --install"}.get(SYSTEM, "sudo apt-get install g++")
_SOURCES = [Path(__file__).with_name(name) for name in ("shim.cpp", "runtime.h")]
_TIMEOUT = 600.0


def built_shim(device_type: str, cache: Path, progress: Callable[[str], None]) -> Path:
    """Raises `InputError`, with the command that mends it."""
    torch = torch_folder()
    _check_torch(device_type, torch_build())
    key = hashlib.sha256(b"".join(path.read_bytes() for path in (*_SOURCES, torch / "version.py")))
    library = cache / f"shim-{key.hexdigest()[:24]}.so"
    if library.exists():
        return library
    compiler = _find_compiler()
    with locked(cache / "shim.lock", _TIMEOUT):
        if not library.exists():
            progress(f"building the simulated {device_type} for this torch; that takes about half a minute, once")
            _compile(compiler, torch, library)
    return library


def _check_torch(device_type: str, build: dict[str, object]) -> None:
    version = str(build["__version__"])
    if SYSTEM == "win32":
        raise InputError("it needs Linux or macOS. Run `wsl --install`, and run pytest there.")
    if SYSTEM == "darwin" and device_type == "mps":
        raise InputError("this torch has the real mps. Drop --hw-simulate.")
    if ".".join(version.split(".")[:2]) not in _TESTED:
        raise InputError(f"it is tested with torch {' and '.join(_TESTED)}, and this is {version}. Run `{_GET_TORCH}`.")
    if any(build.get(name) for name in ("cuda", "hip", "xpu")):
        raise InputError(
            f"it needs a CPU build of torch, and {version} has a GPU runtime of its own. Run `{_GET_TORCH}`."
        )


def _find_compiler() -> list[str]:
    choices = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX", "").strip() else [["c++"], ["g++"], ["clang++"]]
    for command in choices:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in choices)
    raise InputError(f"it needs a C++ compiler, and found none (tried {tried}). Run `{_GET_COMPILER}`, or set CXX.")


def _compile(compiler: list[str], torch: Path, library: Path) -> None:
    """In a supervised child, so that no compiler outlives pytest."""
    draft = library.with_suffix(f".{os.getpid()}.tmp")
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-w", f"-I{torch_headers()}", f"-L{torch / 'lib'}"]
    command = [*compiler, *flags, str(_SOURCES[0]), "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", str(draft)]
    if not os.access(library.parent, os.W_OK):
        raise InputError(f"{library.parent} can't be written. Give --hw-cache-dir a writable folder.")
    child, deadline = Child(f"{__name__}:run_compiler", command, os.environ), time.monotonic() + _TIMEOUT
    try:
        child.wait(deadline)
        if child.exit_status != 0:
            errors = (line for line in child.new_stderr().splitlines() if "error" in line)
            said = next(errors, child.ending() if child.ended else "it took too long")
            raise InputError(
                f"{compiler[0]} failed ({one_line(said)}). It needs C++20: run `{_GET_COMPILER}`, or set CXX."
            )
        draft.replace(library)
    finally:
        child.stop()
        draft.unlink(missing_ok=True)


def run_compiler(channel: Channel, command: list[str]) -> None:
    leave(subprocess.run(command).returncode)
