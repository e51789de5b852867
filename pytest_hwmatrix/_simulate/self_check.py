"""Tries the simulation once on each build of torch, so that a new one needs no list of tested versions."""

import contextlib
import os
import time
from pathlib import Path

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import locked
from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._simulate.autoload import autoload
from pytest_hwmatrix._simulate.installed_torch import torch_build

_TIMEOUT = 300.0


def check_once(shim: Path, device_type: str) -> None:
    """Under the simulation's variables. Raises `InputError`."""
    passed = shim.with_name(f"checked-{device_type}")
    if passed.exists():
        return
    with locked(shim.with_name("check.lock"), _TIMEOUT):
        if not passed.exists() and (fault := _first_fault(device_type)):
            raise InputError(f"its self-check fails with torch {torch_build()['__version__']}: {one_line(fault)}.")
        with contextlib.suppress(OSError):
            passed.touch()


def _first_fault(device_type: str) -> str | None:
    child = Child(f"{__name__}:look_for_faults", device_type, os.environ)
    try:
        answer = next(child.messages_until(time.monotonic() + _TIMEOUT), None)
        if answer is not None:
            return str(answer["fault"]) if answer["fault"] else None
        return f"it {child.ending_with_stderr()}" if child.ended else f"it gave no answer in {_TIMEOUT:g} s"
    finally:
        child.stop()


def look_for_faults(channel: Channel, device_type: str) -> None:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # which would wrap an error in one that says nothing
    from pytest_hwmatrix._simulate.device.built_in.faults import faults

    autoload()
    channel.send(fault=next(faults(device_type), None))
