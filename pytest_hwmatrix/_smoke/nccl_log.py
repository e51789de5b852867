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
_WARNING = re.compile(r"(?:(?P<file>[\w/.]+):\d+ (?:\(\w+\) )?)?NCCL WARN (?P<text>.+)")
NO_PEER_QUERY = r"nvmlDeviceGetP2PStatus\(.*\) failed: Not Supported"

#: The first that matches holds. One message can have several causes, which its errno and its file tell apart.
_REMEDIES = (
    (
        r"failed to extend /dev/shm(?!.*error: )|(failed to extend|shared memory segment).*No space left",
        "/dev/shm is too small: start the container with --shm-size=1g --ulimit memlock=-1.",
    ),
    (
        r"shared memory segment.*(Permission denied|Read-only file system)",
        "/dev/shm can't be written: mount it writable, with mode 1777.",
    ),
    (r"shared memory segment.*Too many open files", "Raise the limit on open files, with `ulimit -n`."),
    (
        r"while attaching to shared memory segment",
        "Try NCCL_CUMEM_HOST_ENABLE=0. Also check that nothing clears /dev/shm, as systemd does with RemoveIPC=yes.",
    ),
    (
        r"while creating shared memory segment",
        "Check that /dev/shm is mounted, writable and not full. NCCL_SHM_DISABLE=1 does without it, slowly.",
    ),
    (
        r"transport/nvls\.cc.*Cuda failure 1 'invalid argument'",
        "The fabric manager has been restarted since the cards were: reboot, or set NCCL_NVLS_ENABLE=0 meanwhile.",
    ),
    (
        r"transport/p2p\.cc.*(Cuda failure 217|peer access is not supported)",
        "These cards can't reach each other as peers: set NCCL_P2P_DISABLE=1.",
    ),
    (r"Cuda failure 217|peer access is not supported between these two devices", "Set NCCL_CUMEM_HOST_ENABLE=0."),
    (
        r"CUDA unknown error",
        "As after a suspend, reload the module: `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`. "
        "Check that /dev/nvidia-uvm exists, in a container too.",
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
        "NCCL queries every GPU, even unused ones, and one does not answer: find it with `nvidia-smi`.",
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
    return match and one_line(match["text"]) + (f" ({match['file']})" if match["file"] else "")


def remedy_for(text: str) -> str | None:
    return next((remedy for pattern, remedy in _REMEDIES if re.search(pattern, text, re.IGNORECASE)), None)
