"""Generated suites with known outcomes, run in every way. pytest, its exit status, our table, the report and the
merge must all agree with them. For a long run, set DIFFERENTIAL_SEEDS to a range such as 1-20."""

import collections
import itertools
import json
import os
import random
import re

import pytest

import suites
from harness import linux_only, needs, torchrun, validate
from pytest_hwmatrix._cli.main import main
from standins import nvidia

pytestmark = needs("torch", "xdist", "pytest_rerunfailures")

FIRST, _, LAST = os.environ.get("DIFFERENTIAL_SEEDS", "0").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)
#: name: (where its tests run, how many kinds each of those places draws in a short run)
WAYS = {
    "plain": (["plain"], 100),
    "device": (["device"], 100),
    "isolated": (["isolated"], 8),
    "ranks": (["ranks"], 8),
    "xdist": (["plain", "device", "cpu ranks"], 2),
    "torchrun": (["cpu ranks"], 10),
    "all green": (["plain", "cpu ranks"], 100),
}
WORST_LAST = ["not-run", "skipped", "passed", "xfailed", "xpassed", "error", "failed"]
RAN_WELL = ("passed", "xfailed", "xpassed")
COLUMNS = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")


def name_of(nodeid):
    return re.search(r"::(test_\w+)", nodeid)[1]


def worst(*outcomes):
    return max(outcomes, key=WORST_LAST.index)


class PytestsView:
    """What pytest reported, from the log that the suite's conftest keeps."""

    def __init__(self, log):
        self.started, self.outcomes, self.wide_errors = [], {}, {}
        tries = collections.defaultdict(list)
        for entry in map(json.loads, log.splitlines()):
            if "started" in entry:
                self.started.append(name_of(entry["started"]))
                continue
            name = name_of(entry["nodeid"])
            tries[name] = [] if entry["outcome"] == "rerun" else [*tries[name], entry]
            if entry["wide"]:
                self.wide_errors[name] = self._outcome(entry)
        for name, entries in tries.items():
            # A wider fixture's error is no part of the test's own outcome, unless it shares the report.
            own = [self._outcome(entry) for entry in entries if not entry["wide"]]
            self.outcomes[name] = worst("not-run", *own)

    @staticmethod
    def _outcome(entry):
        if entry["outcome"] == "failed":
            return "error" if entry["when"] in ("setup", "teardown") else "failed"
        if (
            entry["subtest"]
            or entry["outcome"] == "rerun"
            or (entry["when"] != "call" and entry["outcome"] == "passed")
        ):
            return "not-run"
        return {"skipped": "xfailed", "passed": "xpassed"}[entry["outcome"]] if entry["xfail"] else entry["outcome"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
def test_every_account_agrees_with_the_known_outcomes(project, way, seed, capsys):
    places, size = WAYS[way]
    green = way == "all green"
    crash = not green and (way == "plain" if seed == 0 else seed % 3 == 0)
    tests = suites.plan(
        seed, places, size=size if seed == 0 else 3 * size, crash=crash, own_processes=way != "torchrun"
    )
    if green:
        tests = [test for test in tests if test.kind.outcome in RAN_WELL and not test.name.endswith("_teardown")]
    suites.write(project, tests)
    options = [
        "--hw-report=out/run.json",
        *(["--hw-simulate=sim:2"] if any(t.backend == "sim" for t in tests) else []),
    ]
    if way == "torchrun":
        run = torchrun(project, lambda node: project.pytest_command(*options))[0]
    else:
        run = project.pytest(*options, *(["-n2"] if way == "xdist" else []))
    assert project.survivors() == []
    view = PytestsView(project.read("pytest.log"))
    died = crash and way != "xdist"

    known = {test.name: test.kind.outcome if test.name in view.started else "not-run" for test in tests}
    assert len(set(view.started)) == len(tests) or (died and view.started[-1].endswith("_crashes")), run
    if crash and not died:  # xdist fails the test that its worker died in
        known |= {name: "failed" for name in known if name.endswith("_crashes")}
    check_pytest(view, known, died, run)
    if not crash and any(name.endswith(("class_teardown", "module_teardown", "session_teardown")) for name in known):
        assert view.wide_errors, run
    known |= {name: worst(known[name], outcome) for name, outcome in view.wide_errors.items()}

    report = project.read_json("out/run.json")
    validate(report, "run")
    assert {name_of(result["nodeid"]): result["outcome"] for result in report["results"]} == known, run
    assert {name_of(each["nodeid"]): each["backend"] for each in report["results"]} == {
        t.name: t.backend for t in tests
    }
    assert report["complete"] == (not crash)
    kills = [each for each in report["results"] if "_kills" in each["nodeid"] and each["outcome"] != "not-run"]
    assert way != "device" or all(each.get("context_lost") for each in kills), run
    assert run.status != 0 if died else run.status == (0 if green else 1), run
    if not died:
        check_table(run, tests, known)
    check_merge(project, known, report["evidence"])
    capsys.readouterr()


@pytest.mark.parametrize("seed", SEEDS)
def test_cards_that_die_between_two_runs_with_one_cache_give_only_errors(project, machine, seed, capsys):
    gpus, dead, tests = nvidia.pcie(2), machine.folder / "dead", suites.plan_for_dying_cards(seed)
    suites.write(project.on(machine.nvml(gpus).cuda(gpus, dead_if=str(dead))), tests)
    for is_dead in (False, True):
        known = {test.name: "error" if is_dead and test.backend else test.kind.outcome for test in tests}
        run = project.pytest("--hw-report=out/run.json", *["-n2"] * (seed % 2))
        check_pytest(PytestsView(project.read("pytest.log")), known, False, run)
        report = project.read_json("out/run.json")
        assert {name_of(result["nodeid"]): result["outcome"] for result in report["results"]} == known, run
        assert run.status == 1
        assert project.survivors() == []
        check_table(run, tests, known)
        check_merge(project, known, "real")
        (project.folder / "pytest.log").unlink()
        dead.touch()
    capsys.readouterr()


WITH_CHILDREN = """
import contextlib, multiprocessing, os, shlex, subprocess, sys, unittest
from unittest import mock
import pytest, torch

# This limit takes no torch, so that the children start quickly.
LIMIT = [sys.executable, "-c", "from pytest_hwmatrix._simulate.limits import lacking; lacking('a nap')()"]
FORK = multiprocessing.get_context("fork")

def python(code):
    return [sys.executable, "-c", code]

def meet_a_limit(*arguments):
    torch.accelerator.get_device_capability()

def forked(target, *arguments):
    process = FORK.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process
"""
#: Each meets a limit and goes on, with the name `child` bound to what it was told.
CHILDREN = {
    "run": "child = subprocess.run(LIMIT, capture_output=True, text=True)",
    "caught": "with pytest.raises(subprocess.CalledProcessError) as caught: subprocess.check_call(LIMIT)\n"
    "child = caught.value",
    "shell": "child = os.system(shlex.join(LIMIT))",
    "grandchild": "child = subprocess.run(python(f'import subprocess; subprocess.check_call({LIMIT})'))",
    "fork": "child = forked(meet_a_limit)",
    "spawn": "with pytest.raises(torch.multiprocessing.ProcessRaisedException) as caught:\n"
    "    torch.multiprocessing.start_processes(meet_a_limit, start_method='fork')\n"
    "child = caught.value",
    "pool": "with FORK.Pool(1) as pool, pytest.raises(NotImplementedError) as caught: pool.apply(meet_a_limit)\n"
    "child = caught.value",
}
#: None of these follows from that limit, whatever it looks like.
OWN_FAILURES = {
    "plain": "assert 1 + 1 == 3",
    "says_call": "assert mock.call(3) == mock.call(4)",
    "says_wait": "assert mock.Mock().wait() == 'system(' and child.returncode",
    "quotes": "raise RuntimeError(f'the result is wrong, and the child said {child}')",
    "status": "assert subprocess.call(['false']) == 0",
    "exitcode": "assert forked(os._exit, 1).exitcode == 0",
    "checked": "subprocess.run(['false'], check=True)",
    "shell": "subprocess.run(shlex.join(LIMIT) + '; false', shell=True, check=True)",
    "launcher": "subprocess.check_call(python(f'import subprocess; subprocess.call({LIMIT}); 1 / 0'))",
    "spawn": "torch.multiprocessing.start_processes(lambda rank: 1 / 0, start_method='fork')",
    "handler": "try: subprocess.check_call(LIMIT)\nexcept subprocess.CalledProcessError: assert 1 + 1 == 3",
    "no_error": "try: meet_a_limit()\nexcept NotImplementedError:\n    with pytest.raises(KeyError): pass",
    "finally": "try: 1 / 0\nfinally: meet_a_limit()",
    "own_cause": "error = KeyError(child)\nraise error from error",
}


@linux_only
@pytest.mark.parametrize("seed", SEEDS)
def test_a_test_that_fails_for_its_own_reason_is_never_skipped(project, seed):
    draw = random.Random(seed)
    tests = []
    for child, failure in itertools.product(CHILDREN, OWN_FAILURES):
        kind = suites.Kind("failed", f"{CHILDREN[child]}\n{OWN_FAILURES[failure]}")
        (place,) = draw.choices(["plain", "device", "isolated"], weights=[15, 15, 1])
        tests.append(suites.Planned(f"test_{child}_then_{failure}", kind, place, 0))
    # These show that each child does meet a limit.
    for child, body in CHILDREN.items():
        tests.append(suites.Planned(f"test_{child}_alone", suites.Kind("skipped", body), "plain", 0))
    draw.shuffle(tests)
    project.write("test_it.py", "\n\n".join([WITH_CHILDREN, *(test.source() for test in tests)]))
    run = project.pytest("--hw-simulate=sim:2", "--hw-report=run.json")
    known = {test.name: test.kind.outcome for test in tests}
    assert {name.partition("[")[0]: outcome for name, outcome in run.outcomes.items()} == known, run
    results = project.read_json("run.json")["results"]
    assert {name_of(result["nodeid"]): result["outcome"] for result in results} == known
    assert [name for name, case in run.cases.items() if "_then_" in name and "check=True" not in case.text] == []


def check_pytest(view, known, died, run):
    expected = {name: outcome for name, outcome in known.items() if outcome != "not-run"}
    # pytest calls it a pass if every subtest was skipped; we don't count it as run.
    expected |= {name: "passed" for name in expected if name.endswith("subtests_skip")}
    found = dict(view.outcomes)
    for name in view.wide_errors:
        if expected[name] == "error" and found[name] != "error":  # its own teardown error is in the same report
            found[name] = "error"
    if died:
        del expected[view.started[-1]]
        found.pop(view.started[-1], None)
    assert found == expected, run


def check_table(run, tests, known):
    for backend in {test.backend for test in tests} - {None}:
        counts = collections.Counter(known[test.name] for test in tests if test.backend == backend)
        simulated = "(simulated)" in run.stdout
        row = run.row(f"{backend} (simulated)" if simulated else backend)
        assert [*row, 0][: len(COLUMNS)] == [counts[column] for column in COLUMNS], run


def check_merge(project, known, evidence):
    out = project.folder / "fleet.json"
    assert main(["merge", str(project.folder / "out"), "--strict", f"--out={out}"]) == int(
        not set(known.values()) <= set(RAN_WELL)
    )
    fleet = json.loads(out.read_text())
    assert {name_of(test): next(filter(None, row))["outcome"] for test, row in fleet["matrix"].items()} == known
    assert {name_of(each["test"]) for each in fleet["failures"]} == {
        name for name, outcome in known.items() if outcome in ("failed", "error")
    }
    ran = ("passed", "failed", "xfailed", "xpassed") if evidence == "real" else ()
    assert {name_of(each["test"]) for each in fleet["never_ran"]} == {name for name in known if known[name] not in ran}
