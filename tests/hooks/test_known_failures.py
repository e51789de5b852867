"""`--hw-known` in a run, and the way from a red run to a green one."""

import pytest

from harness import needs, validate

SUITE = """
import os, time, unittest, pytest
def test_fails(): assert False
def test_fixed(): pass
@pytest.mark.xfail(strict=False)
def test_fixed_under_its_own_mark(): pass
@pytest.mark.parametrize("n", [0, 1])
def test_flaky(n): assert n
def test_crashes(): os.abort()
@pytest.fixture
def deadly(): os.abort()
def test_crashes_in_setup(deadly): pass
@pytest.mark.hw_isolated(timeout=1)
def test_hangs(): time.sleep(100)
def test_crashes_no_more(): pass
def test_skipped(): os.abort()
def test_on_a_device(hw_device): assert False
@pytest.mark.min_gpus("two")
def test_mistake(): pass
@pytest.mark.min_gpus("two")
def test_mistake_too(): pass
"""
KNOWN = """
[cpu]
fail  *::test_fails   # no complex numbers
fail  *::test_fixed*
flaky *::test_flaky[*]
crash *::test_crashes*
crash test_it.py::test_hangs
skip  test_it.py::test_skipped
fail  test_it.py::test_on_a_device
fail  test_it.py::test_mistake
skip  test_it.py::test_mistake_too
fail  test_it.py::test_renamed
fail  test_skipped_whole.py::test_it
[npu]
skip  *
"""


@pytest.mark.parametrize("workers", [(), pytest.param(("-n2",), marks=needs("xdist"))], ids=["alone", "xdist"])
def test_each_kind(project, workers):
    project.write("test_it.py", SUITE).write("known.txt", KNOWN)
    project.write("test_skipped_whole.py", "import pytest\npytest.importorskip('nothing_of_the_kind')")
    run = project.pytest("--hw-known=known.txt", "--hw-report=run.json", *workers)
    report = project.read_json("run.json")
    validate(report, "run")
    results = {each["nodeid"].partition("::test_")[2]: each for each in report["results"] if not each.get("collector")}
    assert {name: (each["outcome"], each["known"]) for name, each in results.items()} == {
        "fails": ("xfailed", "fail"),
        "fixed": ("failed", "fail"),
        "fixed_under_its_own_mark": ("failed", "fail"),
        "flaky[0]": ("xfailed", "flaky"),
        "flaky[1]": ("xpassed", "flaky"),
        "crashes": ("xfailed", "crash"),
        "crashes_in_setup": ("skipped", "crash"),
        "hangs": ("xfailed", "crash"),
        "crashes_no_more": ("failed", "crash"),
        "skipped": ("skipped", "skip"),
        "on_a_device[cpu]": ("xfailed", "fail"),
        "mistake": ("error", None),
        "mistake_too": ("error", None),
    }, run
    assert results["skipped"]["category"] == "excluded"
    assert results["crashes"]["backend"] is None
    assert results["fails"]["reason"] == "listed as fail in known.txt:3: no complex numbers"
    assert "known failures: 7 of 12 entries in known.txt used, for 11 tests" in run.stdout
    assert "entries that match no test:\n  line 12: fail test_it.py::test_renamed\n" in run.stdout
    assert "line 13" not in run.stdout


@pytest.mark.parametrize(
    ("arguments", "stale"),
    [
        (["."], "ab"),
        (["test_a.py"], "a"),
        (["test_a.py::test_it"], ""),
        (["-k", "it"], ""),
        (["--ignore=test_b.py"], "a"),
    ],
)
def test_an_entry_is_stale_only_where_all_tests_were_collected(project, arguments, stale):
    project.write("test_a.py", "def test_it(): pass").write("test_b.py", "def test_it(): pass")
    project.write("known.txt", "fail test_a.py::test_gone\nfail test_b.py::test_gone")
    output = project.pytest("--hw-known=known.txt", *arguments).stdout
    assert "".join(name for name in "ab" if f"test_{name}.py::test_gone" in output) == stale


def test_a_bad_or_missing_file_is_refused(project):
    run = project.write("known.txt", "[cpu]\nxfail a").pytest("--hw-known=known.txt")
    assert run.status == 4, run
    assert "known.txt, line 2: 'xfail' is no kind" in run.stderr, run
    assert "makes it from a run's report" in project.pytest("--hw-known=none.txt").stderr


@needs("torch")
def test_no_entry_excuses_broken_hardware(project, machine):
    project.on(machine.vendor("npu", count=1, faults={0: "wrong"})).write("known.txt", "fail *[0]\nskip *[1]")
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.requires_backend("npu")
        @pytest.mark.parametrize("n", [0, 1])
        def test_it(n): pass
        """,
    )
    assert list(project.pytest("--hw-known=known.txt").outcomes.values()) == ["error"] * 2


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
def test_whatever_way_a_test_fails_the_update_makes_the_run_green(project):
    project.write(
        "test_it.py",
        """
        import os, unittest, pytest
        @pytest.fixture
        def bad_setup(): raise OSError
        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError
        def test_setup(bad_setup): pass
        def test_teardown(bad_teardown): pass
        @pytest.mark.xfail(strict=True)
        def test_passes_unexpectedly(): pass
        @pytest.mark.parametrize("text", ["a #b", "*"])
        def test_odd(text): assert False
        class TestCase(unittest.TestCase):
            def test_fails(self): self.fail()
            def test_subtests(self):
                for n in range(2):
                    with self.subTest(n): assert n
            @pytest.mark.hw_isolated
            def test_subtests_apart(self): self.test_subtests()
        def test_takes_the_run_down(): os.abort()
        def test_after(): assert False
        """,
    )
    project.write("known.txt", "")
    statuses = []
    for _ in range(3):
        statuses.append(project.pytest("--hw-known=known.txt", "--hw-report=out/run.json").status)
        assert project.survivors() == []
        statuses.append(project.hwmatrix("known", "known.txt", "out", "--check").status)
        project.hwmatrix("known", "known.txt", "out")
    assert statuses == [-6, 1, 1, 1, 0, 0], project.read("known.txt")
