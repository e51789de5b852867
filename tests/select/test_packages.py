"""`requires_package`, the contract's term, and the packages in a report."""

import os

import pytest

from harness import validate
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._select.contract import check_names, parse_contract
from pytest_hwmatrix._select.packages import check_requirement
from pytest_hwmatrix._select.patterns import version_fits

TESTS = """
import pytest, sys
needs = pytest.mark.requires_package
def test_nothing_is_imported_at_collection(): assert "fast_kernels" not in sys.modules
@needs("Fast.Kernels>=2.5", "pytest")
def test_there(): assert "fast_kernels" in sys.modules
@needs("fast-kernels<2")
def test_too_new(): ...
@needs("no-such-package")
def test_absent(): ...
@needs("no-such-package; python_version < '3'")
def test_not_needed_here(): ...
@needs("half-built")
@pytest.mark.xfail
def test_broken(): ...
@needs("half-built")
@pytest.mark.hw_isolated
def test_broken_elsewhere(): ...
@needs("yaml>=6", "packaging.version", "json")
def test_by_module(): ...
@needs("yaml")
def test_fails_by_itself(): assert 1 + 1 == 3
@needs("nvidia-ml-py")
def test_beside_an_example(): assert "example" not in sys.modules
@needs("fast-kernels>=2.6")
@pytest.mark.hw_isolated
def test_nightly(): ...
@needs("noisy")
@pytest.mark.filterwarnings("error")
def test_strict(): ...
@needs("noisy")
def test_after_the_strict_one(): ...
"""
PACKAGES = [
    ("fast-kernels", "fast_kernels", ""),
    ("half-built", "space/half", "import its_c"),
    ("noisy", "noisy", "import warnings; warnings.warn('old', DeprecationWarning)"),
]


@pytest.fixture
def project(project):
    for name, module, source in PACKAGES:
        folder = f"site/{name.replace('-', '_')}-2.6.dist-info"
        project.write(f"{folder}/METADATA", f"Name: {name}\nVersion: 2.6.0rc1\n\nVersion: 9")
        project.write(f"{folder}/RECORD", f"{module}.py,,\ntests/__init__.py,,").write(f"site/{module}.py", source)
        project.write(f"{folder}/direct_url.json", '{"url": "https://user:hunter2@example.org/x.git"}')
    project.environment["PYTHONPATH"] = os.pathsep.join([project.environment.get("PYTHONPATH", ""), "site"])
    project.write("example.py", "raise RuntimeError('a script of the project')")
    return project.write("test_it.py", TESTS)


def results_of(project):
    validate(report := project.read_json("run.json"), "run")
    return {each["test"].partition("::test_")[2]: (each["outcome"], each["category"]) for each in report["results"]}


def test_the_marker_and_the_report(project):
    run = project.pytest("--hw-report=run.json")
    assert results_of(project) == {
        **dict.fromkeys(["nothing_is_imported_at_collection", "there", "not_needed_here"], ("passed", None)),
        **dict.fromkeys(["by_module", "beside_an_example", "nightly"], ("passed", None)),
        **dict.fromkeys(["strict", "after_the_strict_one"], ("passed", None)),
        "fails_by_itself": ("failed", None),
        **dict.fromkeys(["broken", "broken_elsewhere"], ("error", None)),
        "too_new": ("skipped", "insufficient"),
        "absent": ("skipped", "absent"),
    }, run
    assert "needs fast-kernels<2; found fast-kernels 2.6.0rc1" in run.stdout
    assert "importing it raises ModuleNotFoundError: No module named 'its_c'" in run.cases["test_broken"].text
    assert project.read_json("run.json")["packages"]["half-built"] == "2.6.0rc1"
    assert "example.org" not in project.read("run.json")
    project.pytest("--hw-report=run.json", "--hw-on-broken=skip", "-k", "broken")
    assert results_of(project)["broken"] == ("skipped", "broken")


def test_a_plan_says_that_it_cannot_know(project):
    run = project.pytest("--hw-plan=t4", "--hw-report=run.json")
    assert set(results_of(project).values()) == {("would-run", None)}
    assert project.read_json("run.json")["packages"] is None
    assert "a plan can't know that machine's packages" in run.stdout


def test_a_suite_keeps_its_own_marker(project):
    run = project.write("pytest.ini", "[pytest]\nmarkers = requires_package(name): ours").pytest("-k", "absent")
    assert run.outcomes == {"test_absent": "passed"}
    assert "hwmatrix:" not in run.stdout


def test_the_contract(project):
    kept = "package:fast-kernels>=2.6,<3,cpu,package:yaml>=6,package:nvidia-ml-py,package:noisy"
    run = project.pytest(f"--hw-expect={kept}", "-k", "there")
    assert run.status == 0, run
    run = project.pytest("--hw-expect=package:half-built,package:space.half,package:gone,package:fast-kernels>3")
    found = ["its import raises ModuleNotFoundError", "gone is not installed", "found fast-kernels 2.6.0rc1"]
    found.append("package:space.half; found that its import raises ModuleNotFoundError")
    assert run.status == 1, run
    assert run.cases == {}, run
    assert [each for each in found if each not in run.stdout] == [], run


@pytest.mark.parametrize("text", [3, "", "a b", "a[extra]", "a @ https://example.org/a.whl"])
def test_what_is_no_name_and_specifier_is_refused(text):
    with pytest.raises(InputError, match="name and specifier"):
        check_requirement(text)


def test_a_package_as_a_backend_gets_the_right_form_and_no_far_fetched_one():
    with pytest.raises(InputError, match=r"none has a name like it.*write package:flash_attn"):
        check_names(parse_contract("flash_attn"), ())


@pytest.mark.parametrize(
    ("version", "specifier", "fits"),
    [
        ("2.6.0a0+git1", ">=2.6", True),
        ("2.6.0.dev20250101", "==2.6.0", True),
        ("2.6.0rc1", "~=2.6", True),
        ("2.6.0rc1", "==2.6.*", True),
        ("2.6.0a0+git1", "<2.6", False),
        ("2.6.0a0+git1", "!=2.6.0", False),
        ("2.6.0a0+git1", ">=2.5,<2.6", False),
        ("2.6.0rc1", ">=2.6.0rc2", False),
        ("2.6.0rc1", "==2.6.0rc1", True),
        ("2.6.0+cu124", "==2.6.0", True),
        ("2.6.0+cu124", "==2.6.0+cpu", False),
        ("2.7.4.post1", ">=2.7.4.post1", True),
        ("2.7.4.post1", "!=2.7.4", True),
        ("1!0.1a1", ">=2", True),
        ("0.23ubuntu1", ">=0.23", True),
        ("0.23ubuntu1", ">=0.24", False),
        ("0.23ubuntu1", "===0.23ubuntu1", True),
        ("unknown", ">=1", False),
        ("unknown", "", True),
    ],
)
def test_a_nightly_counts_as_its_release_unless_the_clause_names_one(version, specifier, fits):
    assert version_fits(version, specifier) == fits
