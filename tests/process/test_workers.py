"""Workers on a system that lacks what Linux has. Each test takes that away in every process of a small run."""

import os
import textwrap

import psutil

from harness import needs, posix_only
from pytest_hwmatrix._process.child import Child

OWNER = """
import os, time
from pytest_hwmatrix._ranks.stacks import main_thread
from pytest_hwmatrix._process.child import Child, dump_stacks, wait_for_any

child = Child("job:main", None, os.environ, spawn=True)
deadline = time.monotonic() + 60

def wait_for_a_message():
    while not child.poll():
        assert not child.ended and time.monotonic() < deadline, child.new_stderr()
        wait_for_any([child], deadline)

try:
{}
finally:
    child.stop()
"""
NO_DUMP_SIGNAL = "import faulthandler; vars(faulthandler).pop('register', None)"
ONLY_TCP = "import _socket; vars(_socket).pop('socketpair', None)"
# O_BINARY is given the value of a flag that leaves a trace and does no harm.
TEXT_BY_DEFAULT = "import os; os.O_BINARY = os.O_NONBLOCK"


def run(project, system, job, owner):
    project.write("system/sitecustomize.py", system).write("system/job.py", job)
    project.write("owner.py", OWNER.format(textwrap.indent(textwrap.dedent(owner), "    ")))
    result = project.python("owner.py", PYTHONPATH=str(project.folder / "system"))
    assert result.status == 0, result
    return result.stdout.strip()


def test_a_last_message_arrives_although_an_exit_resets_its_socket(project):
    job = """
        import socket, struct, sys
        def main(channel, _):
            linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
            channel.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            channel.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            channel.send(text="x" * 300_000)  # more than the reader's side takes before it reads
            open("sent", "w").close()
    """
    owner = """
        while not os.path.exists("sent") and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        messages = []
        while not child.ended:
            messages += child.poll()
        print([len(message["text"]) for message in messages], child.ending())
    """
    assert run(project, ONLY_TCP, job, owner) == "[300000] exited with status 0"


def test_stacks_come_without_a_signal(project):
    job = """
        import time
        def main(channel, _):
            channel.send()
            time.sleep(600)
    """
    owner = """
        wait_for_a_message()
        time.sleep(0.1)
        print([main_thread(dump_stacks([child])[0])[0][1:] for _ in range(2)])
    """
    assert run(project, NO_DUMP_SIGNAL, job, owner) == "[(5, 'main'), (5, 'main')]"


def test_stacks_come_without_a_signal_while_the_gil_is_held(project):
    job = """
        import ctypes, sys
        def main(channel, _):
            channel.send()
            ctypes.PyDLL("kernel32").Sleep(600_000) if sys.platform == "win32" else ctypes.PyDLL(None).sleep(600)
    """
    owner = """
        wait_for_a_message()
        time.sleep(0.6)
        while not (stacks := dump_stacks([child])[0]) and time.monotonic() < deadline:
            pass
        print(main_thread(stacks)[0][1:])
    """
    assert run(project, NO_DUMP_SIGNAL, job, owner) == "(5, 'main')"


@posix_only
def test_output_files_are_opened_as_binary(project):
    job = """
        import os
        def main(channel, _):
            print(os.get_blocking(1), os.get_blocking(2))
            channel.send()
    """
    assert run(project, TEXT_BY_DEFAULT, job, "wait_for_a_message(); print(child.new_stdout())") == "False False"


def test_output_gains_no_empty_lines(project):
    job = "def main(channel, _): print('one\\ntwo'); channel.send()"
    assert run(project, "", job, "wait_for_a_message(); print(child.new_stdout().splitlines())") == "['one', 'two']"


def test_what_a_worker_has_started_ends_with_it(project):
    job = """
        import subprocess, sys
        def main(channel, _):
            channel.send(pid=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    """
    owner = """
        import psutil
        messages = []
        while not child.ended:
            wait_for_any([child], deadline)
            messages += child.poll()
        print(psutil.wait_procs([each for each in psutil.process_iter() if each.pid == messages[0]["pid"]], 5)[1])
    """
    assert run(project, "", job, owner) == "[]"


def test_a_windows_crash_is_named_by_its_code():
    child = Child("builtins:print", None, os.environ)
    child.stop()
    child.exit_status = 3221225477
    assert child.ending() == "crashed with status 0xC0000005"


@needs("torch")
def test_the_hosts_memory_is_known_without_sysconf(project, machine):
    # psutil's Linux half asks sysconf on import, which its Windows half doesn't.
    (machine.site / "sitecustomize.py").write_text("import os, psutil; vars(os).pop('sysconf', None)")
    run = project.on(machine).hwmatrix("show", "--json")
    assert run.json["backends"]["cpu"]["devices"][0]["memory_bytes"] == psutil.virtual_memory().total
