"""A suite that uses nothing of ours sees no change at all."""

import re

import pytest

from harness import needs

FOREIGN_SUITE = """
import unittest
import pytest

@pytest.mark.parametrize("n", [2, 1])
def test_own_names(device, dtype, backend, n): ...

@pytest.mark.distributed
@pytest.mark.requires_backend
def test_own_markers(): ...

@pytest.mark.skip(reason="old")
def test_skipped(): ...

class Old(unittest.TestCase):
    def test_it(self): ...
"""
FOREIGN_CONFTEST = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--device")

def pytest_configure(config):
    config.addinivalue_line("markers", "distributed")
    config.addinivalue_line("markers", "requires_backend")

def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cuda", "cpu"], scope="session")

@pytest.fixture(params=["half"])
def dtype(request): ...

@pytest.fixture
def backend(): ...
"""


def test_it_imports_nothing_heavy_starts_no_process_and_writes_no_file(project, machine):
    project.with_new_interpreters()
    project.on(machine).write(
        "sitecustomize.py",
        """
        import sys
        started = []
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork") and started.append(event))
        """,
    ).write(
        "test_it.py",
        """
        import sys, sitecustomize
        def test_it():
            heavy = {"torch", "pynvml", "filelock", "psutil", "tabulate", "pytest_hwmatrix._hooks.assembly"}
            assert not heavy & set(sys.modules)
            assert sitecustomize.started == []
        """,
    )
    project.write("test_not_selected.py", "import pytest\n@pytest.mark.hw_distributed(2)\ndef test_it(): ...")
    run = project.pytest("test_it.py", "--hw-backends=cpu,cuda", PYTHONPATH=str(project.folder))
    assert run.outcomes == {"test_it": "passed"}, run
    assert not {"cache", "locks"} & {path.name for path in machine.folder.iterdir()}


@pytest.mark.parametrize("options", [["-v"], pytest.param(["-n2", "-q"], marks=needs("xdist"))], ids=["alone", "xdist"])
def test_ids_order_outcomes_and_output_are_the_same(project, options):
    project.write("conftest.py", FOREIGN_CONFTEST).write("test_it.py", FOREIGN_SUITE)
    runs = [project.pytest(*options, "--device=x", "--strict-markers", *extra) for extra in ([], ["-p", "no:hwmatrix"])]
    with_us, without = (re.sub(r"plugins: .*\n| in [\d.]+s|=|(?m:^[.s]+ )", "", run.stdout) for run in runs)
    assert with_us == without
    assert runs[0].outcomes == runs[1].outcomes
    assert len(runs[0].cases) == 7
    assert not any(case.properties for case in runs[0].cases.values())


def test_collecting_a_marked_suite_touches_nothing(project, machine):
    project.with_new_interpreters()
    project.on(machine).write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.hw_distributed(world_size=2)
        def test_it(hw_device): ...
        """,
    ).write(
        "conftest.py",
        """
        import os, sys, psutil
        def pytest_unconfigure():
            names = [name for name in os.environ if name.startswith(("RANK", "WORLD_SIZE", "MASTER_"))]
            print("found", names, "torch" in sys.modules, "pynvml" in sys.modules, psutil.Process().children())
        """,
    )
    lines = project.pytest("--collect-only", "-q", "--hw-refresh").stdout.splitlines()
    assert lines[0] == "test_it.py::test_it[cpu]"
    assert lines[-1] == "found [] False False []"


OWN_NAMES = """
import pytest

def pytest_configure(config):
    config.addinivalue_line("markers", "requires_backend(name): needs that database")
    config.addinivalue_line("markers", "min_gpus(model, count): needs those cards")

@pytest.fixture
def hw_device():
    return "their own"
"""


def test_a_suite_keeps_its_own_marker_and_fixture_of_our_names(project, machine):
    project.on(machine).write("conftest.py", OWN_NAMES).write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.requires_backend("postgres")
        @pytest.mark.min_gpus("a100", 2)
        def test_marker(): ...
        def test_fixture(hw_device): assert hw_device == "their own"
        @pytest.mark.parametrize("hw_dtype", ["theirs"])
        def test_parameter(hw_dtype): ...
        """,
    )
    run = project.pytest("--strict-markers")
    assert run.outcomes == dict.fromkeys(["test_marker", "test_fixture", "test_parameter[theirs]"], "passed"), run
    assert not (machine.folder / "cache").exists()


def test_a_suite_that_registers_or_wraps_our_names_still_uses_them(project):
    project.write("conftest.py", OWN_NAMES.replace("hw_device()", "hw_device(hw_device)")).write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.requires_backend("musa")
        def test_marker(): ...
        @pytest.mark.requires_backend("musa", "cdua")
        def test_typo(): ...
        def test_fixture(hw_device): ...
        @pytest.mark.requires_backend("gpu")
        def test_both(hw_device): ...
        """,
    )
    assert project.pytest().outcomes == {
        "test_both": "error",
        "test_marker": "skipped",
        "test_typo": "error",
        "test_fixture[cpu]": "passed",
    }


def test_mentioning_us_is_not_using_us(project, machine):
    project.with_new_interpreters()
    project.on(machine).write(
        "test_it.py",
        """
        import unittest, psutil, pytest_hwmatrix
        # TODO: @pytest.mark.hw_distributed
        class Old(unittest.TestCase):
            def current_device(self): ...
            def test_it(self):
                self.current_device()
                assert psutil.Process().children() == []
        """,
    )
    run = project.pytest()
    assert run.outcomes == {"test_it": "passed"}, run
    assert run.cases["test_it"].properties == {}, run
    assert not (machine.folder / "cache").exists()


@pytest.mark.parametrize(
    "call", ["pytest_hwmatrix.current_device()", "alias()", "helper()", "(lambda: pytest_hwmatrix.current_device())()"]
)
def test_a_testcase_that_calls_current_device_is_known_at_collection(project, call):
    project.write(
        "test_it.py",
        f"""
        import unittest, pytest_hwmatrix
        from unittest import mock
        from pytest_hwmatrix import current_device as alias
        def helper(): return alias()
        class Asks(unittest.TestCase):
            @mock.patch.dict("os.environ")
            def test_it(self): {call}
        class Other(unittest.TestCase):
            def test_it(self): ...
        """,
    )
    lines = project.pytest("--collect-only", "-q", "--hw-plan=h100x8", "--hw-only=accelerator").stdout.splitlines()
    assert [line for line in lines if "::" in line] == ["test_it.py::Asks::test_it"]


@pytest.mark.parametrize(
    ("name", "isolated"),
    [
        ("_pytest._code.code.ReprTracebackNative", "error"),
        ("_pytest.runner.runtestprotocol", "error"),
        ("_pytest.config.findpaths.determine_setup", "passed"),
        ("_pytest.junitxml.xml_key", "passed"),
    ],
)
def test_a_private_name_that_pytest_drops_costs_only_what_needs_it(project, name, isolated):
    module, _, attribute = name.rpartition(".")
    # pytest's own functions keep their module's globals; only an import from outside finds the name gone.
    project.write(
        "rename.py",
        f"""
        import sys, types, {module} as real
        sys.modules["{module}"] = newer = types.ModuleType("{module}")
        vars(newer).update(vars(real))
        del newer.{attribute}
        """,
    ).write("test_plain.py", "def test_plain(): ...").write(
        "test_used.py",
        "import pytest\ndef test_device(hw_device): ...\n@pytest.mark.hw_isolated\ndef test_isolated(): ...",
    )
    options = ("--disable-plugin-autoload", "-p", "rename", "-p", "hwmatrix")
    assert project.pytest(*options, "test_plain.py").status == 0
    run = project.pytest(*options, "test_used.py")
    assert run.outcomes == {"test_device[cpu]": "passed", "test_isolated": isolated}, run
    words = rf"pytest-hwmatrix \d\S+ needs .*{attribute}.* pytest {re.escape(pytest.__version__)}"
    assert bool(re.search(words, run.stdout)) == (isolated == "error")


def test_a_modules_setup_may_ask_for_all_its_testcases(project):
    project.write(
        "test_it.py",
        """
        import unittest
        from pytest_hwmatrix import current_device
        def setUpModule(): current_device()
        class A(unittest.TestCase):
            def test_a(self): ...
        class B(unittest.TestCase):
            def test_b(self): ...
        """,
    )
    assert project.pytest().row("cpu")[0] == 2


def test_pytest_does_not_rewrite_our_modules(project):
    """Where no bytecode may be written, it would do so in every run."""
    # As for any plugin that was installed from a wheel.
    project.write("as_a_wheel.py", "import pytest\npytest.register_assert_rewrite('pytest_hwmatrix')").write(
        "test_it.py",
        """
        import sys
        def test_it(hw_device):
            ours = [module for name, module in sys.modules.items() if name.startswith("pytest_hwmatrix._select.")]
            assert {type(module.__loader__).__name__ for module in ours} == {"SourceFileLoader"}
        """,
    )
    run = project.pytest("-p", "as_a_wheel")
    assert run.outcomes == {"test_it[cpu]": "passed"}, run


def test_a_marked_suite_on_the_cpu_loads_no_feature_that_it_does_not_use(project):
    project.with_new_interpreters().write("test_it.py", "def test_it(hw_device): ...").write(
        "conftest.py", "import sys\ndef pytest_unconfigure(): print('loaded', *sys.modules)"
    )
    project.pytest()  # the first run probes
    loaded = project.pytest().stdout.partition("loaded ")[2].split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("pytest_hwmatrix.")}
    assert "_select" in ours
    assert not ours & {"_ranks", "_simulate", "_smoke", "_lease", "_output", "_fleet", "_torch"}
