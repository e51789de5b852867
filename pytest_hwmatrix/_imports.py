"""Keeps pytest's import hook away from this package.

pytest rewrites the asserts of every module of a plugin. Where no bytecode may be written, as in many containers, it
does that anew in each run, and that would cost more than all else that we do.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder


class _OwnModules:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_hwmatrix._") else None


sys.meta_path.insert(0, _OwnModules)
