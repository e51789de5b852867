"""A new `Accelerator` on a given device. Holds the private calls that reset accelerate's global state."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import accelerate
from accelerate.state import AcceleratorState, GradientState

from pytest_hwmatrix._process.environment import LAUNCHER_VARIABLES


@contextlib.contextmanager
def new_accelerator(device: str, collective: str | None) -> Iterator[Any]:
    """`collective` is None outside a distributed test."""
    _reset()
    # `cpu=True` is also how accelerate is told to use gloo, which simulated devices need.
    over_gloo = device == "cpu" or collective == "gloo"
    try:
        with mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=device):
            for name in () if collective else LAUNCHER_VARIABLES:
                os.environ.pop(name, None)
            os.environ.pop("ACCELERATE_USE_CPU", None)
            accelerator = accelerate.Accelerator(cpu=over_gloo)
        yield accelerator
    finally:
        _reset()


def _reset() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
