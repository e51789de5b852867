"""The simulation against what real cards have answered: each folder of `tests/hardware/recordings/`.

Such a folder is what `tox -e hardware` leaves. Its inventory describes the machine to simulate.
"""

import gzip
import importlib.metadata
import json
import subprocess
import sys

import pytest

from harness import REPOSITORY, linux_only, needs

HARDWARE = REPOSITORY / "tests/hardware"
RECORDERS = {
    "habits.json": [HARDWARE / "record_habits.py", HARDWARE / "habits.py"],
    "operators.json.gz": [HARDWARE / "record_operators.py"],
}


def outcomes(tree, path=()):
    if "gives" in tree or "raises" in tree:
        return {" ".join(path): tree}
    return {name: each for key, branch in tree.items() for name, each in outcomes(branch, (*path, key)).items()}


def false_alarms(card, simulated):
    """What works on the card and raises in the simulation. A limit is no alarm, and a miss is allowed."""
    card, simulated = outcomes(card), outcomes(simulated)
    return {
        name: found["message"]
        for name, found in simulated.items()
        if "gives" in card.get(name, ()) and "raises" in found and "the simulation lacks" not in found["message"]
    }


def read(path):
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def test_only_an_error_that_the_card_does_not_give_is_a_false_alarm():
    works, fails = {"gives": 1}, {"raises": "RuntimeError", "message": "no"}
    limit = {"raises": "NotImplementedError", "message": "needs Triton; the simulation lacks it"}
    card = {"alarm": works, "miss": fails, "limit": works, "op": {"sync": {"x": works, "y": fails}}}
    simulated = {"alarm": fails, "miss": works, "limit": limit, "op": {"sync": {"x": fails, "y": fails}}, "new": fails}
    assert false_alarms(card, simulated) == {"alarm": "no", "op sync x": "no"}


@needs("torch", "expecttest")
@linux_only
@pytest.mark.variation
@pytest.mark.parametrize(
    "recording", [path for name in RECORDERS for path in HARDWARE.glob(f"recordings/*/{name}")], ids=str
)
def test_the_simulation_raises_only_where_the_card_did(project, recording):
    machine = recording.with_name("inventory.json")
    if read(machine)["versions"]["torch"].split(".")[:2] != importlib.metadata.version("torch").split(".")[:2]:
        pytest.skip("it was recorded with another release of torch")
    command = [sys.executable, *map(str, RECORDERS[recording.name]), recording.name, "2"]
    project.write("test_it.py", f"import subprocess\ndef test_it(): subprocess.run({command!r}, check=True)")
    recorder = [sys.executable, *project.pytest_command(f"--hw-simulate={machine}")]
    # It takes longer than `project.pytest` waits, and is skipped for the limits that it meets.
    assert subprocess.run(recorder, cwd=project.folder, env=project.environment).returncode in (0, 5)
    assert false_alarms(read(recording), read(project.folder / recording.name)) == {}
