"""torch's global switches, so that one test's settings don't reach the next test in the same rank."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._torch import private
from pytest_hwmatrix._torch.devices import attempt
from pytest_hwmatrix._vendors.lookup import real_vendor_of


class _Switch(NamedTuple):
    """One global setting."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _keyed_switch(read: Callable[..., Any], write: Callable[..., Any], *key: Any) -> _Switch:
    """Make a switch of two functions whose first arguments say which setting is meant."""
    return _Switch(functools.partial(read, *key), functools.partial(write, *key))


def _attribute(owner: Any, name: str) -> _Switch:
    return _keyed_switch(getattr, setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(determinism: tuple[bool, bool]) -> None:
    is_enabled, only_warns = determinism
    torch.use_deterministic_algorithms(is_enabled, warn_only=only_warns)


def _all_switches() -> Iterator[_Switch]:
    """Yield every switch but the `fp32_precision` ones, in the order in which they are put back."""
    yield _Switch(torch.get_default_dtype, torch.set_default_dtype)
    yield _Switch(private.explicit_default_device, torch.set_default_device)
    yield _Switch(torch.is_grad_enabled, torch.set_grad_enabled)
    yield _Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield _Switch(torch.get_num_threads, torch.set_num_threads)
    yield _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    yield _Switch(_determinism, _set_determinism)
    for name in ("enabled", "benchmark", "deterministic", "allow_tf32"):
        yield _attribute(torch.backends.cudnn, name)
    for name in ("enabled", "deterministic"):
        yield _attribute(torch.backends.mkldnn, name)
    cuda = torch.backends.cuda
    for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
        yield _attribute(cuda.matmul, f"allow_{name}")
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield _Switch(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
    device_types = {
        "privateuseone" if real_vendor_of(name).takes_extension_slot() else spec.device_string
        for name, spec in BACKENDS.items()
    }
    for device_type in device_types:
        yield _keyed_switch(torch.is_autocast_enabled, torch.set_autocast_enabled, device_type)
        yield _keyed_switch(torch.get_autocast_dtype, torch.set_autocast_dtype, device_type)


def _precision_owners() -> list[Any]:
    """Return the objects that have an `fp32_precision`, each before those that inherit from it."""
    backends = torch.backends
    if not hasattr(backends, "fp32_precision"):  # torch 2.9 brought them
        return []
    return [
        backends,
        backends.cudnn,
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.rnn,
    ]


_SWITCHES = list(_all_switches())
_PRECISION_OWNERS = _precision_owners()


def _precisions() -> list[tuple[str, ...]]:
    """Return each owner's precision as it reads under several global ones, the one in force last.

    One reading would not do, because a precision that was never set reads as the global one.
    """
    if not _PRECISION_OWNERS:
        return []
    in_force = torch.backends.fp32_precision
    readings = []
    for tried in ("ieee", "tf32", in_force):
        private.set_global_precision(tried)
        readings.append([owner.fp32_precision for owner in _PRECISION_OWNERS])
    return list(zip(*readings, strict=True))


def _restore_precisions(wanted: list[tuple[str, ...]]) -> None:
    """Have each owner inherit its precision, or else set it, whichever gives the wanted readings."""
    if _precisions() == wanted:
        return
    for position, (owner, readings) in enumerate(zip(_PRECISION_OWNERS, wanted, strict=True)):
        for value in ("none", readings[-1]):
            if _precisions()[position] != readings:
                owner.fp32_precision = value


def snapshot() -> Callable[[], bool]:
    """Return a function that puts back whatever has changed since now, and says whether it could.

    It can't always: cuDNN's precisions start in a state that no setter leads back to.
    """
    saved = [(switch, attempt(switch.read)) for switch in _SWITCHES]
    precisions = _precisions()

    def restore() -> bool:
        # These go first as well as last, since reading an older switch raises while the newer ones contradict it.
        _restore_precisions(precisions)
        changed = [(switch, value) for switch, value in saved if attempt(switch.read) != value]
        if not changed:
            return _precisions() == precisions
        for switch, value in changed:
            attempt(functools.partial(switch.write, value))
        _restore_precisions(precisions)
        if _precisions() != precisions:
            return False
        return all(attempt(switch.read) == value for switch, value in changed)

    return restore
