"""torch's global switches, so that one test's settings don't reach the next test in the same rank."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_hwmatrix._torch import private
from pytest_hwmatrix._torch.facts import attempt


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


_SWITCHES = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (private.explicit_default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_determinism, lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1])),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(
        (functools.partial(torch.is_autocast_enabled, kind), functools.partial(torch.set_autocast_enabled, kind))
        for kind in ("cpu", "cuda", "xpu", "mps", "hpu", "privateuseone")
    ),
)


def snapshot() -> Callable[[], None]:
    """Returns the function that puts back whatever has changed since."""
    values = [attempt(read) for read, _ in _SWITCHES]

    def restore() -> None:
        for (read, write), value in zip(_SWITCHES, values, strict=True):
            if attempt(read) != value:
                attempt(functools.partial(write, value))

    return restore
