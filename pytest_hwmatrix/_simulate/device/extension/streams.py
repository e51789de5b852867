"""Streams and events. Work is done by the time a call returns, so there is never anything to wait for."""

import time
from typing import Any


class _Done:
    def __init__(self, *args: Any, **options: Any) -> None:
        """Takes whatever `torch.cuda`'s class would."""

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        """Returns at once."""

    wait = wait_event = wait_stream = synchronize


class Event(_Done):
    _recorded = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._recorded - self._recorded)


class Stream(_Done):
    #: From torch 2.16 on, FSDP makes a `torch.Stream` of these. The last is the number of the extension's device type.
    stream_id, device_index, device_type = 0, 0, 20

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        """There is no current stream to put back."""
