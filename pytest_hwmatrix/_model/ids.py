"""Test ids as people write them in the allow file and the known-failures file, with comments and wildcards."""

import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from pytest_hwmatrix._model.public_ids import without_url_passwords

T = TypeVar("T")
_COMMENT = re.compile(r"(?<=\s)#")
LONGEST_PATTERN = 10_000
_MOST_HASHES = 50
#: Patterns are filed under this many characters of their text.
_KEY_LENGTH = 10


class WrittenId(NamedTuple):
    test: str
    is_pattern: bool
    #: From its `#` on.
    comment: str


def lines_of(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def content_of(line: str) -> str:
    """Empty for a comment. Files that were joined have a byte-order mark in the middle."""
    content = line.replace("\ufeff", "").strip()
    return "" if content.startswith("#") else content


def read_id(text: str, known: Container[str]) -> WrittenId:
    """Reads an id and its comment. An id may itself hold ` #` or `*`, so the known ids decide how."""
    written = _read_as_written(text, known)
    if "://" in written.test and written.test not in known:
        blanked = without_url_passwords(written.test)
        if blanked in known:  # it was copied from pytest's output, and a report has it blanked
            return WrittenId(blanked, False, written.comment)
    return written


def _read_as_written(text: str, known: Container[str]) -> WrittenId:
    if text.startswith('"'):
        try:
            test, end = json.JSONDecoder().raw_decode(text)
            rest = text[end:].strip()
            return WrittenId(test, False, rest if rest[:1] in ("#", "") else f"# {rest}")
        except ValueError:
            pass  # then the quote is part of the id
    if "#" not in text:
        return WrittenId(text, "*" in text and text not in known, "")
    cuts = [comment.start() for comment in itertools.islice(_COMMENT.finditer(text), _MOST_HASHES)]
    cut = next((at for at in [len(text), *reversed(cuts)] if text[:at].rstrip() in known), min(cuts, default=len(text)))
    test = text[:cut].rstrip()
    return WrittenId(test, "*" in test and test not in known, text[cut:])


def write_id(test: str) -> str:
    """Writes an id so that it names this test alone, even in a later run that does not collect it."""
    is_plain = test.isprintable() and test == test.strip() and test[:1] not in ('"', "")
    looks_like_more = "*" in test or "#" in test  # a wildcard, or a comment
    return test if is_plain and not looks_like_more and len(test) < LONGEST_PATTERN // 2 else json.dumps(test)


class IdIndex(Generic[T]):
    """Finds the entries that name a test, without trying every pattern."""

    def __init__(self, entries: Iterable[tuple[WrittenId, T]]) -> None:
        self._exact: dict[str, list[T]] = {}
        patterns = []
        for written, entry in entries:
            if not written.is_pattern:
                self._exact.setdefault(written.test, []).append(entry)
                continue
            pieces = written.test.split("*")
            patterns.append((pieces, set(_keys_of(pieces)), entry))
            if len(pieces) == 2 and written.test.endswith("::*"):  # also the file itself, where it was skipped whole
                self._exact.setdefault(written.test.removesuffix("::*"), []).append(entry)
        uses = collections.Counter(key for _, keys, _ in patterns for key in keys)
        self._patterns: dict[str, list[tuple[list[str], T]]] = {}
        for pieces, keys, entry in patterns:
            rarest = min(keys, key=lambda key: (uses[key], -len(key)), default="")
            self._patterns.setdefault(rarest, []).append((pieces, entry))
        self._lengths = set(map(len, self._patterns))

    def find(self, test: str) -> list[T]:
        keys = {test[at : at + length] for length in self._lengths for at in range(len(test) - length + 1)}
        candidates = (candidate for key in keys & self._patterns.keys() for candidate in self._patterns[key])
        return [*self._exact.get(test, ()), *(entry for pieces, entry in candidates if _matches(pieces, test))]


def _keys_of(pieces: list[str]) -> Iterator[str]:
    for piece in pieces:
        for end in range(len(piece), 0, -_KEY_LENGTH // 2):
            yield piece[max(0, end - _KEY_LENGTH) :][:_KEY_LENGTH]


def _matches(pieces: list[str], test: str) -> bool:
    """Not by `fnmatch`: compiling thousands of patterns takes longer than their tests."""
    first, *middle, last = pieces
    position, end = len(first), len(test) - len(last)
    for piece in middle:
        if (position := test.find(piece, position, end)) < 0:
            return False
        position += len(piece)
    return position <= end and test.startswith(first) and test.endswith(last)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scope:
    #: How the ids start of which all were collected: "tests/", "tests/test_a.py::", or "" for the whole suite.
    whole: tuple[str, ...] = ()
    #: Files and folders in there that pytest was told to ignore, or could not see into.
    unseen: tuple[str, ...] = ()

    def without(self, paths: Iterable[str]) -> "Scope":
        return Scope(whole=self.whole, unseen=tuple(dict.fromkeys([*self.unseen, *paths])))

    def covers(self, written: WrittenId) -> bool:
        """Whether every test that this can stand for is among those listed."""
        start = written.test.partition("*")[0] if written.is_pattern else written.test
        if not (start if written.is_pattern else f"{start}::").startswith(self.whole):
            return False
        return not any(
            path in (".", start)
            or start.startswith((f"{path}::", f"{path}/"))
            or (written.is_pattern and f"{path}::".startswith(start))
            for path in self.unseen
        )
