"""torch's global switches, so that one test's settings don't reach the next test in the same rank."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._torch import private
from pytest_hwmatrix._torch.devices import attempt
from pytest_hwmatrix._vendors.lookup import real_vendor_of


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


_DEVICE_TYPES = {
    "privateuseone" if real_vendor_of(name).takes_extension_slot() else spec.device_string
    for name, spec in BACKENDS.items()
}
_SWITCHES = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (private.explicit_default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_determinism, lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1])),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(_attribute(torch.backends.mkldnn, name) for name in ("enabled", "deterministic")),
    *(
        _attribute(torch.backends.cuda.matmul, f"allow_{name}")
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
    ),
    *(
        (getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
    *(
        (functools.partial(read, kind), functools.partial(write, kind))
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
        for kind in _DEVICE_TYPES
    ),
)
#: The owners of an `fp32_precision`, each before those that inherit from it. torch 2.9 brought them.
_PRECISIONS = [
    functools.reduce(getattr, path.split(".")[1:], torch)
    for path in (
        *("torch.backends", "torch.backends.cudnn", "torch.backends.cuda.matmul"),
        *(f"torch.backends.cudnn.{operator}" for operator in ("conv", "rnn")),
        *(f"torch.backends.mkldnn.{operator}" for operator in ("matmul", "conv", "rnn")),
    )
    if hasattr(torch.backends, "fp32_precision")
]


def _precisions() -> list[tuple[str, ...]]:
    """A switch that was never set reads as the global one, so each is read under several of those."""
    if not _PRECISIONS:
        return []
    in_force, readings = torch.backends.fp32_precision, []
    for tried in ("ieee", "tf32", in_force):
        private.set_global_precision(tried)
        readings.append([owner.fp32_precision for owner in _PRECISIONS])
    return list(zip(*readings, strict=True))


def _restore_precisions(wanted: list[tuple[str, ...]]) -> None:
    if _precisions() == wanted:
        return
    for position, (owner, readings) in enumerate(zip(_PRECISIONS, wanted, strict=True)):
        for value in ("none", readings[-1]):
            if _precisions()[position] != readings:
                owner.fp32_precision = value


def snapshot() -> Callable[[], bool]:
    """Returns the function that puts back whatever has changed since, and tells whether it could.

    It can't always: cuDNN's precisions start in a state that no setter leads back to.
    """
    values, precisions = [attempt(read) for read, _ in _SWITCHES], _precisions()

    def restore() -> bool:
        # First as well, since the older switches refuse to be read while the newer ones contradict them.
        _restore_precisions(precisions)
        changed = [
            (switch, value) for switch, value in zip(_SWITCHES, values, strict=True) if attempt(switch[0]) != value
        ]
        if not changed:
            return _precisions() == precisions
        for (_, write), value in changed:
            attempt(functools.partial(write, value))
        _restore_precisions(precisions)
        return _precisions() == precisions and all(attempt(read) == value for (read, _), value in changed)

    return restore
