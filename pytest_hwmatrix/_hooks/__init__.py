"""The pytest side: the only code, besides `plugin`, that imports pytest."""

from pytest_hwmatrix._compat import exempt_from_assert_rewriting

exempt_from_assert_rewriting("pytest_hwmatrix")
