"""The key of the cache: a digest of all that could change a probe's answer, and that is cheap to read."""

import hashlib
import os
import socket
import sys
from collections.abc import Iterable

from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._probe import host
from pytest_hwmatrix._probe.host import vendor_modules

_VARIABLE_PREFIXES = (
    *(prefix for spec in BACKENDS.values() for prefix in (*spec.prefixes, *spec.masks)),
    *("TORCH_", "PYTORCH_", "LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_", "HWMATRIX_SYSTEM_ROOT"),
)
_VARIABLE_SUFFIX = "_VISIBLE_DEVICES"
_KERNEL_MODULES = [name for spec in BACKENDS.values() for name in spec.kernel_modules]
_INSTALL_MARKS = (".dist-info", ".egg-info", ".egg-link", ".pth")


def fingerprint(extra_backends: Iterable[str], nvml_state: object = ()) -> str:
    """Return a digest of this boot, this interpreter's packages, the drivers, and the cards that this process has."""
    root = host.system_root()
    variables = sorted((name, value) for name, value in os.environ.items() if _may_matter(name))
    library_folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    parts = (
        this_boot(),
        # Containers and scheduler jobs on one host may each be given other cards.
        host.read_text(root / "proc/self/cgroup"),
        (sys.executable, sys.version),
        _package_stamps(extra_backends),
        variables,
        nvml_state,
        host.read_text(root / "proc/driver/nvidia/version"),
        [host.read_text(root / "sys/module" / name / "version") for name in _KERNEL_MODULES],
        _stamp(str(root / "etc/ld.so.cache")),
        [_stamp(os.path.join(folder, "libnvidia-ml.so.1")) for folder in library_folders if folder],
        host.device_nodes(),
        host.is_container(),
        _listing(str(root / "sys/bus/pci/devices")),
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _may_matter(variable: str) -> bool:
    return variable.startswith(_VARIABLE_PREFIXES) or _VARIABLE_SUFFIX in variable


def this_boot() -> str:
    """Return a name for this host that changes when it restarts."""
    boot = host.read_text(host.system_root() / "proc/sys/kernel/random/boot_id") or _boot_time()
    return f"{socket.gethostname()} {boot}"


def _boot_time() -> int:
    import psutil

    return int(psutil.boot_time()) // 60  # it wavers by a second on Windows


def _package_stamps(extra_backends: Iterable[str]) -> list[object]:
    """List what changes when a package is installed or removed, or when torch or a vendor's module is edited.

    Only folders that hold packages count, so that pytest and the command share one entry.
    """
    modules = {"torch", "pynvml", "amdsmi", "sitecustomize"}
    modules |= {module.split(".")[0] for module in vendor_modules(extra_backends).values()}
    stamps: list[object] = []
    for folder in dict.fromkeys(os.path.abspath(entry) for entry in sys.path):
        for name in _listing(folder):
            if name.endswith(_INSTALL_MARKS):
                stamps.append((folder, name, _stamp(os.path.join(folder, name))))
            elif name.removesuffix(".py") in modules:
                source = name if name.endswith(".py") else os.path.join(name, "__init__.py")
                stamps.append((folder, name, _stamp(os.path.join(folder, source))))
    return stamps


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _stamp(path: str) -> tuple[int, int] | None:
    """Return a file's time of change and its size, if it exists."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
