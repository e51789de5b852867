"""Finding torch and vendors' packages without importing them."""

import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, SIMULATION_VARIABLE

# Importing it queries a cloud metadata server, and its device falls back to the CPU, so it proves no hardware.
_NEVER_LOADED = "torch_xla"


class Package(NamedTuple):
    loader: str
    #: Known beforehand only for the table's vendors and for `hw_extra_backends`.
    backend: str | None
    #: Whether a plain `import torch` loads it.
    autoloads: bool

    @property
    def module(self) -> str:
        return _top_level(self.loader)


def _top_level(loader: str) -> str:
    return loader.split(":")[0].split(".")[0].strip()


def vendor_modules(extra_backends: Iterable[str]) -> dict[str, str]:
    """Import names by backend. Packages beyond the table follow the convention `torch_<device>`."""
    extras = {name: f"torch_{name}" for name in extra_backends if name not in BACKENDS and name.isidentifier()}
    table = {name: spec.module for name, spec in BACKENDS.items() if spec.module}
    return {name: module for name, module in {**table, **extras}.items() if module != _NEVER_LOADED}


def is_installed(module: str) -> bool:
    """A bare folder of that name, such as `tests/torch/`, does not count."""
    top_level, _, inner = module.partition(".")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the deprecated pynvml distribution warns even when it is only looked for
            spec = importlib.util.find_spec(top_level)
    except ValueError:  # already imported, without a spec
        return top_level in sys.modules
    return spec is not None and (spec.origin is not None or bool(inner))


def vendor_packages(extra_backends: Iterable[str]) -> list[Package]:
    modules = vendor_modules(extra_backends)
    backend_of = {_top_level(module): name for name, module in modules.items()}
    if simulated := os.environ.get(SIMULATION_VARIABLE):
        backend_of["pytest_hwmatrix"] = simulated
    packages = [
        Package(loader, backend_of.get(_top_level(loader)), autoloads=True)
        for loader in dict.fromkeys(entry.value for entry in importlib.metadata.entry_points(group="torch.backends"))
        if _top_level(loader) != _NEVER_LOADED
    ]
    covered = {package.backend for package in packages}
    return packages + [
        Package(module, name, autoloads=False)
        for name, module in modules.items()
        if name not in covered and is_installed(module)
    ]
