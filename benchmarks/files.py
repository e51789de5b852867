"""The files that users bring, at the usual size and at ten times that. Time and memory should grow linearly."""

import json
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measure import Row, Workspace, medians, ratio
from benchmarks.merge import COMMAND
from pytest_hwmatrix._report.recorder import new_result

USUAL = 20_000
HEADING = {"schema": 1, "evidence": "real", "runner": "gpu", "run_id": "1", "complete": True, "scope": {"whole": [""]}}
COMMANDS = {
    "a journal": "merge {size}-killed.json",
    "an allow file": "merge {size}-skipped.json --allow={size}-allow.txt",
    "a known-failures file": "known {size}-known.txt {size}-failed.json --check",
    "a diff of modules that are now skipped whole": "diff {size}-passed.json {size}-whole.json",
}


def measure(space: Workspace) -> list[Row]:
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at that of its parent
        list(pool.map(_write_files, [space, space], [USUAL, 10 * USUAL]))
    rows = []
    for what, command in COMMANDS.items():
        runs = [space.python("-c", COMMAND, *command.format(size=size).split()) for size in (10 * USUAL, USUAL)]
        large, usual = (int(run().split()[-1]) / 1e6 for run in runs)
        rows += [
            ratio(f"{what}, 200,000 tests / 20,000", *medians(3, *runs, warm_up=False), at_most=12),
            Row("its peak memory", large / usual, "x", f"{large:.0f} MB / {usual:.0f} MB", at_most=12),
        ]
    return rows


def _write_files(space: Workspace, size: int) -> None:
    tests = [f"tests/test_{number // 10}.py::test_a_name_of_the_usual_length[{number}]" for number in range(size)]
    results = {
        outcome: [new_result(test, test, "cpu") | {"outcome": outcome, "reason": "why"} for test in tests]
        for outcome in ("failed", "skipped", "passed")
    }
    modules = dict.fromkeys(test.partition("::")[0] for test in tests)
    results["whole"] = [new_result(name, name, None) | {"outcome": "skipped", "collector": True} for name in modules]
    for name, each in results.items():
        space.write(f"{size}-{name}.json", json.dumps(HEADING | {"results": each}))
    killed = HEADING | {"complete": False, "results": []}
    space.write(f"{size}-killed.json", json.dumps(killed))
    events = [event for each in results["passed"] for event in ({"started": each["nodeid"]}, {"result": each})]
    space.write(f"{size}-killed.json.journal", "\n".join(map(json.dumps, [killed, *events])))
    entries = [test if number % 10 else test.replace("a_name", "*") for number, test in enumerate(tests)]
    space.write(f"{size}-allow.txt", "\n".join(entries))
    space.write(f"{size}-known.txt", "\n".join(f"fail {entry}" for entry in entries))
