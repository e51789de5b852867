"""Loaded by a stand-in machine's `sitecustomize`: runs its patches once torch has been imported."""

import importlib
import importlib.util
import sys


class AfterTorch:
    def __init__(self, calls):
        self._calls = calls

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        run_module = spec.loader.exec_module

        def exec_module(module):
            run_module(module)
            for owner, function, arguments in self._calls:
                getattr(importlib.import_module(f"standins.{owner}"), function)(**arguments)

        spec.loader.exec_module = exec_module
        return spec
