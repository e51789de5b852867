"""What the real backends have and lack, from torch's own records."""

import importlib.resources
import json
import re
from pathlib import Path
from typing import NamedTuple

#: Dtypes by operator, where they differ from the CPU's. `python -m benchmarks.record_dtypes` writes it from `op_db`.
DTYPES_FILE = Path(__file__).with_name("dtypes.json")
_FIELD = re.compile(r"^ +([\w, ]+): *(\S*)", re.MULTILINE)


class Record(NamedTuple):
    #: The dispatch keys for which it has a kernel.
    kernels: frozenset[str]
    #: The generated wrapper refuses every CPU tensor. Otherwise the kernel checks, and takes scalars.
    is_strict: bool
    is_view: bool
    #: It needs a value from the device, and so waits for it.
    waits: bool


def read_operators() -> dict[str, Record]:
    """From the list that torch's wheel ships. It is YAML, but a parser would take over a second in every process."""
    text = (
        importlib.resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    )
    texts = {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}
    entries = {name: dict(_FIELD.findall(entry)) for name, entry in texts.items()}
    records = {}
    for name, fields in entries.items():
        source = entries.get(fields.get("structured_delegate", ""), {}) | fields
        kernels = {key for keys in source for key in keys.split(", ")}
        if "ufunc_inner_loop" in source:
            kernels |= {"CPU", "CUDA"}
        is_strict = fields.get("device_check") != "NoCheck" and "structured_inherits" not in source
        is_view = "-> Tensor(a)" in texts[name].partition("\n")[0]
        waits = "data_dependent_output" in texts[name] or "dynamic_output_shape" in texts[name]
        records[name] = Record(frozenset(kernels), is_strict, is_view, waits)
    return records


def read_dtypes(backend: str) -> dict[str, dict[str, list[str]]]:
    """By operator: the dtypes that are "missing" there, and those that it has as "extra"."""
    return dict(json.loads(DTYPES_FILE.read_bytes()).get(backend, {}))
