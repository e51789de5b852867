"""`torch.cuda`'s streams and events, on top of torch's generic ones, which the shim's device guard serves."""

import time
from typing import Any, NamedTuple

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.limits import lacking


def provide() -> None:
    """Give `torch.cuda` its classes for streams and events, and the bindings through which it switches streams."""
    torch_internals.provide_bindings(
        {
            "_cuda_getCurrentStream": _current_stream,
            "_cuda_getCurrentRawStream": lambda index: _current_stream(index).stream_id,
            "_cuda_getDefaultStream": lambda index: _current_stream(index)._replace(stream_id=0),
            "_cuda_setStream": _set_stream,
        }
    )
    for module in (torch.cuda, torch.cuda.streams):
        torch_internals.replace(module, {"Stream": CudaStream, "Event": CudaEvent})
    torch.cuda.ExternalStream.__new__ = lacking("torch.cuda.ExternalStream")


class _Identity(NamedTuple):
    """A stream, as torch's bindings return it."""

    stream_id: int
    device_index: int
    device_type: int


def _current_stream(index: int) -> _Identity:
    stream = torch_internals.accelerator_call("getStream", index)
    return _Identity(stream.stream_id, stream.device_index, stream.device_type)


def _set_stream(**identity: int) -> None:
    torch_internals.accelerator_call("setStream", torch.Stream(**identity))


class CudaStream(torch.Stream):  # type: ignore[misc]
    """The simulation's `torch.cuda.Stream`. Given an identity, it stands for a stream that exists already."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
        torch.cuda.init()  # it says so if this process sees no card
        with torch.cuda.device(device):
            return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)

    def __init__(self, device: Any = None, priority: int = 0, **identity: int) -> None:
        self.priority = priority

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = event or CudaEvent()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)


class CudaEvent(torch.Event):  # type: ignore[misc]
    """The simulation's `torch.cuda.Event`. It measures time by the host's clock."""

    is_timed: bool
    recorded_at: float | None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Any:
        event = super().__new__(cls, "cuda", blocking=blocking)
        event.is_timed = enable_timing
        event.recorded_at = None
        return event

    def record(self, stream: Any = None) -> None:
        torch.cuda.init()
        self.recorded_at = time.perf_counter()
        super().record(stream or torch.cuda.current_stream())

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.cuda.current_stream())

    def elapsed_time(self, end: "CudaEvent") -> float:
        """Return the milliseconds from this event to `end`."""
        if not (self.is_timed and end.is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.recorded_at is None or end.recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end.recorded_at - self.recorded_at)
