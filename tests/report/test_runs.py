"""The report of one run, the contract, and plans."""

import json
import signal

import pytest

from harness import finish, needs, posix_only, validate, wait_until
from standins import nvidia

SUITE = """
import unittest, pytest

@pytest.mark.parametrize("n", [3])
def test_matrix(hw_device, n): ...
@pytest.mark.requires_backend("npu")
def test_npu(hw_device): ...
@pytest.mark.min_gpus(2)
def test_two(hw_devices): ...
def test_deselected(hw_device): ...
@pytest.mark.skipif(True, reason="old skipif")
def test_skipif(): ...
def test_in_body(hw_device): pytest.skip("in the body")
def test_fails(): assert "secret-local" == 0
@pytest.mark.xfail
def test_xfails(): assert False
@pytest.mark.xfail
def test_xpasses(): ...
@pytest.mark.xfail(run=False)
def test_never_started(): ...
@pytest.fixture
def bad():
    yield
    raise OSError("teardown")
def test_teardown(bad): ...

class Old(unittest.TestCase):
    @unittest.skip("old unittest")
    def test_skip(self): ...
    def test_subtests(self):
        for n in range(3):
            with self.subTest(n=n):
                self.assertNotEqual(n, 1)
"""
RESULTS = {
    "test_matrix[cpu-3]": ("test_matrix[3]", "cpu", "passed", None),
    "test_npu[npu]": ("test_npu", "npu", "skipped", "absent"),
    "test_two[accelerator]": ("test_two", None, "skipped", "absent"),
    "test_deselected[cpu]": ("test_deselected", "cpu", "deselected", None),
    "test_skipif": ("test_skipif", None, "skipped", "other"),
    "test_in_body[cpu]": ("test_in_body", "cpu", "skipped", "other"),
    "test_fails": ("test_fails", None, "failed", None),
    "test_xfails": ("test_xfails", None, "xfailed", None),
    "test_xpasses": ("test_xpasses", None, "xpassed", None),
    "test_never_started": ("test_never_started", None, "skipped", "other"),
    "test_teardown": ("test_teardown", None, "error", None),
    "Old::test_skip": ("Old::test_skip", None, "skipped", "other"),
    "Old::test_subtests": ("Old::test_subtests", None, "failed", None),
    "test_gone.py": ("test_gone.py", None, "skipped", "other"),
}


def results(report):
    rows = [
        [result[key] for key in ("nodeid", "test", "backend", "outcome", "category")] for result in report["results"]
    ]
    found = {row[0].removeprefix("test_it.py::"): (row[1].removeprefix("test_it.py::"), *row[2:]) for row in rows}
    assert len(found) == len(rows)
    return found


def outcomes(report):
    return {name: row[2] for name, row in results(report).items()}


@pytest.mark.parametrize("options", [[], pytest.param(["-n2"], marks=needs("xdist"))], ids=["alone", "xdist"])
def test_it_covers_every_test(project, options):
    project.write("test_it.py", SUITE).write("test_gone.py", "import pytest\npytest.importorskip('not_there')")
    reports = [f"--hw-report=out/run.{kind}" for kind in ("json", "md", "html")]
    run = project.pytest(
        *reports, "-k", "not deselected", *options, HWMATRIX_RUNNER="a|<b>", API_TOKEN="hush", NCCL_P2P_DISABLE="1"
    )
    report = project.read_json("out/run.json")
    validate(report, "run")
    assert results(report) == RESULTS, run
    assert report["runner"] == "a|<b>"
    assert report["complete"] is True
    assert report["evidence"] == "real"
    assert report["collective_settings"] == {"NCCL_P2P_DISABLE": "1"}
    assert "hush" not in json.dumps(report)
    assert run.cases["test_skipif"].properties == {"hw_skip_category": "other"}
    assert project.read("out/run.md").startswith("## hwmatrix: a\\|&lt;b&gt;\n")
    assert "| npu | 0 | 0 | 0 | 1 | 0 |" in project.read("out/run.md")
    assert sorted(path.name for path in (project.folder / "out").iterdir()) == ["run.html", "run.json", "run.md"]


def test_collect_only_lists_every_test(project):
    project.write("test_it.py", SUITE).pytest("--collect-only", "--hw-report=run.json")
    report = project.read_json("run.json")
    assert report["complete"] is True
    assert len(report["results"]) == 13
    assert set(outcomes(report).values()) == {"not-run"}


@needs("pytest_rerunfailures")
def test_reruns_count_once(project):
    project.write("test_it.py", "tries = []\ndef test_it(hw_device):\n    tries.append(1)\n    assert len(tries) == 3")
    project.pytest("--reruns=2", "--hw-report=run.json")
    assert outcomes(project.read_json("run.json")) == {"test_it[cpu]": "passed"}


@pytest.mark.parametrize(
    ("body", "options", "reason", "expected"),
    [
        ("assert False", ["-x"], "stopping after 1 failures", ["failed", "not-run"]),
        ("import pytest; pytest.exit('enough', 0)", [], "enough", ["not-run", "not-run"]),
        pytest.param("import os; os._exit(1)", ["-n1"], "worker crashed", ["failed", "passed"], marks=needs("xdist")),
        ("syntax error", [], "test_it.py could not be collected", ["error"]),
    ],
    ids=["-x", "exit", "crashed worker", "collection error"],
)
def test_a_run_that_is_cut_short_says_so(project, body, options, reason, expected):
    project.write("test_it.py", f"def test_a(hw_device): {body}\ndef test_b(hw_device): ...").pytest(
        "--hw-report=run.json", *options
    )
    report = project.read_json("run.json")
    assert report["complete"] is False
    assert list(outcomes(report).values()) == expected
    assert reason in report["incomplete_reason"]
    assert report["results"][0]["backend"] == (None if expected == ["error"] else "cpu")


@posix_only
def test_ctrl_c_still_gives_a_report(project):
    project.write(
        "test_it.py", "import time\ndef test_a(): ...\ndef test_b(): open('started', 'w').close(); time.sleep(600)"
    )
    process = project.start(*project.pytest_command("--hw-report=run.json"))
    wait_until((project.folder / "started").exists)
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 2
    report = project.read_json("run.json")
    assert report["complete"] is False
    assert outcomes(report) == {"test_a": "passed", "test_b": "not-run"}


@needs("torch")
@pytest.mark.parametrize("options", [[], pytest.param(["-n2"], marks=needs("xdist"))], ids=["alone", "xdist"])
def test_a_gpu_runner_with_a_cpu_wheel_fails_its_contract(project, machine, options):
    project.on(machine.nvml(nvidia.pcie(2))).write("test_it.py", "def test_it(hw_device): open('ran', 'w')")
    run = project.pytest("--hw-expect=cuda>=2", "--hw-report=run.json", *options, CI="true")
    assert run.status == 1, run
    assert not (project.folder / "ran").exists(), run
    assert (
        "promised cuda>=2; found 0 usable cuda devices. "
        "Likely cause: 2 NVIDIA GPUs are present, but this torch is a CPU build" in run.stdout
    )
    report = project.read_json("run.json")
    assert report["complete"] is False
    assert outcomes(report) == {"test_it[cpu]": "not-run", "test_it[cuda]": "not-run"}
    assert len(report["contract"]["breaches"]) == 1


@needs("torch")
def test_a_contract_is_checked_on_a_fresh_probe_and_needs_a_test_to_run(project, machine):
    project.on(machine.vendor("npu")).write("test_it.py", "def test_it(hw_device): ...")
    assert project.pytest("--hw-expect=npu==2,memory>=60GB,smoke").status == 0
    (cached,) = (machine.folder / "cache").glob("*.json")
    cached.write_text(cached.read_text().replace("Ascend910B2", "stale"))
    run = project.pytest("--hw-expect=npu", "--hw-smoke", "--hw-backends=npu", "-k", "nothing")
    assert run.status == 1
    assert "found that no test ran on npu" in run.stdout
    assert "stale" not in run.stdout


PLANNED = """
import pytest
def test_plain(): open("ran", "w")
@pytest.mark.requires_nvlink(4)
def test_four(hw_devices): open("ran", "w")
@pytest.mark.requires_nvlink(8)
def test_eight(hw_devices): ...
"""


@pytest.mark.parametrize("options", [[], pytest.param(["-n2"], marks=needs("xdist"))], ids=["alone", "xdist"])
def test_a_plan_runs_nothing_and_probes_nothing(project, machine, options):
    run = (
        project.on(machine)
        .write("test_it.py", PLANNED)
        .pytest("--hw-plan=dgx1-v100x8", "--hw-report=plan.json", *options)
    )
    plan = project.read_json("plan.json")
    validate(plan, "run")
    assert run.status == 0, run
    assert run.row("cuda") == [1, 0, 1], run
    assert plan["evidence"] == "planned", run
    assert plan["runner"] == "dgx1-v100x8", run
    assert outcomes(plan) == {"test_plain": "would-run", "test_four[cuda]": "would-run", "test_eight[cuda]": "skipped"}
    assert "constructed" in run.stdout
    assert not (project.folder / "ran").exists()
    assert not (machine.folder / "cache").exists()


@needs("torch")
def test_a_plan_from_another_machines_recording_as_powershell_writes_it(new_project, project, machine):
    gpus = nvidia.switched(4)
    recording = new_project().on(machine.nvml(gpus).cuda(gpus)).hwmatrix("show", "--json")
    validate(recording.json, "inventory")
    (project.folder / "box.json").write_text(recording.stdout, encoding="utf-16")
    assert project.write("test_it.py", PLANNED).pytest("--hw-plan=box.json").row("cuda") == [1, 0, 1]


def test_every_shipped_machine_is_labelled_as_constructed(project):
    lines = project.hwmatrix("machines").stdout.splitlines()[2:]
    assert len(lines) == 17
    assert all("constructed" in line for line in lines)


def test_a_crash_leaves_no_older_report_standing(project):
    project.write("test_it.py", "import os\ndef test_it():\n    if 'CRASH' in os.environ: os._exit(0)")
    for variables, complete in (({}, True), ({"CRASH": "1"}, False)):
        project.pytest("--hw-report=run.json", **variables)
        assert project.read_json("run.json")["complete"] == complete


def test_an_xfail_whose_body_never_ran_does_not_meet_a_contract(project):
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.fixture
        def model(hw_device): raise RuntimeError("no driver")
        @pytest.mark.xfail
        def test_it(model): ...
        """,
    )
    run = project.pytest("--hw-expect=cpu")
    assert run.status == 1
    assert "no test ran on cpu" in run.stdout
