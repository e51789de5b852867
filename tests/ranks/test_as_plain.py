"""A test in another process gets what it would get in pytest's own."""

import pytest

from harness import needs

HERE_AND_APART = """
import os, sys, warnings, pytest
where = pytest.mark.parametrize("where", ["here", pytest.param("apart", marks=pytest.mark.hw_isolated)])
"""


@pytest.mark.parametrize("method", ["auto", "spawn"])
def test_the_interpreters_flags_and_arguments(project, method):
    tests = """
@where
def test_warning(where): warnings.warn("careful", UserWarning)
@where
def test_bytes(where): b"a" == "a"
@where
def test_options(where): assert sys._xoptions["mine"] == "1" and "-rA" in sys.argv
"""
    project.write("test_it.py", HERE_AND_APART + tests)
    flags = ("-bb", "-W", "error::UserWarning", "-X", "mine=1")
    run = project.python(*flags, *project.pytest_command("-rA", f"--hw-start-method={method}"))
    assert "4 failed, 2 passed" in run.stdout, run


@needs("pytest_rerunfailures")
def test_other_plugins_see_the_exceptions_type_text_and_cause(project):
    tests = """
class Transient(OSError):
    def __init__(self, code, text): super().__init__(f"{code}: {text}")

def fail_once(name, error):
    if not os.path.exists(name):
        open(name, "w").close()
        raise error from KeyError("the cause")

@where
@pytest.mark.flaky(reruns=1, rerun_except="AssertionError")
def test_not_again(where): fail_once(f"a-{where}", AssertionError())
@where
@pytest.mark.flaky(reruns=1, only_rerun=[OSError])
def test_by_class(where): fail_once(f"b-{where}", Transient(1, "busy"))
@where
@pytest.mark.flaky(reruns=1, only_rerun="^Transient: 1: busy$")
def test_by_text(where): fail_once(f"c-{where}", Transient(1, "busy"))
@where
@pytest.mark.flaky(reruns=1, only_rerun="KeyError: 'the cause'")
def test_by_cause(where): fail_once(f"d-{where}", ValueError())
"""
    run = project.write("test_it.py", HERE_AND_APART + tests).pytest()
    assert "2 failed, 6 passed, 6 rerun" in run.stdout, run


@pytest.mark.parametrize("selection", [["-m", "slow"], ["-k", "slow"], ["test_it.py::test_slow"], []], ids=str)
def test_the_parents_selection_stands(project, selection):
    project.write("pytest.ini", "[pytest]\nmarkers = slow").write(
        "conftest.py",
        """
        import pytest
        def pytest_collection_modifyitems(config, items):
            if not (config.option.markexpr or config.option.keyword or len(items) == 1):
                for item in items:
                    if item.get_closest_marker("slow"):
                        item.add_marker(pytest.mark.skip(reason="slow"))
        """,
    ).write(
        "test_it.py",
        "import pytest\n@pytest.mark.slow\n@pytest.mark.hw_isolated\ndef test_slow(): ...\ndef test_b(): ...",
    )
    assert project.pytest(*selection).outcomes["test_slow"] == ("passed" if selection else "skipped")


@needs("pytest_dependency")
def test_a_plugin_that_skips_by_earlier_results_decides_in_the_parent(project):
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.dependency()
        def test_good(): ...
        @pytest.mark.dependency()
        @pytest.mark.hw_isolated
        def test_bad(): assert 0
        @pytest.mark.dependency(depends=["test_good"])
        @pytest.mark.hw_isolated
        def test_after_good(): ...
        @pytest.mark.dependency(depends=["test_bad"])
        @pytest.mark.hw_isolated
        def test_after_bad(): ...
        """,
    )
    assert list(project.with_plugin("dependency").pytest().outcomes.values()) == [
        "passed",
        "failed",
        "passed",
        "skipped",
    ]


@needs("torch")
@pytest.mark.parametrize(("options", "status"), [(["-W", "error"], 1), ([], 0)], ids=["warnings are errors", "default"])
def test_a_failure_at_the_end_of_a_ranks_run(project, options, status):
    project.write(
        "test_it.py",
        """
        import gc, pytest
        class Bad:
            def __del__(self): raise ValueError("from a finaliser")
        @pytest.mark.hw_distributed(2)
        def test_it():
            gc.disable()
            cycle = Bad()
            cycle.itself = cycle
        """,
    )
    run = project.pytest(*options)
    assert run.status == status, run
    assert ("from a finaliser" in run.stdout) == bool(status), run


@needs("torch")
def test_a_timeout_or_a_crash_has_its_duration(project):
    project.write(
        "test_it.py",
        """
        import os, time, pytest
        @pytest.mark.hw_distributed(2, timeout=2)
        def test_hangs(): time.sleep(600)
        @pytest.mark.hw_isolated
        def test_crashes(): time.sleep(2); os.abort()
        """,
    )
    run = project.pytest("--hw-report=run.json")
    durations = [result["duration"] for result in project.read_json("run.json")["results"]]
    # The clock starts when the parent sees that a rank has begun, which can be a little later.
    assert min(*durations, *(case.seconds for case in run.cases.values())) > 1


@needs("torch")
def test_every_precision_switch_comes_back(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch
        from torch import backends
        pytestmark = pytest.mark.hw_distributed(1)
        CHANGES = [
            "backends.fp32_precision = 'tf32'",
            "torch.set_float32_matmul_precision('high')",
            "backends.cuda.matmul.allow_tf32 = True",
            "backends.cudnn.allow_tf32 = False",
            "backends.cudnn.fp32_precision = 'ieee'",
            "backends.cudnn.conv.fp32_precision = 'tf32'",
            "backends.mkldnn.matmul.fp32_precision = 'bf16'",
            "backends.cuda.enable_flash_sdp(False)",
            "torch.set_autocast_dtype('cpu', torch.float16)",
            "",
        ]

        def state():
            switches = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]
            found = [[each.fp32_precision for each in switches], backends.cuda.flash_sdp_enabled()]
            found += [torch.get_autocast_dtype("cpu"), torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32]
            with backends.flags(fp32_precision="ieee"):  # what was never set follows the global switch
                return [*found, [each.fp32_precision for each in switches]]

        AT_FIRST = state()

        @pytest.mark.parametrize("change", CHANGES)
        def test_it(change):
            assert state() == AT_FIRST
            exec(change)
        """,
    )
    run = project.pytest()
    assert list(run.outcomes.values()) == ["passed"] * 10, run


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_asserts_are_rewritten_in_any_file_that_is_named(project, mode):
    source = "import pytest\n@pytest.mark.hw_isolated\ndef test_it():\n    n = 41\n    assert n == 42"
    run = project.write("checks.py", source).pytest("checks.py", f"--import-mode={mode}")
    assert run.cases["test_it"].message == "assert 41 == 42"


@needs("torch", "pytest_forked")
@pytest.mark.skipif(pytest.version_tuple >= (9, 2), reason="pytest-forked does not work with this pytest")
def test_each_fork_of_pytest_gets_its_ranks(project):
    source = """
        import pytest
        @pytest.mark.hw_distributed(2)
        @pytest.mark.parametrize("n", [1, 1, 0])
        def test_it(n): assert n
        """
    run = project.write("test_it.py", source).with_plugin("pytest_forked").pytest("--forked", "--hw-probe-timeout=100")
    assert list(run.outcomes.values()) == ["passed", "passed", "failed"], run
    assert "fresh interpreters" not in run.stdout
    assert project.survivors() == []


@needs("syrupy")
def test_a_snapshot_stays_when_its_test_moves_to_another_process(project):
    source = "import pytest\n{}\ndef test_it(snapshot): assert snapshot == 42"
    project.with_plugin("syrupy")
    assert project.write("test_it.py", source.format("")).pytest("--snapshot-update").status == 0
    recorded = project.read("__snapshots__/test_it.ambr")
    run = project.write("test_it.py", source.format("@pytest.mark.hw_isolated")).pytest("--snapshot-update")
    assert run.status == 0, run
    assert project.read("__snapshots__/test_it.ambr") == recorded
    assert project.pytest().status == 0


def test_a_skip_by_a_hook_that_comes_after_the_setup(project):
    project.write(
        "conftest.py", "import pytest\n@pytest.hookimpl(trylast=True)\ndef pytest_runtest_setup(): pytest.skip()"
    )
    run = project.write("test_it.py", HERE_AND_APART + "@where\ndef test_it(where): assert 0").pytest()
    assert list(run.outcomes.values()) == ["skipped"] * 2, run
