"""`torch.cuda`'s streams and events, on torch's generic ones, which the shim's guard serves."""

import time
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private


class CudaStream(torch.Stream):  # type: ignore[misc]
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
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
    is_timed: bool
    recorded_at: float | None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Any:
        event = super().__new__(cls, "cuda", blocking=blocking)
        event.is_timed, event.recorded_at = enable_timing, None
        return event

    def record(self, stream: Any = None) -> None:
        torch.cuda.init()
        self.recorded_at = time.perf_counter()
        super().record()

    def wait(self, stream: Any = None) -> None:
        """All work is done already."""

    def elapsed_time(self, end: "CudaEvent") -> float:
        if not (self.is_timed and end.is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.recorded_at is None or end.recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end.recorded_at - self.recorded_at)


def _identity(stream: Any) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _current(index: int) -> tuple[int, int, int]:
    return _identity(private.accelerator_call("getStream", index))


FUNCTIONS = {
    "getCurrentStream": _current,
    "getCurrentRawStream": lambda index: _current(index)[0],
    "getDefaultStream": lambda index: (0, *_current(index)[1:]),
    "setStream": lambda **identity: private.accelerator_call("setStream", torch.Stream(**identity)),
}
