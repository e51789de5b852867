"""torch, the vendors' packages, the driver and NCCL."""

import re

from pytest_hwmatrix._doctor.model import (
    BUSY_REMEDY,
    CheckStatus,
    Finding,
    Observations,
    could_not_run,
    not_applicable,
    ok,
    worst_of,
)
from pytest_hwmatrix._model.backends import BUILT_IN, NVIDIA, spec_of
from pytest_hwmatrix._model.inventory import known_to_driver, lacks_package
from pytest_hwmatrix._model.oldest_torch import OLDEST_TORCH, age_warning
from pytest_hwmatrix._select.patterns import matches, release_of
from pytest_hwmatrix._smoke.nccl_log import remedy_for
from pytest_hwmatrix._vendors.base import vendor_of

# Within a major version, a newer runtime runs on any driver from these on.
_FIRST_DRIVER = {11: "450.80.02", 12: "525", 13: "580"}
# Jetson parts run only code that was built for exactly them.
_NEEDS_OWN_KERNELS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))
_KERNEL = re.compile(r"(sm|compute)_(\d+)(\d)([a-z]?)")


def torch(seen: Observations) -> Finding:
    inventory = seen.inventory
    if inventory.backend("cpu").status == "broken":
        return Finding(
            "failed", str(inventory.backend("cpu").reason), 'Run `python -c "import torch"`, and reinstall torch.'
        )
    if inventory.versions.get("torch") is None:
        return Finding("warning", "torch is not installed", "Install the build for this machine, from pytorch.org.")
    if warning := age_warning(inventory):
        return Finding("warning", warning, f"Upgrade to torch {OLDEST_TORCH} or later.")
    return ok(f"torch {inventory.versions['torch']}, a {inventory.torch_build} build")


def package(seen: Observations) -> Finding:
    inventory, findings = seen.inventory, []
    for name, backend in inventory.backends.items():
        cards, spec = inventory.cards_of(name), spec_of(name)
        if not (cards or backend.status == "broken") or not lacks_package(inventory, name):
            continue
        if backend.status == "available" or inventory.evidence != "real":
            continue
        offered = name in seen.nodes or known_to_driver(cards)
        for_display = spec.drives_screens and not known_to_driver(cards)
        if for_display and seen.accelerators():
            findings.append(ok(f"the {spec.hardware} is left unused beside {seen.accelerators()[0]}"))
        else:
            which = "from pytorch.org" if name in BUILT_IN else "in the version for this torch"
            status: CheckStatus = "failed" if backend.status == "broken" or (offered and not for_display) else "warning"
            findings.append(Finding(status, str(backend.reason), f"Install {spec.package}, {which}."))
    return worst_of(
        findings, ok("no card lacks its package") if inventory.cards else not_applicable("there is no card")
    )


def autoload(seen: Observations) -> Finding:
    findings = [
        Finding(
            "failed",
            f"{module} breaks `import torch`: {error}",
            f"Uninstall {module}, or install the version for this torch. TORCH_DEVICE_BACKEND_AUTOLOAD=0 avoids it.",
        )
        for module, error in seen.inventory.import_breakers.items()
    ]
    return worst_of(findings, ok("no package breaks `import torch`"))


def backends(seen: Observations) -> Finding:
    general = "Mend what the other checks find, or else reinstall the vendor's driver and package."
    findings = [
        Finding(
            "failed",
            f"{name} is {backend.trouble}: {backend.reason}",
            BUSY_REMEDY if backend.trouble == "busy" else remedy_for(backend.reason or "") or general,
        )
        for name, backend in seen.inventory.backends.items()
        if backend.status == "broken" and not lacks_package(seen.inventory, name)  # that has its own check
    ]
    return worst_of(findings, ok(f"computed a checked value on {', '.join(seen.inventory.present())}"))


def driver_library(seen: Observations) -> Finding:
    source = seen.inventory.sources.get("nvml")
    if source is not None and source.state == "mismatch":
        remedy = "The driver was upgraded while loaded: reboot, or reload the nvidia kernel modules."
        return Finding("failed", f"NVIDIA's kernel driver and its library differ in version ({source.detail})", remedy)
    if source is not None and source.state == "failed":
        cause = (
            "Under WSL, update the Windows driver."
            if seen.on_wsl
            else "A container that has lost its devices has to be restarted."
        )
        computes = seen.inventory.backend(NVIDIA).status == "available"
        return Finding(
            "warning" if computes else "failed", f"NVML does not start: {source.detail}", f"Run `nvidia-smi`. {cause}"
        )
    if source is not None and source.state == "ok":
        return ok(f"NVIDIA's driver {seen.inventory.versions.get('driver')} and its library agree")
    return not_applicable("no NVIDIA driver is loaded")


def driver_version(seen: Observations) -> Finding:
    versions = seen.inventory.versions
    runtime, driver, newest = (release_of(versions.get(name)) for name in ("cuda", "driver", "driver_cuda"))
    if runtime is None or not (seen.inventory.cards_of(NVIDIA) or NVIDIA in seen.inventory.present()):
        return not_applicable("needs a CUDA build of torch and an NVIDIA GPU")
    major = int(runtime.split(".")[0])
    if driver is not None and major in _FIRST_DRIVER:
        fits = matches(driver, f">={_FIRST_DRIVER[major]}")
    elif newest is not None:
        fits = matches(newest, f">={major}")
    else:
        return could_not_run("the driver's version is unknown")
    found = f"torch's CUDA {runtime} on driver {driver}" + (f" (CUDA {newest})" if newest else "")
    if fits or seen.inventory.backend(NVIDIA).status == "available":
        return ok(found if fits else f"{found}, through forward compatibility")
    wanted = f"{_FIRST_DRIVER[major]} or later" if major in _FIRST_DRIVER else f"one for CUDA {major}"
    return Finding(
        "failed",
        f"{found}: the driver is too old",
        f"Upgrade the driver to {wanted}, or install a torch for an older CUDA.",
    )


def kernels(seen: Observations) -> Finding:
    inventory = seen.inventory
    name = (inventory.torch_build or "").lower()
    found, advice = inventory.backend(name), vendor_of(name).kernel_advice
    archs = {card.arch for card in inventory.cards_of(name) if card.arch}
    archs |= {device.arch for device in (*found.devices, *found.faulty) if device.arch}
    if advice is None or not (archs or inventory.cards_of(name)):
        return not_applicable("needs a CUDA or ROCm build of torch, and a card for it")
    if not archs or not inventory.torch_archs:
        return could_not_run("the architecture of the cards, or the list of torch's kernels, is unknown")
    built = ", ".join(inventory.torch_archs)
    working = {device.arch for device in found.devices}
    lacking = sorted(arch for arch in archs - working if not has_kernels(arch, inventory.torch_archs))
    if lacking:
        return Finding(
            "failed", f"this torch has no kernels for architecture {', '.join(lacking)}, only for {built}", advice
        )
    if found.unused:
        spare = found.unused[0]
        # A mask would have renumbered the devices, and its entries are not known here.
        cards = "the other cards" if inventory.masks else ",".join(str(device.index) for device in found.devices)
        remedy = f"Set {spec_of(name).masks[0]} to {cards}, so that other programs leave it alone too."
        return Finding("warning", f"{inventory.device_string(name, spare.index)} is unused: {spare.problem}", remedy)
    return ok(f"this torch has kernels for {', '.join(sorted(archs))}")


def has_kernels(arch: str, built: tuple[str, ...]) -> bool:
    if not re.fullmatch(r"\d+\.\d+", arch):
        return arch in (entry.partition(":")[0] for entry in built)
    card = tuple(map(int, arch.split(".")))
    for kind, major, minor, suffix in (match.groups() for match in map(_KERNEL.fullmatch, built) if match):
        target = (int(major), int(minor))
        exact_only = suffix == "a" or (kind == "sm" and (card in _NEEDS_OWN_KERNELS or target in _NEEDS_OWN_KERNELS))
        any_major = kind == "compute" and not suffix  # PTX is compiled on the spot
        if target == card or (not exact_only and target <= card and (any_major or target[0] == card[0])):
            return True
    return False


def nccl(seen: Observations) -> Finding:
    inventory = seen.inventory
    if inventory.torch_build is None or "nccl" not in spec_of(inventory.torch_build.lower()).versions:
        return not_applicable("needs a CUDA or ROCm build of torch")
    if version := inventory.versions.get("nccl"):
        return ok(f"NCCL {version}")
    if len(inventory.backend(inventory.torch_build.lower()).devices) < 2:
        return ok("this torch has no NCCL, which a single GPU does not need")
    return Finding(
        "warning", "this torch has no NCCL", "Use a Linux build of torch (on Windows, under WSL) for several GPUs."
    )
