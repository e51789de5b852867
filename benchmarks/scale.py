"""Many marked cases against plain `parametrize` and `skipif`."""

from benchmarks.measure import Row, Workspace, medians, ratio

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
TRIVIAL = """
import pytest
@pytest.mark.parametrize("n", range(20_000))
def test_it(n): pass
"""
NO_JOURNAL = """
from pytest_hwmatrix._output import run_files

class Nothing:
    paths = [None]
    __init__ = update = started = result = close = remove = stop = lambda *args, **kwargs: None

run_files.Journal = run_files.Rescuer = Nothing
"""


def measure(space: Workspace) -> list[Row]:
    for name, test, cases in (
        ("plain", PLAIN, 20_000),
        ("marked", MARKED, 20_000),
        ("small", MARKED, 2_000),
        ("tiny", MARKED, 100),
    ):
        space.write(f"test_{name}.py", "import pytest\n" + "".join(test.format(number=n) for n in range(cases // 100)))
    plain, marked = medians(3, space.pytest("test_plain.py", plugin=False), space.pytest("test_marked.py"))
    space.write("test_trivial.py", TRIVIAL)
    space.write("no_journal.py", NO_JOURNAL)
    bare, unkept, kept = medians(
        3,
        space.pytest("test_trivial.py"),
        space.pytest("test_trivial.py", "--hw-report=run.json", "-pno_journal"),
        space.pytest("test_trivial.py", "--hw-report=run.json"),
    )
    tiny, small, large = medians(
        5, *(space.pytest("--collect-only", f"test_{name}.py") for name in ("tiny", "small", "marked"))
    )
    per_case = (large - tiny) / 19_900 / ((small - tiny) / 1_900)
    return [
        ratio("20,000 marked cases / parametrize and skipif", marked, plain),
        space.instruction_ratio("the same", "test_marked.py", "test_plain.py", at_most=1.1),
        ratio("20,000 trivial tests, results kept as they come / written at the end", kept, unkept, at_most=1.05),
        ratio("the same / no report at all", kept, bare),
        Row("collection time per case, 20,000 / 2,000", per_case, "x", f"{large:.3g} s, {small:.3g} s", at_most=1.5),
    ]
