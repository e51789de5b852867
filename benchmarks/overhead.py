"""What the plugin costs a small suite, and what a probe costs."""

from benchmarks.measure import Row, Workspace, medians, ratio

TESTS = 20


def measure(space: Workspace) -> list[Row]:
    def suite(name: str, heading: str, marks: str, argument: str = "") -> str:
        tests = "".join(f"{marks if n % 2 else ''}\ndef test_{n}({argument}): pass\n" for n in range(TESTS))
        space.write(name, f"import pytest\n{heading}\n{tests}")
        return name

    plain = suite("test_plain.py", "", "")
    marked = suite("test_marked.py", "", "@pytest.mark.min_gpus(1)", "hw_device")
    skipif = suite("test_skipif.py", "import torch", "@pytest.mark.skipif(not torch.cuda.is_available(), reason='')")
    without, unused, warm = medians(61, space.pytest(plain, plugin=False), space.pytest(plain), space.pytest(marked))
    (peer,) = medians(3, space.pytest(skipif, plugin=False))
    # Without the interpreter's slow exit, which the probe does not pay either.
    torch, probe = medians(
        7,
        space.python("-c", "import os, torch; os._exit(0)"),
        space.python("-m", "pytest_hwmatrix", "show", "--json", "--refresh"),
    )
    return [
        ratio(f"installed but unused / plain pytest, {TESTS} tests", unused, without),
        space.instruction_ratio("the same", plain, plain, at_most=1.05),
        ratio("marked suite, warm cache / plain pytest", warm, without, at_most=1.1),
        ratio("skipif(torch.cuda...) / plain pytest", peer, without),
        ratio("cold probe / import torch", probe, torch, at_most=1.4),
    ]
