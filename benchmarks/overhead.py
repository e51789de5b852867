"""What the plugin costs a small suite."""

from benchmarks.measure import Row, Workspace, medians, ratio

TESTS = 20
#: A run takes less than a second, and the closest target needs many of them.
ROUNDS = 61


def measure(space: Workspace) -> list[Row]:
    plain = _write_suite(space, "test_plain.py")
    marked = _write_suite(space, "test_marked.py", mark="@pytest.mark.min_gpus(1)", argument="hw_device")
    skipif = "@pytest.mark.skipif(not torch.cuda.is_available(), reason='')"
    with_skipif = _write_suite(space, "test_skipif.py", imports="import torch", mark=skipif)
    without, unused, used = medians(
        ROUNDS, space.pytest(plain, plugin=False), space.pytest(plain), space.pytest(marked)
    )
    (peer,) = medians(3, space.pytest(with_skipif, plugin=False))
    return [
        ratio(f"installed but unused / plain pytest, {TESTS} tests", unused, without, at_most=1.05),
        ratio("marked suite, warm cache / plain pytest", used, without, at_most=1.3),
        ratio("skipif(torch.cuda...) / plain pytest", peer, without),
    ]


def _write_suite(space: Workspace, name: str, *, imports: str = "", mark: str = "", argument: str = "") -> str:
    """Write a file of trivial tests, of which every other one has the mark, and return its name."""
    lines = ["import pytest", imports]
    for number in range(TESTS):
        if number % 2:
            lines.append(mark)
        lines.append(f"def test_{number}({argument}): pass")
    space.write(name, "\n".join(lines))
    return name
