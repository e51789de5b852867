"""`tox -e hardware [-- FOLDER]`: runs all that needs real cards, and leaves one folder to attach to a bug report."""

import importlib.util
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def _recorders(out):
    """Return the commands that record a card's answers. In `recordings/`, a test compares the simulation with them."""
    import torch

    if not (torch.version.cuda and torch.cuda.device_count()):
        return {}
    return {
        "one-card.txt": [HERE / "nccl_on_one_card.py", "2"],
        "habits.txt": [HERE / "record_habits.py", HERE / "habits.py", out / "habits.json", "4"],
        "operators.txt": [HERE / "record_operators.py", out / "operators.json.gz", "4"],
    }


def main(folder="hardware-report"):
    missing = [name for name in ("torch", "pytest_hwmatrix") if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(
            f"This needs torch and the plugin in {sys.executable}, which lacks {' and '.join(missing)}. "
            "Run `pip install . tox` where your torch is, or set PYTHON_WITH_TORCH to that interpreter."
        )
    out = Path(folder).resolve()
    out.mkdir(parents=True, exist_ok=True)
    reports = [f"--hw-report={out / name}" for name in ("report.json", "report.html")]
    # The other tests' conftest file needs packages that a GPU machine may not have.
    tests = [HERE, f"--confcutdir={HERE}", "-Wdefault", "-pno:cacheprovider", "-ra", *reports]
    steps = {
        "inventory.json": ["pytest_hwmatrix", "show", "--json", "--refresh"],
        "doctor.txt": ["pytest_hwmatrix", "doctor"],
        "smoke.json": ["pytest_hwmatrix", "smoke", "--json"],
        "tests.txt": ["pytest", *tests],
    }
    steps = {name: ["-m", *command] for name, command in steps.items()} | _recorders(out)
    failed = []
    for name, command in steps.items():
        print(f"writing {out / name} ...", flush=True)
        with (out / name).open("wb") as file:
            errors = None if name.endswith(".json") else subprocess.STDOUT
            if subprocess.run([sys.executable, *command], stdout=file, stderr=errors).returncode:
                failed.append(name)
    print((out / "tests.txt").read_text(errors="replace").strip().rpartition("\n")[2])
    print(f"See {', '.join(failed)} for what failed." if failed else "Nothing failed.", f"The folder is {out}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
