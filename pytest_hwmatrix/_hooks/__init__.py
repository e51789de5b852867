"""The pytest side of the package: the hooks that collect, place, run, judge and report tests.

A run pays only for what it uses. So these modules import a feature where it is first used: ranks, the simulation,
the smoke test, leases, the probe, contracts, plans, report files and the known-failures file. Importing them all
would double the time of a small suite.
"""

from pytest_hwmatrix._compat import exempt_from_assert_rewriting

exempt_from_assert_rewriting("pytest_hwmatrix")
