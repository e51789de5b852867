"""Lets `tox -e hardware` use the torch that is installed beside tox, in place of an environment of its own."""

import os
import sys

os.environ.setdefault("PYTHON_WITH_TORCH", sys.executable)
