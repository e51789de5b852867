"""`requires_package`, the contract's term, and the packages in a report."""

import os

import pytest

from harness import validate
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._select.contract import check_names, parse_contract
from pytest_hwmatrix._select.packages import check_requirement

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
"""


@pytest.fixture
def project(project):
    for name, module, source in [("fast-kernels", "fast_kernels", ""), ("half-built", "space/half", "import its_c")]:
        folder = f"site/{name.replace('-', '_')}-2.6.dist-info"
        project.write(f"{folder}/METADATA", f"Name: {name}\nVersion: 2.6.0rc1\n\nVersion: 9")
        project.write(f"{folder}/RECORD", f"{module}.py,,\ntests/__init__.py,,").write(f"site/{module}.py", source)
        project.write(f"{folder}/direct_url.json", '{"url": "https://user:hunter2@example.org/x.git"}')
    project.environment["PYTHONPATH"] = os.pathsep.join([project.environment.get("PYTHONPATH", ""), "site"])
    return project.write("test_it.py", TESTS)


def results_of(project):
    validate(report := project.read_json("run.json"), "run")
    return {each["test"].partition("::test_")[2]: (each["outcome"], each["category"]) for each in report["results"]}


def test_the_marker_and_the_report(project):
    run = project.pytest("--hw-report=run.json")
    assert results_of(project) == {
        **dict.fromkeys(["nothing_is_imported_at_collection", "there", "not_needed_here"], ("passed", None)),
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
    assert (set(results_of(project).values()), project.read_json("run.json")["packages"]) == (
        {("would-run", None)},
        None,
    )
    assert "a plan can't know that machine's packages" in run.stdout


def test_a_suite_keeps_its_own_marker(project):
    run = project.write("pytest.ini", "[pytest]\nmarkers = requires_package(name): ours").pytest("-k", "absent")
    assert (run.outcomes, "hwmatrix:" in run.stdout) == ({"test_absent": "passed"}, False)


def test_the_contract(project):
    assert project.pytest("--hw-expect=package:fast-kernels>=2,<3,cpu", "-k", "there").status == 0
    run = project.pytest("--hw-expect=package:half-built,package:gone,package:fast-kernels>3")
    found = ["its import raises ModuleNotFoundError", "gone is not installed", "found fast-kernels 2.6.0rc1"]
    assert (run.status, run.cases, [each for each in found if each not in run.stdout]) == (1, {}, []), run


@pytest.mark.parametrize("text", [3, "", "a b", "a[extra]", "a @ https://example.org/a.whl"])
def test_what_is_no_name_and_specifier_is_refused(text):
    with pytest.raises(InputError, match="name and specifier"):
        check_requirement(text)


def test_a_package_as_a_backend_gets_the_right_form_and_no_far_fetched_one():
    with pytest.raises(InputError, match=r"none has a name like it.*write package:flash_attn"):
        check_names(parse_contract("flash_attn"), ())
