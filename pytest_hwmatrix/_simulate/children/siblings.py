"""Keeps a script's own `queue.py` or `platform.py` from being taken for the standard library's by our imports."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder


@contextlib.contextmanager
def set_aside(first_path: Sequence[str]) -> Iterator[None]:
    """Import as the interpreter did at its start, when `sys.path` was `first_path`, until the block ends."""
    path = sys.path
    added = [folder for folder in path if folder not in first_path]
    siblings = {}
    for name in sys.stdlib_module_names.intersection(sys.modules):
        spec = PathFinder.find_spec(name, added)
        loaded_from = getattr(sys.modules[name], "__file__", None)
        if spec is not None and spec.has_location and spec.origin == loaded_from:
            siblings[name] = sys.modules.pop(name)
    sys.path = [*first_path, *added]
    try:
        yield
    finally:
        sys.path = path
        sys.modules.update(siblings)
