"""Nothing outlives pytest, and nothing else is touched."""

import signal
import socket

import pytest

from harness import finish, linux_only, needs, posix_only, variations, wait_until

pytestmark = needs("torch")

HANGS = """
import ctypes, pathlib, subprocess, sys, pytest

@pytest.mark.hw_distributed(world_size=2, timeout={timeout})
def test_it(hw_rank):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    pathlib.Path(f"started-{{hw_rank.rank}}").touch()
    while True:
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
"""


@pytest.mark.parametrize("method", ["auto", *variations("spawn")])
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
@posix_only
def test_nothing_outlives_pytest(project, tmp_path, ending, method):
    project.write("test_it.py", HANGS.format(timeout=600))
    process = project.start(*project.pytest_command(f"--hw-start-method={method}"), TMPDIR=str(tmp_path))
    wait_until(lambda: len(list(project.folder.glob("started-*"))) == 2)
    process.send_signal(getattr(signal, ending))
    assert finish(process).status == {"SIGKILL": -9, "SIGINT": 2}[ending]
    assert project.survivors() == []
    assert list(tmp_path.glob("hwmatrix-*")) == []


@posix_only
def test_a_timeout_ends_a_child_that_left_its_group_and_nobody_else(project, new_project):
    bystander = new_project().start("-c", "print(input())")
    run = project.write("test_it.py", HANGS.format(timeout=2)).pytest()
    assert run.outcomes == {"test_it[cpu]": "failed"}
    assert project.survivors(timeout=0) == []
    assert finish(bystander, "still here").stdout == "still here\n"


def test_two_runs_at_once_with_a_port_that_is_taken(project):
    project.write(
        "test_it.py", "import pytest, torch\n@pytest.mark.hw_distributed(2)\ndef test_it(): torch.distributed.barrier()"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        processes = [project.start(*project.pytest_command(), **variables) for _ in range(2)]
        assert [finish(process).status for process in processes] == [0, 0]


@linux_only
def test_a_library_that_reads_the_start_up_environment_as_go_does_finds_it(project):
    project.with_new_interpreters()
    project.write(
        "test_it.py",
        """
        import ctypes, itertools, pytest
        @pytest.mark.hw_isolated
        def test_it():
            stack = ctypes.POINTER(ctypes.c_size_t).in_dll(ctypes.CDLL(None), "__libc_stack_end")
            entries = itertools.takewhile(bool, (stack[at] for at in itertools.count(stack[0] + 2)))
            assert b"FOR_GO=1" in [ctypes.string_at(entry) for entry in entries]
        """,
    )
    run = project.pytest(FOR_GO="1")
    assert run.outcomes == {"test_it": "passed"}, run
