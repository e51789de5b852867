"""How long the fleet's page takes to answer, from an action to the end of its layout. Needs Chromium."""

import json
import random
import shutil
import statistics

from playwright.sync_api import sync_playwright

from benchmarks.measure import Row, Workspace

TESTS = 50_000
RUNNERS = 30
BACKENDS = ("cpu", "cuda", "rocm", "npu", "xpu")
#: Each in turn, with the earlier ones still in force.
STEPS = [
    *(("q", query) for query in ("t", "test_4", "npu failed wrong", "tests/test_7.py::test_777[npu]", "")),
    *(("columns", "runners"), ("show", "divergent"), ("show", "failed"), ("backend", "cuda"), ("backend", "")),
    *(("show", ""), ("rows", "files"), ("columns", ""), ("rows", "tests")),
]
ACT = """([name, value]) => {
  const control = document.getElementById("controls").elements[name], start = performance.now();
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  document.body.getBoundingClientRect();
  return performance.now() - start;
}"""


def measure(space: Workspace) -> list[Row]:
    draw = random.Random(0)
    (space.folder / "reports").mkdir()
    for runner in range(RUNNERS):
        outcomes = draw.choices(["passed", "skipped", "failed"], [90, 9.9, 0.1], k=TESTS)
        results = [
            {"test": f"tests/test_{n // 100}.py::test_{n}", "backend": BACKENDS[runner % 5], "outcome": outcome}
            | {"reason": f"wrong by {n}" if outcome == "failed" else None}
            for n, outcome in enumerate(outcomes)
        ]
        heading = {"schema": 1, "evidence": "real", "runner": f"runner-{runner}", "complete": True}
        space.write(f"reports/{runner}.json", json.dumps(heading | {"results": results}))
    space.python("-m", "pytest_hwmatrix", "merge", "reports", "--out=fleet.html")()
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.goto((space.folder / "fleet.html").as_uri())
        rounds = [[page.evaluate(ACT, step) for step in STEPS] for _ in range(5)]
    slowest, step = max(zip(map(statistics.median, zip(*rounds, strict=True)), STEPS, strict=True))
    return [
        Row(
            f"the page's slowest answer, {TESTS:,} tests on {RUNNERS} runners",
            slowest,
            " ms",
            "=".join(step),
            at_most=100,
        )
    ]
