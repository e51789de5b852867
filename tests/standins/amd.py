"""AMD machines: a real release of the amdsmi package, over the stand-in library in amd_smi.c."""

import dataclasses
import re
import subprocess
from pathlib import Path

from standins import amdsmi_releases, nvidia

DRM_ERROR, NO_PERMISSION, NOT_INITIALISED, DRIVER_NOT_LOADED = 6, 10, 32, 34
#: What the library has for a serial that the driver doesn't give: zero at first, and all ones in later releases.
NO_SERIALS = (0, (1 << 64) - 1)
_SOURCE = Path(__file__).with_name("amd_smi.c")


@dataclasses.dataclass
class Gpu:
    address: str
    serial: int
    name: str = "AMD Instinct MI300X"
    #: Cards of one hive, other than 0, are joined by XGMI.
    hive: int = 0
    #: The answer to every question that has to reach the card.
    status: int = 0


def in_hives(*hives):
    return [Gpu(nvidia.address_of(at), 0xA1B2C3D4E5F60700 + at, hive=hive) for at, hive in enumerate(hives)]


def build_rocm(release, folder, lacking=()):
    """Makes `folder` a ROCM_PATH. The package binds every function of its release on import, so all must be there."""
    wrapper = (amdsmi_releases.FOLDER / release / "amdsmi/amdsmi_wrapper.py").read_text()
    bound = set(re.findall(r"_libraries\['libamd_smi\.so'\]\.(\w+)", wrapper))
    unanswered = bound - {*re.findall(r"^int (\w+)\(", _SOURCE.read_text(), re.MULTILINE), *lacking}
    (folder / "lib").mkdir()
    options = ["-shared", "-fPIC", f"-DRELEASE={''.join(release.split('.')[:2])}"]
    options += [f"-Wl,--defsym={name}=not_supported" for name in sorted(unanswered)]
    subprocess.run(["cc", *options, "-o", folder / "lib/libamd_smi.so", _SOURCE], check=True)
    return folder


def install(machine, release, rocm, gpus=(), *, init=0, driver="6.12.12"):
    """The driver's view. torch stays as it is."""
    (machine.site / "amdsmi").symlink_to(amdsmi_releases.FOLDER / release / "amdsmi")
    rows = [f"{init} {driver}", *(f"{gpu.address} {gpu.serial:x} {gpu.hive} {gpu.status} {gpu.name}" for gpu in gpus)]
    (machine.folder / "amdsmi.txt").write_text("".join(f"{row}\n" for row in rows))
    machine.environment |= {"ROCM_PATH": str(rocm), "STANDIN_AMDSMI": str(machine.folder / "amdsmi.txt")}
    return machine.cards("rocm", len(gpus), addresses=[gpu.address for gpu in gpus])
