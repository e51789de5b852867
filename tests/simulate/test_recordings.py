"""The simulation's answers to the probes in `tests/hardware/`, against its own stored answers and those of real cards.

`habits_on_the_simulation.json` is what the simulation has answered, and says nothing about any card. It shows when a
change alters an answer. Each folder of `tests/hardware/recordings/` is what `tox -e hardware` has left on a real
card, and its inventory describes the machine to simulate.
"""

import gzip
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import REPOSITORY, linux_only, needs

HARDWARE = REPOSITORY / "tests/hardware"
#: By the file that it writes.
RECORDERS = {
    "habits.json": [HARDWARE / "record_habits.py", HARDWARE / "habits.py"],
    "operators.json.gz": [HARDWARE / "record_operators.py"],
}
STORED = Path(__file__).with_name("habits_on_the_simulation.json")
needs_habits = needs("torch", "numpy", "safetensors")


def outcomes(tree, path=()):
    """Flatten a recording into its outcomes, by name."""
    if "gives" in tree or "raises" in tree:
        return {" ".join(path): tree}
    flat = {}
    for key, branch in tree.items():
        flat |= outcomes(branch, (*path, key))
    return flat


def false_alarms(card, simulated):
    """Return what works on the card and raises in the simulation. A limit is no alarm, and a miss is allowed."""
    on_the_card = outcomes(card)
    alarms = {}
    for name, outcome in outcomes(simulated).items():
        works_on_the_card = "gives" in on_the_card.get(name, ())
        if works_on_the_card and "raises" in outcome and "limit" not in outcome:
            alarms[name] = outcome["message"]
    return alarms


def read(path):
    content = path.read_bytes()
    return json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)


def release_of(version):
    return ".".join(version.split(".")[:2])


def installed_release():
    return release_of(importlib.metadata.version("torch"))


def record_on_the_simulation(project, shim, machine, name):
    """Run the recorder of the file `name` as the child of a simulated test, and return what it has written."""
    recorder = [sys.executable, *map(str, RECORDERS[name]), name, "2"]
    project.write("test_it.py", f"import subprocess\ndef test_it(): subprocess.run({recorder!r}, check=True)")
    command = project.pytest_command(f"--hw-simulate={machine}", f"--hw-cache-dir={shim().parents[1]}")
    # The operators take longer than `project.pytest` waits.
    run = subprocess.run([sys.executable, *command], cwd=project.folder, env=project.environment)
    assert run.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)  # the limits skip it
    return read(project.folder / name)


@needs_habits
@linux_only
def test_the_habits_give_what_the_simulation_gave_before(project, shim):
    stored = read(STORED)
    habits = record_on_the_simulation(project, shim, stored["machine"], "habits.json")
    for outcome in habits.values():
        outcome.pop("message", None)  # it may have a path in it
    assert habits.keys() == {*stored["outcomes"], *stored["varying"]}
    assert [name for name, outcome in habits.items() if outcome.get("raises") in ("crash", "timeout")] == []
    if installed_release() not in stored["torch"]:
        pytest.skip(f"the habits ran, but their outcomes are stored only for torch {' and '.join(stored['torch'])}")
    # If a change of an outcome is meant, edit its line in the stored file.
    assert {name: habits[name] for name in stored["outcomes"]} == stored["outcomes"]


def test_only_an_error_that_the_card_does_not_give_is_a_false_alarm():
    works = {"gives": 1}
    fails = {"raises": "RuntimeError", "message": "no"}
    limit = {"raises": "ModuleNotFoundError", "message": "No module named 'triton'", "limit": "Triton"}
    card = {"alarm": works, "miss": fails, "limit": works, "op": {"sync": {"x": works, "y": fails}}}
    simulated = {"alarm": fails, "miss": works, "limit": limit, "op": {"sync": {"x": fails, "y": fails}}, "new": fails}
    assert false_alarms(card, simulated) == {"alarm": "no", "op sync x": "no"}


def cards_recordings():
    """Return a parameter for each file that a real card has recorded."""
    marks = {"habits.json": [needs_habits], "operators.json.gz": [needs("torch", "expecttest"), pytest.mark.variation]}
    parameters = [
        pytest.param(path, marks=marks[name], id=f"{path.parent.name}/{name}")
        for name in RECORDERS
        for path in sorted(HARDWARE.glob(f"recordings/*/{name}"))
    ]
    no_recording = pytest.mark.skip(reason="tests/hardware/recordings/ has no recording of a real card")
    return parameters or [pytest.param(None, marks=no_recording, id="none")]


@linux_only
@pytest.mark.parametrize("recording", cards_recordings())
def test_the_simulation_raises_only_where_the_card_did(project, shim, recording):
    machine = recording.with_name("inventory.json")
    inventory = read(machine)
    assert inventory["evidence"] != "simulated"
    if release_of(inventory["versions"]["torch"]) != installed_release():
        pytest.skip("it was recorded with another release of torch")
    simulated = record_on_the_simulation(project, shim, machine, recording.name)
    assert false_alarms(read(recording), simulated) == {}
