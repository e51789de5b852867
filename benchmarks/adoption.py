"""What it costs to run somebody else's suite: its backend with proof of use, and a long list of known failures."""

from benchmarks.measure import Row, Workspace, medians, ratio

TRIVIAL = """
import pytest, torch
@pytest.mark.parametrize("n", range(20_000))
def test_it(n): pass
"""
SUITE = """
@pytest.mark.parametrize("n", range(50))
def test_operator_{number}(n): pass
"""


def measure(space: Workspace) -> list[Row]:
    space.write("test_trivial.py", TRIVIAL)
    on_npu = ("test_trivial.py", "--hw-simulate=npu")
    plain, adopted = medians(3, space.pytest(*on_npu), space.pytest(*on_npu, "--hw-default-backend=npu"))
    space.write("test_suite.py", "import pytest\n" + "".join(SUITE.format(number=number) for number in range(100)))
    # A tenth of the suite is listed. The other entries are for tests of the same file that this run does not have.
    exact = [f"flaky test_suite.py::test_operator_{90 + n // 50}[{n % 50}]" for n in range(27_000)]
    patterns = [f"flaky test_suite.py::test_operator_{95 + n}[*]" for n in range(3_000)]
    space.write("known.txt", "\n".join(["[cpu]", *exact, *patterns]))
    without, known = medians(5, space.pytest("test_suite.py"), space.pytest("test_suite.py", "--hw-known=known.txt"))
    return [
        ratio("20,000 trivial tests, adopted with proof of use / not adopted", adopted, plain, at_most=1.1),
        ratio("5,000 tests, with 30,000 known failures / without", known, without, at_most=1.3),
    ]
