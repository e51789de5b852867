"""Loaded by a stand-in machine's `sitecustomize`: runs its patches once torch has been imported."""

import atexit
import gc
import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder

# The tests start a thousand interpreters, and scanning their libraries' objects would take a third of each one's time.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


class AfterTorch:
    def __init__(self, calls):
        self._calls = calls

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        position = sys.meta_path.index(self)
        del sys.meta_path[position]
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(position, self)
        if spec is None or spec.loader is None:
            return spec
        run_module = spec.loader.exec_module

        def exec_module(module):
            was_enabled = gc.isenabled()
            gc.disable()
            run_module(module)
            gc.freeze()
            if was_enabled:
                gc.enable()
            for owner, function, arguments in self._calls:
                getattr(importlib.import_module(f"standins.{owner}"), function)(**arguments)

        spec.loader.exec_module = exec_module
        return spec


def hide_torch():
    class WithoutTorch(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name == "torch" else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTorch


def refuse_nodes(errors):
    """`errors` has an error number for each path. The kernel refuses `access` as it does `open` (fs/namei.c)."""
    real_access = os.access
    real_open = os.open

    def access(path, *args, **kwargs):
        return str(path) not in errors and real_access(path, *args, **kwargs)

    def open_(path, *args, **kwargs):
        if str(path) in errors:
            raise OSError(errors[str(path)], os.strerror(errors[str(path)]), path)
        return real_open(path, *args, **kwargs)

    os.access = access
    os.open = open_
