"""The part of a suite of which a run has listed every test. Only there does a test's absence mean that it is gone."""

import dataclasses
from collections.abc import Iterable

from pytest_hwmatrix._model.ids import WrittenId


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
