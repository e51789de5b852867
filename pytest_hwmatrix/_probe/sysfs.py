"""Cards as the kernel shows them, with no driver or vendor package needed. Finds nothing outside Linux."""

import errno
import glob
import os
from pathlib import Path

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.inventory import Card
from pytest_hwmatrix._vendors.base import vendor_of

_BUS = "sys/bus/pci/devices"
_BY_PCI_VENDOR = {spec.pci_ids[:4]: spec for spec in BACKENDS.values() if spec.pci_ids}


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


def device_nodes() -> dict[str, list[str]]:
    """For each backend that has nodes under /dev, those that no device rule keeps from this process."""
    folder = system_root() / "dev"
    entries = " " + " ".join(os.listdir(folder) if os.access(folder, os.R_OK) else ())

    def matching(pattern: str) -> list[str]:
        # Every warm run comes through here, and compiling ten globs would show in its time.
        return glob.glob(pattern, root_dir=folder) if f" {pattern[:3]}" in entries else []

    found = {
        name: sorted(node for pattern in spec.nodes for node in matching(pattern)) for name, spec in BACKENDS.items()
    }
    return {name: [node for node in nodes if not _is_withheld(folder / node)] for name, nodes in found.items() if nodes}


def _is_withheld(node: Path) -> bool:
    """A control group refuses with EPERM. A file's mode refuses with EACCES, and that is a fault of the set-up."""
    if os.access(node, os.R_OK | os.W_OK):  # so the `open` below never reaches a driver
        return False
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        return error.errno == errno.EPERM
    return False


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
