"""`python -m pytest_hwmatrix`, which is the `hwmatrix` command."""

import sys

from pytest_hwmatrix._cli.main import main

sys.exit(main())
