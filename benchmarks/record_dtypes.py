"""Writes `pytest_hwmatrix/_simulate/shim/dtypes.json` from the installed torch's `op_db`.

Run `python -m benchmarks.record_dtypes` for each new torch. `op_db` can't be read on a user's machine, since it needs
packages that torch does not install, and takes seconds to import.
"""

import json
import subprocess
import sys
from pathlib import Path

from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._simulate.activate import activated
from pytest_hwmatrix._simulate.installed_torch import DTYPES_FILE, torchs_operators

#: Its lists depend on the GPU that is present when it is imported, so it is imported on a simulated one.
MACHINES = {"cuda": "h100x8", "rocm": "mi300x8", "mps": "apple-m2"}
INTEGERS, HALVES = {"bool", "uint8", "int8", "int16", "int32", "int64"}, {"float16", "bfloat16"}
#: Composites, and the operator that does their work.
KERNEL_OF = {"conv2d": "convolution", **{f"max_pool{n}d": f"max_pool{n}d_with_indices" for n in (2, 3)}}
KNOWN = INTEGERS | HALVES | {"float32", "complex64"}


def differences(device_type: str) -> dict[str, dict[str, list[str]]]:
    from torch.testing._internal.common_methods_invocations import op_db

    operators = {name.partition(".")[0] for name in torchs_operators()}
    on_cpu: dict[str, set[str]] = {}
    on_device: dict[str, set[str]] = {}
    for entry in op_db:
        # Of an operator's variants, any one shows that it has a dtype.
        name = (
            entry.aten_name
            if entry.aten_name in operators
            else entry.name.removeprefix("nn.functional.").replace(".", "_")
        )
        name = KERNEL_OF.get(name, name)
        for table, where in ((on_cpu, "cpu"), (on_device, device_type)):
            table.setdefault(name, set()).update(
                str(dtype).removeprefix("torch.") for dtype in entry.supported_dtypes(where)
            )
    found = {
        name: {
            "missing": sorted((on_cpu[name] - on_device[name]) & KNOWN),
            "extra": sorted((on_device[name] - on_cpu[name]) & HALVES),
        }
        for name in sorted(operators.intersection(on_cpu))
    }
    return {
        name: {kind: names for kind, names in each.items() if names}
        for name, each in found.items()
        if any(each.values())
    }


def recorded() -> dict[str, object]:
    tables = {}
    for backend, machine in MACHINES.items():
        with activated(Settings(simulate=machine), Path.cwd(), print):
            command = [sys.executable, "-m", "benchmarks.record_dtypes", "mps" if backend == "mps" else "cuda"]
            tables[backend] = json.loads(subprocess.check_output(command).splitlines()[-1])
    return tables


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(differences(sys.argv[1])))
    else:
        rows = {
            backend: [f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in table.items()]
            for backend, table in recorded().items()
        }
        DTYPES_FILE.write_text(
            "{" + ", ".join(f'"{name}": {{\n' + ",\n".join(lines) + "\n}" for name, lines in rows.items()) + "}\n"
        )
