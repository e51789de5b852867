"""What NCCL's log says about its transports and its errors. A line that is not known here is ignored."""

import re
from collections.abc import Sequence

from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._smoke.results import Route

# Brackets hold a bus id up to NCCL 2.18.1 and a device number after it, so only the ranks before them are read.
_ROUTE = re.compile(
    r"NCCL INFO Channel \d+(?:/\d+)? ?: (\d{1,6})\[[0-9a-fA-F]+\] -> (\d{1,6})\[[0-9a-fA-F]+\]"
    r"(?: \[(?:send|receive)\])? via (direct shared memory|(?:P2P|SHM|NET)(?:/[\w/\[\]]+(?: pointer)?)?)(?!\w)"
)
_PATH = re.compile(r"NCCL INFO Pattern \d+, .*\btype (\w+)/\w+")
_WARNING = re.compile(r"NCCL WARN (.+)")

_REMEDIES = (
    (
        r"failed to extend /dev/shm|while creating shared memory segment",
        "/dev/shm is too small: start the container with --shm-size=1g --ulimit memlock=-1.",
    ),
    (
        r"Cuda failure 217|peer access is not supported between these two devices",
        "Set NCCL_CUMEM_HOST_ENABLE=0. In Docker with NCCL before 2.26.5, also add --cap-add SYS_NICE.",
    ),
    (
        r"P2P is disabled between NVLINK connected GPUs",
        "An NVLink is broken: reseat or repair it. NCCL_IGNORE_DISABLED_P2P=1 only hides the fault.",
    ),
    (
        r"Failed to bind NVLink SHARP",
        "The switch fabric is at fault: check the fabric manager, and set NCCL_NVLS_ENABLE=0 meanwhile.",
    ),
    (r"no socket interface found", "Set NCCL_SOCKET_IFNAME to an interface that is up."),
    (
        r"nvmlDeviceGet(HandleByIndex|P2PStatus)\(.*\) failed",
        "NCCL queries every GPU, even unused ones, and one does not answer: find it with `hwmatrix doctor`.",
    ),
    (
        r"Duplicate GPU detected|Multiple ranks (detected|are) using the same GPU",
        "Two ranks are on one GPU: give each rank its own, or use fewer ranks.",
    ),
    (r"system not yet initialized|error 802", "Start nvidia-fabricmanager, in the same version as the driver."),
    (r"no kernel image is available", "This torch has no kernels for the card: install a build that has."),
    (r"busy or unavailable", "Another process holds a card in exclusive mode: end it, or run `nvidia-smi -c 0`."),
)


def read_routes(log: str) -> tuple[Route, ...]:
    found = {(int(match[1]), int(match[2]), match[3]) for match in _ROUTE.finditer(log)}
    return tuple(
        Route(ranks=(one, other), kind="SHM" if detail.startswith("direct") else detail[:3], detail=detail)
        for one, other, detail in sorted(found)
    )


def read_paths(log: str) -> set[str]:
    """The paths inside the node, such as NVL or PIX. "via P2P" alone does not tell NVLink from PCIe."""
    return set(_PATH.findall(log))


def describe_transport(routes: Sequence[Route], paths: set[str]) -> str:
    if not routes:
        return "unknown"
    path = f" (path {', '.join(sorted(paths))})" if paths else ""
    return ", ".join(sorted({route.detail for route in routes})) + path


def first_warning(log: str) -> str | None:
    """torch's exception is generic; the cause is in this line."""
    match = _WARNING.search(log)
    return one_line(match[1]) if match else None


def remedy_for(text: str) -> str | None:
    return next((remedy for pattern, remedy in _REMEDIES if re.search(pattern, text, re.IGNORECASE)), None)
