"""Cambricon."""

from pytest_hwmatrix._vendors.base import Vendor


class Cambricon(Vendor):
    native_from = {"bfloat16": (5, 0)}
