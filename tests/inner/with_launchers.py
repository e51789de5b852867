"""Run by `test_rules`, on two simulated cards: how a child's end reaches its test. Each name ends in its outcome."""

import concurrent.futures
import contextlib
import ctypes
import multiprocessing
import os
import resource
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch

#: A limit that takes no torch, so that most children start quickly.
LIMIT = "import ctypes; ctypes.CDLL('libcudart.so.99')"
BAD_LABEL = "import torch; loss = torch.nn.functional.cross_entropy(torch.ones(1, 2).cuda(), torch.tensor([7]).cuda())"
#: The variable decides how it ends.
EITHER = [sys.executable, "-c", f"import os; os.environ.get('OWN') and exit(1); {LIMIT}"]
FORK = multiprocessing.get_context("fork")


def python(code):
    return [sys.executable, "-c", code]


@pytest.mark.parametrize("launch", [subprocess.check_call, subprocess.check_output])
def test_checked_child_skipped(launch):
    launch(python(LIMIT))


def test_status_is_checked_later_skipped():
    subprocess.run(python(LIMIT)).check_returncode()


def test_status_is_only_compared_failed():
    assert subprocess.run(python(LIMIT)).returncode == 0


def test_limit_is_ignored_skipped():
    subprocess.run(python(LIMIT))


@pytest.mark.requires_backend("cpu")
def test_child_of_a_cpu_test_lacks_the_runtime_failed():
    subprocess.run(python(LIMIT), check=True)


@pytest.mark.requires_backend("cpu")
def test_ignored_child_of_a_cpu_test_lacks_the_runtime_passed():
    subprocess.run(python(LIMIT))


def test_same_command_fails_and_then_meets_a_limit_skipped():
    subprocess.run(EITHER, env={"OWN": "1"})
    subprocess.run(EITHER, check=True)


def test_same_command_meets_a_limit_and_then_fails_failed():
    subprocess.run(EITHER)
    subprocess.run(EITHER, env={"OWN": "1"}, check=True)


def test_same_command_is_checked_after_another_has_met_a_limit_failed():
    own = subprocess.run(EITHER, env={"OWN": "1"})
    subprocess.run(EITHER)
    own.check_returncode()


@pytest.mark.parametrize("script", ["{}", "cd . && {} && true"])
def test_shell_stops_at_the_limit_skipped(script):
    subprocess.run(script.format(shlex.join(python(LIMIT))), shell=True, check=True)


def test_shell_goes_on_and_fails_failed():
    subprocess.run(f"{shlex.join(python(LIMIT))}; false", shell=True, check=True)


def test_child_replaces_the_excepthook_skipped():
    subprocess.run(python(f"import sys; sys.excepthook = print; {LIMIT}"), check=True)


def test_child_logs_a_limit_and_exits_for_its_own_reason_failed():
    code = f"import sys\ntry: {LIMIT}\nexcept OSError: sys.excepthook(*sys.exc_info())\nsys.exit(1)"
    subprocess.run(python(code), check=True)


def test_child_dies_in_a_removed_folder_passed(tmp_path):
    run = subprocess.run(python("import os; os.rmdir(os.getcwd()); 1 / 0"), cwd=tmp_path, capture_output=True)
    assert run.stderr.count(b"Traceback") == 1


def test_child_dies_of_its_own_cause_failed():
    subprocess.run(python("error = KeyError('again'); raise error from error"), check=True)


def test_many_children_with_pipes_passed():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))  # the default on macOS
    try:
        for _ in range(300):
            child = subprocess.Popen(["echo", "x"], stdout=subprocess.PIPE)
            child.stdout.read()
            child.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def limit_on_rank_1(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    if rank:
        ctypes.CDLL("libcudart.so.99")
    torch.distributed.barrier()


def test_spawn_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(limit_on_rank_1, [tmp_path / "store"], 2, start_method="fork")


def exit_while_handling_a_limit(rank):
    try:
        ctypes.CDLL("libcudart.so.99")
    except OSError:
        sys.exit(3)


def test_spawned_child_exits_for_its_own_reason_failed():
    torch.multiprocessing.start_processes(exit_while_handling_a_limit, start_method="fork")


def test_child_of_a_pools_worker_skipped():
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
        pool.submit(subprocess.check_call, python(LIMIT)).result()


def test_accelerate_launch_skipped(tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "train.py").write_text(LIMIT)
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", str(tmp_path / "train.py")]
    subprocess.run(f"cd . && {shlex.join(command)}", shell=True, check=True)


@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        yield workers


def meet_a_limit():
    torch.ones(2, device="cuda").to_sparse()


def catch_a_limit():
    with contextlib.suppress(RuntimeError):
        meet_a_limit()


def catch_a_race():
    with torch.cuda.stream(torch.cuda.Stream()):
        made_aside = torch.ones(2, device="cuda")
    with contextlib.suppress(RuntimeError):
        made_aside + 1


def test_limit_in_a_pool_skipped(pool):
    pool.apply(meet_a_limit)


def test_caught_limit_in_a_pool_skipped(pool):
    pool.apply(catch_a_limit)


def test_caught_race_in_a_pool_failed(pool):
    pool.apply(catch_a_race)


def test_pool_is_innocent_afterwards_passed(pool):
    assert pool.apply(abs, [-1]) == 1


def test_bad_label_in_a_child_that_never_waits_failed():
    subprocess.run(python(f"{BAD_LABEL}; import os; os._exit(0)"), check=True)


def test_bad_label_in_a_child_that_is_expected_to_die_of_it_passed():
    run = subprocess.run(python(f"{BAD_LABEL}; loss.item()"), capture_output=True)
    assert b"device-side assert triggered" in run.stderr


def test_child_meets_a_limit_on_its_way_out_failed():
    subprocess.run(python(f"try: assert 1 + 1 == 3\nfinally: {LIMIT}"), check=True)


@pytest.fixture(scope="module")
def trained():
    subprocess.run(python(LIMIT), check=True)


@pytest.mark.parametrize("turn", [1, 2])
def test_child_of_a_shared_fixture_skipped(trained, turn):
    pytest.fail("its fixture has raised")


def test_os_functions_can_be_sent_to_a_pool_passed(pool):
    assert pool.map(os.system, ["true"]) == [0]


def test_os_functions_bind_no_self_passed():
    class Runner:
        execute = os.system
        spawn = os.posix_spawnp

    assert Runner().execute("true") == 0
    assert os.waitpid(Runner().spawn("true", ["true"], os.environ), 0)[1] == 0


class Supervisor(FORK.Process):
    def work(self):
        pass

    def run(self):
        worker = multiprocessing.get_context("spawn").Process(target=self.work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)


def test_process_starts_its_own_method_passed():
    supervisor = Supervisor()
    supervisor.start()
    supervisor.join()
    assert supervisor.exitcode == 0


@pytest.mark.parametrize("name", ["signal", "json"])
def test_script_gets_its_own_sibling_passed(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("RATE = 16000")
    (tmp_path / "main.py").write_text(f"from {name} import RATE")
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True)


def test_script_with_siblings_dies_of_a_limit_skipped(tmp_path):
    for name in ("platform", "queue", "dataclasses", "signal"):
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "main.py").write_text(f"import dataclasses, signal; {LIMIT}")
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True)


def test_environment_is_replaced_by_a_mock_passed():
    with mock.patch("os.environ", {"WORKERS": 1}):
        subprocess.run(["/bin/sh", "-c", 'test -z "$WORKERS"'], check=True)


def test_fork_while_open_is_mocked_passed(capfd, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)  # pytest's would keep the error to itself
    with mock.patch("builtins.open", mock.mock_open()):
        child = FORK.Process(target=int)
        child.start()
        child.join()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "name", ["subprocess.CalledProcessError", "torch.multiprocessing.spawn.ProcessRaisedException"]
)
def test_launchers_exception_is_mocked_failed(monkeypatch, name):
    module, _, attribute = name.rpartition(".")
    monkeypatch.setattr(sys.modules[module], attribute, mock.Mock())
    assert 1 + 1 == 3
