"""The functions of torch that are replaced for a device written in Python, since torch's C++ can't serve it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.extension.memory import Memory


def patch_torch(memory: Memory) -> None:
    """Replace generators, the backward pass, pinning and `Tensor.new`."""
    _patch_generator(memory)
    torch_internals.wrap_backward(_on_this_thread)
    torch.Tensor.pin_memory = lambda tensor, device=None: _pinned(tensor)
    torch.Tensor.is_pinned = lambda tensor, device=None: hasattr(tensor.untyped_storage(), "was_pinned")
    torch.Tensor.record_stream = lambda tensor, stream: None  # torch's own takes only its own class of stream
    torch.Tensor.new = _on_own_device(torch.Tensor.new, memory)
    torch.Tensor.new_tensor = _on_own_device(torch.Tensor.new_tensor, memory)


def follow_current_device(memory: Memory) -> None:
    """Have `Tensor.to` and the functions like it take a device without an index as the current one.

    They ask C++ for the current device, which always says 0. So this is needed only once another is made current.
    """

    def resolve(value: Any) -> Any:
        lacks_an_index = isinstance(value, str | torch.device) and str(value) == memory.name
        return torch.device(memory.name, memory.current) if lacks_an_index else value

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def with_current_device(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return function(*map(resolve, args), **{name: resolve(value) for name, value in kwargs.items()})

        return with_current_device

    torch_internals.remember_factories()
    for owner, name in ((torch.Tensor, "to"), (torch, "tensor"), (torch, "as_tensor"), (torch, "asarray")):
        setattr(owner, name, wrap(getattr(owner, name)))
    torch_internals.allow_on_lazy_parameters(torch.Tensor.to)


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a backward pass on the calling thread, since the engine has a worker thread for device 0 only."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


def _on_own_device(new: Callable[..., Any], memory: Memory) -> Callable[..., Any]:
    """Wrap a method such as `Tensor.new`, so that its result is on the tensor's own device by default."""

    @functools.wraps(new)
    def new_like(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        created = new(tensor, *args, **kwargs)
        follows_the_tensor = tensor.device.type == memory.name and kwargs.get("device") is None
        if follows_the_tensor and created.device != tensor.device:
            return created.detach().to(tensor.device).requires_grad_(created.requires_grad)
        return created

    return new_like


def _pinned(tensor: Any) -> Any:
    """Return a copy whose storage is marked as pinned."""
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    pinned.untyped_storage().was_pinned = True
    return pinned


def _patch_generator(memory: Memory) -> None:
    """Replace `torch.Generator` with a class that accepts the simulated device."""
    original = torch.Generator

    class AnyGenerator(type(original)):  # type: ignore[misc]
        """Keeps `isinstance(generator, torch.Generator)` true of torch's own generators."""

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    class Generator(original, metaclass=AnyGenerator):  # type: ignore[misc,valid-type]
        """A CPU generator that says it is on the simulated device."""

        def __new__(cls, device: Any = "cpu") -> Any:
            if torch.device(device).type != memory.name:
                return original(device)
            generator = super().__new__(cls, "cpu")
            generator.device = torch.device(memory.name, memory.index_of(device))
            memory.own_generators[torch_internals.address_of(generator)] = generator
            return generator

        device: Any = None

    # This is where pickle looks for it.
    Generator.__module__ = "torch"
    Generator.__qualname__ = "Generator"
    torch.Generator = Generator
