"""xdist on four stand-in devices, and the cost of a lease."""

from benchmarks.measure import Row, Workspace, medians
from pytest_hwmatrix._lease import Claim, Queue

TESTS = 80
SLEEP = 0.1
LEASES = 1000
# Exclusive, so that the tests can only overlap if the workers really have a device each.
SUITE = f"""
import time, pytest, torch

@pytest.mark.requires_accelerator
@pytest.mark.hw_exclusive
@pytest.mark.parametrize("n", range({TESTS}))
def test_it(hw_device, n):
    start = time.time()
    time.sleep({SLEEP})
    with open("times", "a") as log:
        print(start, time.time(), file=log)
"""


def measure(space: Workspace) -> list[Row]:
    space.write("test_it.py", SUITE)

    def span(*options: str) -> float:
        space.write("times", "")
        space.pytest("--hw-simulate=sim:4", *options)()
        moments = [float(word) for word in (space.folder / "times").read_text().split()]
        return max(moments) - min(moments)

    alone = span()
    four = span("-n4")
    *others, queue = (Queue(space.folder / "locks") for _ in range(8))
    for number, other in enumerate(others):
        other.acquire(Claim(cards=(f"card {number}",), exclusive=True), 1)

    def lease_often() -> None:
        for _ in range(LEASES):
            queue.acquire(Claim(cards=("own card",), exclusive=False), 1)
            queue.release()

    (leasing,) = medians(3, lease_often)
    return [
        Row(
            "-n 4 on four devices, share of the ideal speed-up",
            25 * alone / four,
            "%",
            f"{alone:.3g} s / {four:.3g} s",
            at_least=90,
        ),
        Row(
            "an uncontended lease, beside 7 other holders",
            1000 * leasing / LEASES,
            " ms",
            f"{LEASES} leases",
            at_most=1,
        ),
    ]
