"""Runs in a child: asks torch about the built-in backends, or about those of one vendor's package.

Each finding is sent as soon as it is known, so that a crash or a hang costs only the step in progress.
"""

import dataclasses
from typing import Any

import torch

from pytest_hwmatrix._model.backends import BUILT_IN, own_device_string, spec_of
from pytest_hwmatrix._model.codec import FrozenDict, Json, encode
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._torch import devices, facts
from pytest_hwmatrix._torch.dtypes import read_dtypes
from pytest_hwmatrix._torch.loading import load_package


def main(channel: Channel, job: Json) -> None:
    """`job["indices"]` names the devices to check when an earlier child has already counted them."""
    torch.set_num_threads(1)
    if job["loader"] is None:
        build = facts.build_facts()
        channel.send(event="build", build=build)
        backends = ["cpu", *filter(None, [build["backend"]]), *_other_accelerator()]
    else:
        channel.send(event="loading")
        before = set(vars(torch))
        try:
            load_package(job["loader"], job["backend"])
        except (Exception, SystemExit) as error:
            channel.send(event="import-error", error=describe_error(error))
            backends = []
        else:
            added = [name for name in vars(torch).keys() - before if _is_device_type(name)]
            backends = [job["backend"]] if job["backend"] else sorted(added)
    if job["indices"] is None:
        for backend in backends:
            _read_backend(channel, backend)
    elif backends:
        _check_devices(channel, job["backend"], job["indices"])
    channel.send(event="done")


def _other_accelerator() -> list[str]:
    """A backend beyond the table that is compiled in, or that registered without an entry point."""
    name = facts.attempt(lambda: torch.accelerator.current_accelerator().type)
    return [name] if name and name not in BUILT_IN else []


def _is_device_type(name: str) -> bool:
    return hasattr(getattr(torch, name), "is_available") and facts.attempt(lambda: torch.device(name)) is not None


def _read_backend(channel: Channel, backend: str) -> None:
    channel.send(event="counting", backend=backend)
    try:
        # `is_available` hides the runtime's error. And until the runtime starts, the count is a management
        # library's, which knows neither MIG slices nor every mask.
        _start(backend)
        count, error = devices.device_count(backend), None
    except Exception as raised:
        count, error = 0, describe_error(raised)
    channel.send(
        event="counted",
        backend=backend,
        count=count,
        error=error,
        registered=devices.device_module(backend) is not None,
        collective=facts.attempt(lambda: facts.collective_of(backend)),
    )
    if not spec_of(backend).one_device_per_process:
        _check_devices(channel, backend, list(range(count)))
    if count > 1:
        channel.send(event="peers", backend=backend, pairs=facts.peer_pairs(backend, list(range(count))))


def _start(backend: str) -> None:
    initialise: Any = getattr(devices.device_module(backend), "init", None)
    if backend in BUILT_IN and initialise is not None:
        initialise()


def _check_devices(channel: Channel, backend: str, indices: list[int]) -> None:
    for index in indices:
        channel.send(event="checking", backend=backend, index=index)
        name = own_device_string(backend, index)
        own_index = 0 if spec_of(backend).one_device_per_process else index
        device = dataclasses.replace(facts.describe_device(backend, own_index), index=index)
        channel.send(event="checking", backend=backend, index=index, device=encode(device))
        try:
            devices.check_arithmetic(name)
            dtypes = read_dtypes(backend, name, device.arch)
            devices.check_arithmetic(name)  # or a device that died meanwhile would merely lack some dtypes
            device = dataclasses.replace(device, dtypes=FrozenDict(dtypes))
        except Exception as error:
            device = dataclasses.replace(device, problem=describe_error(error), busy=devices.says_busy(error))
        channel.send(event="device", backend=backend, device=encode(device))
