"""Merging a large fleet and comparing two, against only parsing their files."""

import json

from benchmarks.measure import Row, Workspace, medians, ratio

RESULTS = 20_000
BACKENDS = ("cpu", "cuda", "rocm", "npu", "xpu")
SUITE = """
import pytest
@pytest.mark.parametrize("n", range({count}))
def test_a_name_of_the_usual_length(hw_device, n): pass
"""
PARSE = "import json, pathlib, sys\nfor path in pathlib.Path(sys.argv[1]).iterdir(): json.load(path.open())"
COMMAND = """
import psutil, resource, sys
from pytest_hwmatrix._cli.main import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024))
"""


def measure(space: Workspace) -> list[Row]:
    space.write("test_it.py", SUITE.format(count=RESULTS))
    space.pytest("--collect-only", "--hw-backends=cpu", "--hw-report=run.json")()
    report = json.loads((space.folder / "run.json").read_text())
    for folder in ("10", "50", "next"):
        (space.folder / folder).mkdir()
    for number in range(50):
        for position, result in enumerate(report["results"]):
            skipped = (position + number) % 5 == 0
            result |= {
                "backend": BACKENDS[number % 5],
                "outcome": "skipped" if skipped else "passed",
                "duration": 0.0123,
            }
            result |= (
                {"category": "insufficient", "reason": "needs 2 devices; found 1"}
                if skipped
                else {"category": None, "reason": None}
            )
        for folder in ("10", "50")[number >= 10 :]:
            space.write(f"{folder}/{number}.json", json.dumps(report | {"runner": f"runner-{number}", "mode": "run"}))
        for result in report["results"][number::100]:  # a day later, one in a hundred fails
            result |= {"outcome": "failed", "reason": "AssertionError", "where": f"ops.py:{number}"}
        space.write(f"next/{number}.json", json.dumps(report | {"runner": f"runner-{number}", "mode": "run"}))
        for result in report["results"][number::100]:
            result["where"] = None
    merges = [
        space.python("-c", COMMAND, "merge", size, "--require-backends=cuda,npu", "--out=fleet.json")
        for size in ("50", "10")
    ]
    comparing = space.python("-c", COMMAND, "diff", "50", "next", "--out=diff.json")
    parse, merge, merge_10, diff = medians(3, space.python("-c", PARSE, "50"), *merges, comparing)
    memory, memory_10, diff_memory = (int(run().split()[-1]) / 1e6 for run in (*merges, comparing))
    return [
        ratio("merging 50 reports of 20,000 results / json.load", merge, parse, at_most=4),
        Row("its peak memory", memory, " MB", f"{memory_10:.0f} MB for 10 reports", at_most=1000),
        ratio("merging 50 reports / merging 10", merge, merge_10, at_most=5),
        ratio("comparing two such fleets / json.load of both", diff, 2 * parse, at_most=3),
        Row("its peak memory", diff_memory, " MB", "", at_most=1000),
    ]
