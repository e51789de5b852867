"""The work that a simulated NCCL returns for sends and receives."""

import threading
from typing import Any

import torch.distributed as dist

__tracebackhide__ = True


class Transfers(dist.Work):  # type: ignore[misc]
    """One send or receive, or a batch of them, which can be polled and waited for as NCCL's can.

    gloo's count as finished only once they have been waited for, and that can be done only once.
    """

    def __init__(self, gloo_works: list[Any], stream_works: list[Any]) -> None:
        super().__init__()
        #: These move the data. Each is dropped once it has been waited for.
        self.gloo_works = gloo_works
        #: These stand for the transfers' places on NCCL's stream.
        self.stream_works = stream_works
        self.was_waited_for = False
        self._lock = threading.Lock()
        self._errors: list[RuntimeError] = []

    @classmethod
    def joined(cls, works: list[Any]) -> "Transfers":
        """Return one work for a whole batch. It takes gloo's works over from the parts."""
        whole = cls([], [work for work in works if not isinstance(work, cls)])
        for part in works:
            if isinstance(part, cls):
                whole.gloo_works += part.gloo_works
                whole.stream_works += part.stream_works
                part.gloo_works = []
                part.was_waited_for = True
        return whole

    def finish(self) -> None:
        """Wait until the data has moved, and raise gloo's first error if there was one."""
        self._wait_for_gloo()
        if self._errors:
            raise self._errors.pop(0)

    def wait(self, timeout: Any = None) -> bool:
        self.was_waited_for = True
        self.finish()
        for work in self.stream_works:
            work.wait()
        return True

    def get_future(self) -> Any:
        self.finish()
        return self.stream_works[-1].get_future()

    def is_completed(self) -> bool:
        """Say whether all has finished. The first call starts a thread that waits for gloo."""
        if self.gloo_works and not self._lock.locked():
            threading.Thread(target=self._wait_for_gloo, name="hwmatrix-transfers", daemon=True).start()
        return not self.gloo_works and all(work.is_completed() for work in self.stream_works)

    def _wait_for_gloo(self) -> None:
        """Wait for each of gloo's works. Errors are kept for `finish`, since this may run in a thread."""
        with self._lock:
            while self.gloo_works:
                try:
                    self.gloo_works[0].wait()
                except RuntimeError as error:
                    self._errors.append(error)
                del self.gloo_works[0]
