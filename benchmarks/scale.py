"""Many marked cases with a report, against plain `parametrize` and `skipif`."""

from benchmarks.measure import Row, Workspace, medians, ratio

#: Each function has 100 cases, of which half are skipped.
FUNCTIONS = 200
PLAIN = """
@pytest.mark.parametrize("n", range(50))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(True, reason="no GPU"))])
def test_{number}(device, n): pass
"""
MARKED = """
@pytest.mark.parametrize("n", range(50))
@pytest.mark.requires_backend("cpu", "musa")
def test_{number}(hw_device, n): pass
"""


def measure(space: Workspace) -> list[Row]:
    for name, function in (("test_plain.py", PLAIN), ("test_marked.py", MARKED)):
        functions = [function.format(number=number) for number in range(FUNCTIONS)]
        space.write(name, "import pytest\n" + "".join(functions))
    plain, marked = medians(
        3, space.pytest("test_plain.py", plugin=False), space.pytest("test_marked.py", "--hw-report=run.json")
    )
    return [ratio("20,000 marked cases with a report / parametrize and skipif", marked, plain, at_most=1.3)]
