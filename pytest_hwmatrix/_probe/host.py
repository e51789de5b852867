"""What the kernel and the installed packages show, without loading a driver or importing anything."""

import errno
import glob
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.inventory import Card
from pytest_hwmatrix._vendors.lookup import vendor_of

_BUS = "sys/bus/pci/devices"
_BY_PCI_VENDOR = {spec.pci_ids[:4]: spec for spec in BACKENDS.values() if spec.pci_ids}
# Importing it queries a cloud metadata server, and its device falls back to the CPU, so it proves no hardware.
_NEVER_LOADED = "torch_xla"


def system_root() -> Path:
    """HWMATRIX_SYSTEM_ROOT points the readers at a copy of /sys, /dev and /proc."""
    return Path(os.environ.get("HWMATRIX_SYSTEM_ROOT", "/"))


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return None


def pci_cards() -> tuple[Card, ...]:
    return tuple(card for card in map(_read_card, _on_bus()) if card is not None)


def has_pci_bus() -> bool:
    return (system_root() / _BUS).is_dir()


def own_graphics() -> frozenset[str]:
    """The addresses of the cards that are part of a processor."""
    ids = {folder.name: (_read_id(folder / "vendor"), _read_id(folder / "device")) for folder in _on_bus()}
    return frozenset(
        address
        for address, (vendor, device) in ids.items()
        if vendor in _BY_PCI_VENDOR and vendor_of(_BY_PCI_VENDOR[vendor].name).is_in_processor(device)
    )


class Nodes(NamedTuple):
    """A backend's nodes under /dev, by whether this process may open them."""

    usable: list[str]
    #: Refused by the file's mode, with EACCES. The user is not in the right group.
    forbidden: list[str]
    #: Refused by a control group's device rules, with EPERM. Schedulers and container runtimes set those.
    withheld: list[str]

    @property
    def given(self) -> int:
        """How many cards this process was given, as far as the nodes tell."""
        return len(self.usable or self.forbidden)


def device_nodes() -> dict[str, Nodes]:
    """List the nodes under /dev of each backend that has any."""
    folder = system_root() / "dev"
    entries = " " + " ".join(os.listdir(folder) if os.access(folder, os.R_OK) else ())

    def matching(pattern: str) -> list[str]:
        # Every warm run comes through here, and compiling ten globs would show in its time.
        return glob.glob(pattern, root_dir=folder) if f" {pattern[:3]}" in entries else []

    found: dict[str, Nodes] = {}
    for name, spec in BACKENDS.items():
        for node in sorted(node for pattern in spec.nodes for node in matching(pattern)):
            nodes = found.setdefault(name, Nodes([], [], []))
            match _refusal_of(folder / node):
                case errno.EACCES:
                    nodes.forbidden.append(node)
                case errno.EPERM:
                    nodes.withheld.append(node)
                case _:
                    nodes.usable.append(node)
    return found


def _refusal_of(node: Path) -> int | None:
    """Return the error number with which opening a node fails, if it does."""
    if os.access(node, os.R_OK | os.W_OK):  # so the `open` below never reaches a driver
        return None
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        return error.errno
    return None


def is_container() -> bool:
    """Whether this process runs in a container, by the marks that their runtimes leave."""
    root = system_root()
    if any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv", ".singularity.d")):
        return True
    if read_text(root / "run/systemd/container") not in (None, "wsl"):  # systemd counts WSL itself as one
        return True
    return "KUBERNETES_PORT" in os.environ or "kubepods" in (read_text(root / "proc/self/cgroup") or "")


def dev_filesystem() -> str | None:
    """Return the type of the file system at /dev. The kernel's own is "devtmpfs", and a container builds a "tmpfs"."""
    mounts = [line.split() for line in (read_text(system_root() / "proc/self/mounts") or "").splitlines()]
    kinds = [fields[2] for fields in mounts if len(fields) > 2 and fields[1] == "/dev"]
    return kinds[-1] if kinds else None


def _on_bus() -> list[Path]:
    return sorted((system_root() / _BUS).glob("*"))


def _read_id(path: Path) -> str:
    return (read_text(path) or "").removeprefix("0x")


def _read_card(folder: Path) -> Card | None:
    vendor = _read_id(folder / "vendor")
    if (spec := _BY_PCI_VENDOR.get(vendor)) is None:
        return None
    device, kind = _read_id(folder / "device"), _read_id(folder / "class")
    is_listed = not {device, f"class:{kind[:2]}", f"class:{kind[:4]}"}.isdisjoint(spec.pci_ids.split()[1:])
    if not is_listed or not vendor_of(spec.name).is_card(folder.name):
        return None
    driver = folder / "driver"
    return Card(
        vendor=spec_of(spec.name).vendor or spec.name,
        name=f"{spec_of(spec.name).hardware} [{vendor}:{device}]",
        pci_address=folder.name,
        source="pci",
        kernel_driver=os.path.basename(os.readlink(driver)) if driver.is_symlink() else None,
    )


def is_wsl() -> bool:
    """WSL2, where Linux reaches the GPUs through Windows' driver."""
    return (system_root() / "dev/dxg").exists()


class Package(NamedTuple):
    loader: str
    #: Known beforehand only for the table's vendors and for `hw_extra_backends`.
    backend: str | None
    #: Whether a plain `import torch` loads it.
    autoloads: bool

    @property
    def module(self) -> str:
        return _top_level(self.loader)


def _top_level(loader: str) -> str:
    return loader.split(":")[0].split(".")[0].strip()


def vendor_modules(extra_backends: Iterable[str]) -> dict[str, str]:
    """Import names by backend. Packages beyond the table follow the convention `torch_<device>`."""
    extras = {name: f"torch_{name}" for name in extra_backends if name not in BACKENDS and name.isidentifier()}
    table = {name: spec.module for name, spec in BACKENDS.items() if spec.module}
    return {name: module for name, module in {**table, **extras}.items() if module != _NEVER_LOADED}


def is_installed(module: str) -> bool:
    """A bare folder of that name, such as `tests/torch/`, does not count."""
    top_level, _, inner = module.partition(".")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the deprecated pynvml distribution warns even when it is only looked for
            spec = importlib.util.find_spec(top_level)
    except ValueError:  # already imported, without a spec
        return top_level in sys.modules
    return spec is not None and (spec.origin is not None or bool(inner))


def vendor_packages(extra_backends: Iterable[str]) -> list[Package]:
    modules = vendor_modules(extra_backends)
    backend_of = {_top_level(module): name for name, module in modules.items()}
    packages = [
        Package(loader, backend_of.get(_top_level(loader)), autoloads=True)
        for loader in dict.fromkeys(entry.value for entry in importlib.metadata.entry_points(group="torch.backends"))
        if _top_level(loader) != _NEVER_LOADED
    ]
    covered = {package.backend for package in packages}
    return packages + [
        Package(module, name, autoloads=False)
        for name, module in modules.items()
        if name not in covered and is_installed(module)
    ]
