"""Bare storages, which a CPU build of torch can neither make nor resize on a device."""

from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.aliases import CPU


def patch(device_type: str) -> None:
    storage = torch.UntypedStorage
    stock_new, stock_empty, stock_resize = storage.__new__, storage.new, storage.resize_

    def is_ours(device: Any) -> bool:
        return isinstance(device, int) or (device is not None and torch.device(device).type == device_type)

    def create(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(kwargs.get("device")):
            return stock_new(cls, *args, **kwargs)
        return _copied_to(stock_new(cls, *args, device=CPU), torch.device(kwargs["device"]))

    def resize(self: Any, size: int) -> Any:
        if not is_ours(self.device):
            return stock_resize(self, size)
        with private.without_modes():
            resized, kept = torch.empty(size, dtype=torch.uint8, device=self.device), min(size, self.nbytes())
            if kept:
                resized[:kept] = _bytes_of(self)[:kept]
        private.swap_memory(self, resized.untyped_storage())
        return self

    def restore(host: Any, location: str) -> Any:
        name, _, index = location.partition(":")
        is_here = name == device_type and int(index or 0) < torch.accelerator.device_count()
        return _copied_to(host, torch.device(location)) if is_here else None  # torch then says what is wrong

    storage.__new__ = staticmethod(create)
    storage.new = lambda self: storage(device=self.device) if is_ours(self.device) else stock_empty(self)
    storage.resize_ = resize
    torch.serialization.register_package(1, lambda _: None, restore)


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copied_to(host: Any, device: Any) -> Any:
    with private.without_modes():
        return _bytes_of(host).to(device).untyped_storage()
