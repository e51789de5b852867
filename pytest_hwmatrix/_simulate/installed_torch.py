"""What the installed torch ships: its version, headers and operators. It isn't imported, so that a refusal is quick."""

import functools
import importlib.resources
import importlib.util
import json
import re
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

#: Dtypes by operator, where they differ from the CPU's. `python -m benchmarks.record_dtypes` writes it from `op_db`.
DTYPES_FILE = Path(__file__).with_name("shim") / "dtypes.json"
#: Beside the built shim, since the YAML would take seconds in every process.
OPERATORS_FILE = "operators.json"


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


@functools.cache
def declared_bindings(of_class: str | None = None) -> frozenset[str]:
    """Return the names that `torch._C`, or one of its classes, has in any build. They are read from its type stub."""
    try:
        stub = (torch_folder() / "_C/__init__.pyi").read_text(encoding="utf-8")
    except FileNotFoundError:  # some distributions leave the stubs out
        return frozenset()
    if of_class is None:
        return frozenset(re.findall(r"^(?:def |class )?(\w+)", stub, re.MULTILINE))
    body = re.search(rf"^class {of_class}\b.*\n((?: .*\n|\n)*)", stub, re.MULTILINE)
    return frozenset(re.findall(r"^    def (\w+)", body[1] if body else "", re.MULTILINE))


class Record(NamedTuple):
    #: The dispatch keys for which it has a kernel.
    kernels: list[str]
    #: The generated wrapper refuses every CPU tensor. Otherwise the kernel checks, and takes scalars.
    is_strict: bool
    is_view: bool
    #: It needs a value from the device, and so waits for it.
    waits: bool


def torchs_operators() -> dict[str, Record]:
    """From the list that torch's wheel ships."""
    listing = importlib.resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml")
    return parse_operators(listing.read_text("utf-8"))


def parse_operators(listing: str) -> dict[str, Record]:
    import yaml

    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.safe_load(listing)}
    return {name: _record(entry, entries.get(entry.get("structured_delegate"), {})) for name, entry in entries.items()}


def _record(entry: dict[str, Any], delegate: dict[str, Any]) -> Record:
    both = (delegate, entry)
    kernels = {key.strip() for each in both for keys in each.get("dispatch", ()) for key in keys.split(",")}
    if any("ufunc_inner_loop" in each for each in both):
        kernels |= {"CPU", "CUDA"}
    tags = entry.get("tags", [])  # a list, or a single one
    return Record(
        kernels=sorted(kernels),
        is_strict=entry.get("device_check") != "NoCheck" and all("structured_inherits" not in each for each in both),
        is_view="-> Tensor(a)" in entry["func"],
        waits="data_dependent_output" in tags or "dynamic_output_shape" in tags,
    )


def stored_operators(shim: Path) -> dict[str, Record]:
    return {name: Record(*fields) for name, fields in json.loads(shim.with_name(OPERATORS_FILE).read_bytes()).items()}


def read_dtypes(backend: str) -> dict[str, dict[str, list[str]]]:
    """By operator: the dtypes that are "missing" there, and those that it has as "extra"."""
    return dict(json.loads(DTYPES_FILE.read_bytes()).get(backend, {}))
