import pytest

from harness import needs, variations

pytestmark = needs("torch")


@needs("pytest_cov", "xdist", "pytest_randomly")
@pytest.mark.parametrize("options", [[], *variations(["-n2"])], ids=["alone", "xdist"])
def test_lines_that_only_one_rank_runs_count(project, options):
    project.write("library.py", "def only_rank_one():\n    return 1\n\ndef never():\n    return 2\n").write(
        "test_it.py",
        """
        import os, pytest, library, torch.distributed as dist
        @pytest.mark.hw_distributed(2)
        @pytest.mark.parametrize("n", range(3))
        def test_it(hw_rank, n, pytestconfig, worker_id):
            assert worker_id == os.environ.get("PYTEST_XDIST_WORKER", "master")
            seeds = [None, None]
            dist.all_gather_object(seeds, pytestconfig.getoption("randomly_seed"))
            assert seeds[0] == seeds[1]
            if hw_rank.rank == 1:
                library.only_rank_one()
        """,
    )
    run = project.with_plugin("pytest_cov").pytest(
        "--cov=library", "--cov-branch", "--cov-report=json", "-W", "error", *options, shuffle=True
    )
    assert list(run.outcomes.values()) == ["passed"] * 3, run
    assert project.read_json("coverage.json")["files"]["library.py"]["missing_lines"] == [5]


@needs("pytest_timeout", "pytest_rerunfailures")
def test_timeouts_and_reruns(project):
    project.write(
        "test_it.py",
        """
        import os, time, pytest
        pytestmark = pytest.mark.hw_distributed(2)
        @pytest.mark.timeout(1)
        def test_slow(hw_rank):
            time.sleep(600 * hw_rank.rank)
        @pytest.mark.flaky(reruns=1)
        def test_flaky(hw_rank):
            if hw_rank.rank and not os.path.exists("tried"):
                open("tried", "w").close()
                assert False
        """,
    )
    run = project.pytest("--timeout=60", "--timeout-method=thread")
    assert "rank 1 timed out after 1 s" in run.cases["test_slow[cpu]"].message, run
    assert "1 failed, 1 passed, 1 rerun" in run.stdout
    assert run.row("cpu") == [1, 1, 0, 0, 0]


@needs("accelerate")
def test_accelerate_in_a_plain_test_and_in_ranks(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState, PartialState

        def check(accelerator, device, processes):
            assert (accelerator.device, accelerator.num_processes) == (torch.device(device), processes)
            model = accelerator.prepare(torch.nn.Linear(2, 1))
            accelerator.backward(model(torch.ones(2, device=device)).sum())
            assert len(accelerator.gather(torch.ones(1, device=device))) == processes

        def test_plain(hw_accelerate, hw_device):
            check(hw_accelerate, hw_device, 1)

        def test_reset():
            assert not AcceleratorState._shared_state and not PartialState._shared_state

        @pytest.mark.hw_distributed(2)
        @pytest.mark.parametrize("n", range(2))
        def test_ranks(hw_accelerate, hw_rank, n):
            check(hw_accelerate, hw_rank.device, 2)

        @pytest.mark.hw_distributed(2)
        @pytest.mark.requires_backend("cpu")
        @pytest.mark.parametrize("precision", ["bf16", "no"])
        def test_its_own_accelerator(hw_rank, precision):
            check(Accelerator(mixed_precision=precision), hw_rank.device, 2)
        """,
    )
    run = project.pytest("--hw-simulate=sim:2", "--hw-each-device", "-o", "hw_preload=accelerate", LOCAL_RANK="0")
    assert list(run.outcomes.values()) == ["passed"] * 10, run


def test_without_pytests_own_optional_plugins(project):
    project.write("test_it.py", "import pytest\n@pytest.mark.hw_distributed(2)\ndef test_it(hw_rank): ...")
    blocked = [f"-pno:{name}" for name in ("terminal", "cacheprovider", "tmpdir", "capture")]
    assert project.python(*project.pytest_command(*blocked, "--hw-report=run.json")).status == 0
    assert [result["outcome"] for result in project.read_json("run.json")["results"]] == ["passed"]
