"""What a team needs of the person who runs it: a place for live output, and a terminal for a debugger."""

from contextlib import AbstractContextManager
from typing import NoReturn, Protocol


class NoTerminalError(Exception):
    """Its text says what to do."""


class Console(Protocol):
    #: Output is to be shown as it is written.
    is_live: bool

    def show(self, label: str, stdout: str, stderr: str) -> None: ...

    def show_log(self, label: str, text: str) -> None: ...

    def lend(self) -> AbstractContextManager[str]:
        """The terminal's path, while nothing else uses it. Raises `NoTerminalError`."""

    def quit(self) -> NoReturn: ...


def label_of(rank: int, world_size: int) -> str:
    return f"[rank {rank}] " if world_size > 1 else ""
