"""Which torch is installed. It isn't imported, so that a refusal is quick and comes before any `conftest.py`."""

import importlib.util
import runpy
import sys
from pathlib import Path


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def torch_headers() -> Path:
    """A wheel has them in the package, and conda in the environment."""
    places = [torch_folder() / "include", *(Path(sys.base_prefix, name) for name in ("include", "Library/include"))]
    return next((place for place in places if (place / "ATen").is_dir()), places[0])


def torch_build() -> dict[str, object]:
    """The names in `torch.version`."""
    return runpy.run_path(str(torch_folder() / "version.py"))
