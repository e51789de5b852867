"""Where in the project's own code a test has failed."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

_OURS = Path(__file__).parents[1]


def last_own_place(frames: Iterable[tuple[str, int]], root: Path) -> str | None:
    """`frames` are (path, line), outermost first."""
    places = [f"{own}:{line}" for path, line in frames if (own := _within_project(path, root))]
    return places[-1] if places else None


@functools.cache
def _within_project(path: str, root: Path) -> str | None:
    """A virtual environment often lies within the root too."""
    file = Path(os.path.normpath(root / path))
    if not file.is_relative_to(root) or file.is_relative_to(_OURS) or not path or path.startswith("<"):
        return None
    inner = file.relative_to(root)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(inner.parts)
    return inner.as_posix() if not is_installed and os.path.isfile(file) else None
