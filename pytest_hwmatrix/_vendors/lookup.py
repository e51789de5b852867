"""Finds a backend's `Vendor`."""

import functools
from collections.abc import Iterator

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._vendors import amd, bound, nvidia, others  # noqa: F401 - they define the subclasses
from pytest_hwmatrix._vendors.base import Vendor


def vendor_of(backend: str) -> Vendor:
    """Return the habits of a backend. One beyond the table, or a simulated one, follows CUDA's API."""
    if spec_of(backend) is not BACKENDS.get(backend):
        return Vendor(backend)
    return real_vendor_of(backend)


@functools.cache
def real_vendor_of(backend: str) -> Vendor:
    """Return the habits of a backend of the table, even while it is simulated."""
    for subclass in _subclasses(Vendor):
        if subclass.backend == backend:
            return subclass(backend)
    return Vendor(backend)


def _subclasses(parent: type[Vendor]) -> Iterator[type[Vendor]]:
    for subclass in parent.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
