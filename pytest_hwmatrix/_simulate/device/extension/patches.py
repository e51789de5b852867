"""Python can't give torch a generator, pinned memory or a current device, so these calls are rerouted."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.extension.memory import Memory


def patch_torch(memory: Memory) -> None:
    _patch_generator(memory)
    private.wrap_backward(_on_this_thread)
    torch.Tensor.pin_memory = lambda tensor, device=None: _pinned(tensor)
    torch.Tensor.is_pinned = lambda tensor, device=None: hasattr(tensor.untyped_storage(), "was_pinned")
    torch.Tensor.record_stream = lambda tensor, stream: None  # torch's own takes only its own class of stream
    torch.Tensor.new = _on_own_device(torch.Tensor.new, memory)
    torch.Tensor.new_tensor = _on_own_device(torch.Tensor.new_tensor, memory)


def follow_current_device(memory: Memory) -> None:
    """These ask C++ for the current device, which always says 0. Needed only once another is made current."""

    def resolve(value: Any) -> Any:
        bare = isinstance(value, str | torch.device) and str(value) == memory.name
        return torch.device(memory.name, memory.current) if bare else value

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def with_current_device(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return function(*map(resolve, args), **{name: resolve(value) for name, value in kwargs.items()})

        return with_current_device

    private.remember_factories()
    for owner, name in ((torch.Tensor, "to"), (torch, "tensor"), (torch, "as_tensor"), (torch, "asarray")):
        setattr(owner, name, wrap(getattr(owner, name)))
    private.allow_on_lazy_parameters(torch.Tensor.to)


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """The engine has a worker thread for device 0 only."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


def _on_own_device(new: Callable[..., Any], memory: Memory) -> Callable[..., Any]:
    @functools.wraps(new)
    def new_like(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        created = new(tensor, *args, **kwargs)
        if tensor.device.type == memory.name and kwargs.get("device") is None and created.device != tensor.device:
            return created.detach().to(tensor.device).requires_grad_(created.requires_grad)
        return created

    return new_like


def _pinned(tensor: Any) -> Any:
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    pinned.untyped_storage().was_pinned = True
    return pinned


def _patch_generator(memory: Memory) -> None:
    stock = torch.Generator

    class AnyGenerator(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock)

    class Generator(stock, metaclass=AnyGenerator):  # type: ignore[misc,valid-type]
        """A CPU generator that says it is on the simulated device."""

        def __new__(cls, device: Any = "cpu") -> Any:
            if torch.device(device).type != memory.name:
                return stock(device)
            generator = super().__new__(cls, "cpu")
            generator.device = torch.device(memory.name, memory.index_of(device))
            memory.own_generators[private.address_of(generator)] = generator
            return generator

        device: Any = None

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"  # where pickle looks for it
    torch.Generator = Generator
