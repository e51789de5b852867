"""Moore Threads."""

from pytest_hwmatrix._vendors.base import Vendor


class MooreThreads(Vendor):
    native_from = {"bfloat16": (2, 2)}
