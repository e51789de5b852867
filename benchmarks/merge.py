"""Merging a large fleet, against only parsing its files."""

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
MERGE = """
import psutil, resource, sys
from pytest_hwmatrix._cli.main import main
main(["merge", sys.argv[1], "--require-backends=cuda,npu", "--out=fleet.json"])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024))
"""


def measure(space: Workspace) -> list[Row]:
    space.write("test_it.py", SUITE.format(count=RESULTS))
    space.pytest("--collect-only", "--hw-backends=cpu", "--hw-report=run.json")()
    report = json.loads((space.folder / "run.json").read_text())
    for folder in ("10", "50"):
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
    parse, merge, merge_10 = medians(
        3, space.python("-c", PARSE, "50"), *(space.python("-c", MERGE, size) for size in ("50", "10"))
    )
    memory, memory_10 = (int(space.python("-c", MERGE, size)().split()[-1]) / 1e6 for size in ("50", "10"))
    return [
        ratio("merging 50 reports of 20,000 results / json.load", merge, parse, at_most=4),
        Row("its peak memory", memory, " MB", f"{memory_10:.0f} MB for 10 reports", at_most=1000),
        ratio("merging 50 reports / merging 10", merge, merge_10, at_most=5),
    ]
