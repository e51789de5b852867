"""Writing a file so that no reader ever sees half of it."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".hwmatrix-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
