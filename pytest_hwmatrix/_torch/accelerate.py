"""A new `Accelerator` on a given device. Holds the private calls that reset accelerate's global state."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import accelerate
from accelerate.state import AcceleratorState, GradientState, PartialState

from pytest_hwmatrix._model.errors import private_attribute
from pytest_hwmatrix._process.environment import LAUNCHER_VARIABLES

_STATES = [
    private_attribute(state_class, "_shared_state", "accelerate")
    for state_class in (PartialState, AcceleratorState, GradientState)
]


@contextlib.contextmanager
def new_accelerator(device: str, collective: str | None) -> Iterator[Any]:
    """Give an `Accelerator` on `device`, with fresh state. `collective` is None outside a distributed test."""
    restore_state()
    # `cpu=True` is also how accelerate is told to use gloo, which simulated devices need.
    over_gloo = device == "cpu" or collective == "gloo"
    try:
        with mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=device):
            if not collective:
                for name in LAUNCHER_VARIABLES:
                    os.environ.pop(name, None)
            os.environ.pop("ACCELERATE_USE_CPU", None)
            accelerator = accelerate.Accelerator(cpu=over_gloo)
        yield accelerator
    finally:
        restore_state()


def read_state() -> list[dict[str, Any]]:
    """Return a copy of accelerate's global state."""
    return [dict(shared) for shared in _STATES]


def restore_state(states: Sequence[dict[str, Any]] = ({}, {}, {})) -> None:
    """Put accelerate's global state back, by default to that of a new process."""
    for shared, state in zip(_STATES, states, strict=True):
        shared.clear()
        shared.update(state)
