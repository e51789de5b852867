"""What the commands print."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator

from pytest_hwmatrix._model.codec import encode


def print_json(document: object) -> None:
    print(json.dumps(encode(document), indent=2))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """One line on a terminal, gone at the end, so that what remains can be pasted into a bug report."""

    def show(step: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{step and step + ' ...'}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")
