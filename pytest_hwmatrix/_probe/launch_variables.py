"""Variables that a vendor wants set before ranks start. Its own function is asked, in a child."""

import functools
import os

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import ask
from pytest_hwmatrix._process.environment import quiet_environment


class LaunchError(Exception):
    """Its text follows the name of whoever could not start."""


def launch_variables(inventory: Inventory, backend: str, world_size: int, timeout: float) -> dict[str, str]:
    spec = spec_of(backend)
    if spec.launch_hook is None:
        return {}
    job = {"backend": backend, "loader": inventory.backend(backend).loader, "world_size": world_size}
    answer = ask("pytest_hwmatrix._probe.launch_variables:main", job, quiet_environment(), timeout)
    if answer is None or "error" in answer:
        how = f"raised {answer['error']}" if answer else f"crashed, or gave no answer in {timeout:g} s"
        raise LaunchError(f"could not start: torch.{spec.device_string}.{spec.launch_hook} {how}")
    return dict(answer["variables"])


def main(channel: Channel, job: Json) -> None:
    from pytest_hwmatrix._torch.devices import device_module
    from pytest_hwmatrix._torch.loading import ensure_backend

    ensure_backend(job["backend"], job["loader"])
    before = dict(os.environ)
    path = (spec_of(job["backend"]).launch_hook or "").split(".")
    try:
        functools.reduce(getattr, path, device_module(job["backend"]))(nproc_per_node=job["world_size"])
    except Exception as error:
        channel.send(error=describe_error(error))
    else:
        channel.send(variables=dict(os.environ.items() - before.items()))
