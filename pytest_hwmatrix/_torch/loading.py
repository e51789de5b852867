"""Loading one vendor's package into torch."""

import importlib
import importlib.metadata
import importlib.util

import torch

from pytest_hwmatrix._model.backends import BUILT_IN, spec_of


def load_package(loader: str, backend: str | None) -> None:
    """Do what torch's autoload would, then import the vendor's module if that was not enough."""
    loaded = importlib.metadata.EntryPoint("", loader, "torch.backends").load()
    if ":" in loader:
        loaded()
    module = spec_of(backend).module if backend else None
    if backend and module and not hasattr(torch, backend) and importlib.util.find_spec(module.split(".")[0]):
        importlib.import_module(module)  # Gaudi's entry point does nothing in lazy mode


def ensure_backend(backend: str, loader: str | None) -> None:
    if loader is not None and (backend in BUILT_IN or not hasattr(torch, backend)):
        load_package(loader, backend)
