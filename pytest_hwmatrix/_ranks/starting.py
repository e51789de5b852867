"""What all ranks that we start have in common, be they for a test or for the smoke test."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import NoAnswerError, ask
from pytest_hwmatrix._process.environment import quiet_environment, rank_variables, spare_port
from pytest_hwmatrix._vendors.lookup import vendor_of

T = TypeVar("T")


class LaunchError(Exception):
    """Ranks could not be started. The text follows their name in a sentence."""


def variables_of_ranks(
    inventory: Inventory, backend: str, indices: Sequence[int], timeout: float
) -> list[dict[str, str]]:
    """Return the environment variables for a rank on each of these devices. Raise `LaunchError` if that fails."""
    size = len(indices)
    port = spare_port()
    common = _launch_variables(inventory, backend, size, timeout)
    is_shared = backend != "cpu" and len(set(indices)) < size
    all_variables = []
    for rank, index in enumerate(indices):
        binding = vendor_of(backend).binding(inventory, index, is_rank=True)
        variables = common | binding | rank_variables(rank, size, port)
        if is_shared:
            variables |= _as_a_host_of_its_own(rank, size, port)
        all_variables.append(variables)
    return all_variables


def _as_a_host_of_its_own(rank: int, size: int, port: int) -> dict[str, str]:
    """Return the variables that make NCCL take a rank for a host of its own.

    NCCL rejects two ranks on one card only if their hosts are the same too (`src/init.cc`).
    """
    return {
        # It replaces the hash of the host's name (`getHostHash` in `src/misc/utils.cc`).
        "NCCL_HOSTID": f"hwmatrix-{port}-{rank}",
        # These hosts talk through sockets on loopback, and open no other.
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_RAS_ENABLE": "0",
        # Several hosts start the check for NVLink between them, which on a GB200 brings P2P back or fails.
        "NCCL_MNNVL_ENABLE": "0",
        # Many libraries take LOCAL_RANK for a device's index.
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_RANK": str(rank),
        "GROUP_WORLD_SIZE": str(size),
    }


def again_after_cooldown(backend: str, run: Callable[[], T], start_errors: Callable[[T], Iterable[str]]) -> T:
    """Run ranks, and once more if their library would not start yet because earlier ones were killed."""
    vendor = vendor_of(backend)
    result = run()
    if vendor.early_start_code(start_errors(result)) is None:
        return result
    time.sleep(vendor.seconds_until_start(0.0))
    return run()


def _launch_variables(inventory: Inventory, backend: str, world_size: int, timeout: float) -> dict[str, str]:
    """Return the variables that the vendor's package wants its ranks to have. Raises `LaunchError`."""
    job = {"backend": backend, "loader": inventory.backend(backend).loader, "world_size": world_size}
    try:
        return vendor_of(backend).launch_variables(lambda: ask(f"{__name__}:main", job, quiet_environment(), timeout))
    except NoAnswerError as error:
        package = spec_of(backend).package
        raise LaunchError(f"could not start: asked for their variables, {package} {error}") from None


def main(channel: Channel, job: Json) -> None:
    """In a child, have the vendor's package set its variables for ranks, and send those that it has changed."""
    from pytest_hwmatrix._torch.devices import device_module, ensure_backend  # the owner must work without torch

    ensure_backend(job["backend"], job["loader"])
    before = dict(os.environ)
    vendor_of(job["backend"]).set_launch_variables(device_module(job["backend"]), job["world_size"])
    channel.send(**dict(os.environ.items() - before.items()))
