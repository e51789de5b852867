"""Our side of Windows' Job objects and shared sockets. Only the system's own calls are stand-ins."""

import contextlib
import json
import os
import subprocess
import sys
import types

import psutil
import pytest

from harness import REPOSITORY, linux_only
from pytest_hwmatrix._system import Descendants, start_python

pytestmark = linux_only  # on Windows itself, test_workers.py goes through the real calls
KILL_ON_CLOSE, OTHER_LIMIT = 0x2000, 0x1


class Win32Job:
    """As pywin32's module, with a single job. A query returns a copy, and the list has only living processes."""

    JobObjectBasicProcessIdList, JobObjectExtendedLimitInformation = 3, 9
    JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = KILL_ON_CLOSE

    def __init__(self):
        self.flags, self.members = OTHER_LIMIT, []

    def CreateJobObject(self, attributes, name):
        return object()

    def QueryInformationJobObject(self, job, kind):
        if kind == self.JobObjectBasicProcessIdList:
            return tuple(each.pid for each in self.members if each.status() != psutil.STATUS_ZOMBIE)
        return {"BasicLimitInformation": {"LimitFlags": self.flags}}

    def SetInformationJobObject(self, job, kind, limits):
        self.flags = limits["BasicLimitInformation"]["LimitFlags"]

    def AssignProcessToJobObject(self, job, process):
        self.members.append(process)


@pytest.fixture
def as_windows(monkeypatch):
    @contextlib.contextmanager
    def patched():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            yield patch

    return patched


def test_the_job_ends_its_members_and_nobody_else(project, as_windows):
    job = Win32Job()
    waits = ("-c", "import sys; sys.stdin.read()")
    with project.start(*waits) as member, project.start(*waits) as bystander, as_windows() as patch:
        patch.setitem(sys.modules, "win32job", job)
        patch.setitem(sys.modules, "win32api", types.SimpleNamespace(GetCurrentProcess=psutil.Process))
        descendants = Descendants()
        assert job.flags == KILL_ON_CLOSE | OTHER_LIMIT
        assert [each.pid for each in job.members] == [os.getpid()]
        job.members.append(psutil.Process(member.pid))
        descendants.sweep(worker=0, timeout=30)
        assert member.poll() == -9
        assert bystander.poll() is None


def test_sockets_are_shared_with_the_real_interpreter_and_not_a_venvs_launcher(as_windows):
    code = """
import _socket, json, sys
from pytest_hwmatrix._system import given_socket
sys.platform, _socket.socket = "win32", lambda fileno: fileno.decode()
at_start = open("/proc/self/environ").read().split("\\0")  # Python takes the launcher's name out of os.environ
print(json.dumps([given_socket("7"), given_socket("8"), "__PYVENV_LAUNCHER__=/venv/launcher" in at_start]))
"""
    connections = [types.SimpleNamespace(share=lambda pid, name=name: f"{name}\n{pid}".encode()) for name in "ab"]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    with as_windows() as patch:
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0, raising=False)
        patch.setattr(sys, "_base_executable", sys.executable)
        patch.setattr(sys, "executable", "/venv/launcher")
        process = start_python(["-c", code], connections, environment, stdout=subprocess.PIPE)
    with process:
        assert json.load(process.stdout) == [f"a\n{process.pid}", f"b\n{process.pid}", True]
