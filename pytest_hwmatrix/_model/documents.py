"""Reading files that people and other machines hand us. Every failure is an `InputError` that names the file."""

import json
import os
import stat
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError

#: A report of 20,000 tests takes about 5 MiB.
SIZE_LIMIT = 256 << 20
_SMALL = 8 << 20


def read_bytes(path: Path) -> bytes:
    try:
        # A pipe is fine, as in `merge <(curl ...)`. A terminal or other device would block or never end.
        status = os.stat(path)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
            raise InputError(f"{path} is not a file.")
        if status.st_size <= SIZE_LIMIT:
            with path.open("rb") as file:
                data = file.read() if stat.S_ISREG(status.st_mode) else file.read(SIZE_LIMIT + 1)
            if len(data) <= SIZE_LIMIT:
                return data
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}. Check its path and permissions.") from None
    raise InputError(f"{path} is larger than the limit of {SIZE_LIMIT >> 20} MiB. Split the run into shards.")


def read_text(path: Path) -> str:
    """In any encoding that JSON may have, which covers UTF-16 as PowerShell writes it."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise _not_text(path) from None


def _not_text(path: Path) -> InputError:
    return InputError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")


def parse_document(data: bytes, path: Path, kind: str, newest_schema: int) -> Json:
    """`kind` says what the file should be, and how to make one."""
    # Parsing a huge file of tiny values would take minutes and gigabytes. Our documents have one per 12 bytes at most.
    if len(data) > _SMALL and sum(map(data.count, b"[{,")) > len(data) / 6:
        raise InputError(f"{path} is not {kind}: it is a mass of tiny values.")
    try:
        document = json.loads(data)
    except UnicodeError:
        raise _not_text(path) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be {kind}.") from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and not error.doc.strip():
            raise InputError(f"{path} is empty; it should be {kind}.") from None
        raise InputError(f"{path} is cut short or is not JSON ({error}); it should be {kind}.") from None
    if isinstance(document, dict) and isinstance(document.get("schema"), str | float):
        raise InputError(f'{path} has "schema": {json.dumps(document["schema"])[:20]}, which should be a whole number.')
    if not isinstance(document, dict) or type(document.get("schema")) is not int or document["schema"] < 1:
        raise InputError(f"{path} is not {kind}.")
    if document["schema"] > newest_schema:
        raise InputError(
            f"{path} has schema {document['schema']}, and this pytest-hwmatrix reads up to {newest_schema}. Upgrade it."
        )
    return document
