"""However pytest ends, its report tells the truth."""

import contextlib
import json
import signal

import psutil
import pytest

from harness import finish, needs, posix_only, validate, wait_until
from reports import report as run_report

GREEN = json.dumps(run_report("ci", ("test_it", "cpu", "passed")))

SUITE = """
import ctypes, os, signal, time, pytest

@pytest.mark.parametrize("n", range(50))
def test_before(hw_device, n, monkeypatch):
    monkeypatch.setattr("json.dumps", None)
    monkeypatch.setattr("os.write", None)
    assert n != 7

def test_running(hw_device):
    {ending}

def test_after(hw_device): ...
"""
WAITS = "open('started', 'w').close(); time.sleep(600)"
OUTCOMES = [*["passed"] * 7, "failed", *["passed"] * 42, "error", "not-run"]


def start_and_wait(project, *options):
    project.write("test_it.py", SUITE.format(ending=WAITS))
    process = project.start(*project.pytest_command("--hw-report=out/run.json", *options))
    wait_until((project.folder / "started").exists)
    return process


def check_report(project, *others):
    report = project.read_json("out/run.json")
    validate(report, "run")
    assert [result["outcome"] for result in report["results"]] == OUTCOMES
    assert {result["backend"] for result in report["results"]} == {"cpu"}
    assert report["complete"] is False
    assert "test_running[cpu]" in report["incomplete_reason"]
    assert project.survivors() == []
    assert sorted(path.name for path in (project.folder / "out").iterdir()) == ["run.json", *others]


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
@posix_only
def test_a_signal(project, ending):
    process = start_and_wait(project, "--hw-report=out/run.md")
    process.send_signal(getattr(signal, ending))
    assert finish(process).status == -getattr(signal, ending)
    check_report(project, "run.md")
    assert "crashed in test_it.py::test_running" in project.read("out/run.md")


@pytest.mark.parametrize("ending", ["os.abort()", "ctypes.string_at(0)", "os._exit(0)"])
def test_a_crash(project, ending):
    project.write("test_it.py", SUITE.format(ending=ending)).pytest("--hw-report=out/run.json")
    check_report(project)


@needs("xdist")
def test_a_controller_that_is_killed(project):
    process = start_and_wait(project, "-n1")
    wait_until(lambda: '"started": "test_it.py::test_running' in project.read("out/run.json.journal"))
    workers = psutil.Process(process.pid).children()
    process.kill()
    for worker in workers:
        worker.kill()
    finish(process)
    check_report(project)


def test_the_merge_gets_the_results_if_every_process_is_killed_at_once(project):
    process = start_and_wait(project)
    for each in sorted(project.processes(), key=lambda each: each.pid == process.pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    finish(process)
    with (project.folder / "out/run.json.journal").open("a") as journal:
        journal.write('{"result": {"nodeid": "cut sh')
    for source in ("out", "out/run.json"):
        assert project.hwmatrix("merge", source, "--strict", "--out=fleet.json").status == 1
        (runner,) = project.read_json("fleet.json")["runners"]
        assert runner["counts"] == {"passed": 49, "failed": 1, "error": 1, "not-run": 1}
    project.write("test_it.py", "def test_it(): ...").pytest("--hw-report=out/run.json")
    assert project.hwmatrix("merge", "out", "--strict").status == 0


@posix_only
def test_a_fork_of_pytest_writes_no_results(project):
    source = "import os\ndef test_it():\n    if os.fork():\n        os.wait()\n        os._exit(1)"
    project.write("test_it.py", source).pytest("--hw-report=run.json")
    assert [result["outcome"] for result in project.read_json("run.json")["results"]] == ["error"]


def test_an_interruption_names_the_test_and_a_pass_needs_its_teardown(project):
    source = (
        "import pytest\n@pytest.fixture\ndef stops():\n    yield\n    raise KeyboardInterrupt\ndef test_it(stops): ..."
    )
    project.write("test_it.py", source).pytest("--hw-report=run.json")
    report = project.read_json("run.json")
    assert report["results"][0]["outcome"] == "not-run"
    assert "test_it.py::test_it" in report["incomplete_reason"]


@pytest.mark.parametrize(
    ("conftest", "options"),
    [
        ("raise ImportError", []),
        ("import os; os.kill(os.getpid(), 9)", []),
        ("", ["--no-such-option"]),
        ("", ["--hw-on-broken=bogus"]),
        ("", ["--hw-expect=cuda>1"]),
        ("", ["--hw-expect"]),
    ],
    ids=str,
)
def test_a_green_report_that_is_named_does_not_survive_a_failed_start(project, conftest, options):
    project.write("run.json", GREEN).write("conftest.py", conftest)
    assert project.pytest("--hw-report=run.json", *options).status not in (0, 5)
    assert not (project.folder / "run.json").exists()


@pytest.mark.parametrize("option", ["--help", "--markers"])
def test_asking_pytest_a_question_leaves_the_report(project, option):
    project.write("pytest.ini", "[pytest]\nhw_report = run.json").write("run.json", GREEN).pytest(option)
    assert project.read("run.json") == GREEN


def test_a_path_that_is_refused_is_not_removed(project):
    assert project.write("notes.txt", "mine").pytest("--hw-report=notes.txt").status == 4
    assert project.read("notes.txt") == "mine"


def test_a_pytest_that_a_test_starts_leaves_the_report_alone(project):
    project.write("pytest.ini", "[pytest]\naddopts = --hw-report=run.json").write(
        "inner.py", "def test_inner(): ..."
    ).write(
        "test_it.py",
        """
        import os, subprocess, sys
        def test_starts(): subprocess.run([sys.executable, "-m", "pytest", "inner.py"], check=True)
        def test_dies(): os._exit(0)
        """,
    ).pytest()
    assert [result["outcome"] for result in project.read_json("run.json")["results"]] == ["passed", "error"]


def test_a_report_gives_pytest_no_child(project):
    project.with_new_interpreters()
    project.write("test_it.py", "import psutil\ndef test_it(): assert psutil.Process().children() == []")
    assert project.pytest("--hw-report=run.json").status == 0
    assert project.survivors() == []


@needs("torch")
def test_the_smoke_tests_measurements_are_kept(project):
    project.write("test_it.py", "import os\ndef test_it(): os._exit(0)").pytest("--hw-report=run.json", "--hw-smoke")
    assert [run["status"] for run in project.read_json("run.json")["smoke"]] == ["passed"]
