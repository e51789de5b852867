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


def measure(space: Workspace) -> list[Row]:
    for name, test, cases in (
        ("plain", PLAIN, 20_000),
        ("marked", MARKED, 20_000),
        ("small", MARKED, 2_000),
        ("tiny", MARKED, 100),
    ):
        space.write(f"test_{name}.py", "import pytest\n" + "".join(test.format(number=n) for n in range(cases // 100)))
    plain, marked = medians(3, space.pytest("test_plain.py", plugin=False), space.pytest("test_marked.py"))
    tiny, small, large = medians(
        5, *(space.pytest("--collect-only", f"test_{name}.py") for name in ("tiny", "small", "marked"))
    )
    per_case = (large - tiny) / 19_900 / ((small - tiny) / 1_900)
    return [
        ratio("20,000 marked cases / parametrize and skipif", marked, plain, at_most=1.2),
        Row("collection time per case, 20,000 / 2,000", per_case, "x", f"{large:.3g} s, {small:.3g} s", at_most=1.5),
    ]
