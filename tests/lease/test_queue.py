"""Leases between real processes."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import finish, linux_only, posix_only, wait_until
from pytest_hwmatrix._lease import Claim, LeaseTimeoutError, Queue

HOLDER = """
import os, sys, time
from pathlib import Path
import psutil
from pytest_hwmatrix._lease import Claim
from pytest_hwmatrix._lease import Queue

folder, user, role = sys.argv[1:]
if role == "stranger":
    psutil.Process.parents = lambda _: []  # as if the test had not started it
if user:
    Queue(Path("own")).acquire(Claim(cards=(), exclusive=True), 1)  # imports what the other user may not read
    os.setuid(int(user))
    os.umask(0o077)
queue = Queue(Path(folder))
queue.acquire(Claim(cards=("a", "b"), exclusive=True, holder="the other run"), 60)
print("held", flush=True)
input()
"""
SHARED = Claim(cards=("a",), exclusive=False)


@pytest.fixture
def folder():
    """Not under tmp_path, which a second user can't enter."""
    parent = Path(tempfile.mkdtemp())
    parent.chmod(0o755)
    yield parent / "locks"
    shutil.rmtree(parent)


@pytest.fixture
def queue(folder):
    queue = Queue(folder)
    yield queue
    queue.close()


@pytest.mark.parametrize(
    "user",
    ["", pytest.param("65534", marks=pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="needs root"))],
    ids=["same user", "second user"],
)
def test_a_lease_holds_until_its_holder_is_killed(project, folder, queue, user):
    queue.acquire(SHARED, 1)
    holder = project.start("-c", HOLDER, folder, user, "stranger")
    wait_until(lambda: len(list(folder.glob("*.claim"))) == 2)
    queue.release()
    assert holder.stdout.readline() == "held\n"
    notices = []
    with pytest.raises(LeaseTimeoutError, match="the other run on a, b"):
        queue.acquire(SHARED, 0.4, notices.append)
    assert notices == ["the other run on a, b"]
    queue.acquire(Claim(cards=("c",), exclusive=True), 1)
    holder.kill()
    finish(holder)
    queue.acquire(SHARED, 5)
    assert len(list(folder.glob("*.claim"))) == len(list(folder.glob("*.owner"))) == 1


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="needs root")
def test_users_who_do_not_own_the_folder_take_turns(project, folder):
    folder.mkdir()
    folder.chmod(0o1777)
    for user in ("65533", "65534"):
        assert project.python("-c", HOLDER, folder, user, "stranger", stdin="\n").stdout == "held\n"


def test_a_waiting_exclusive_claim_is_not_overtaken(project, folder, queue):
    queue.acquire(SHARED, 1)
    assert not queue.is_contended()
    waiter = project.start("-c", HOLDER, folder, "", "stranger")
    wait_until(queue.is_contended)
    latecomer = Queue(folder)
    with pytest.raises(LeaseTimeoutError):
        latecomer.acquire(SHARED, 0.2)
    latecomer.close()
    queue.release()
    assert finish(waiter, "\n").stdout == "held\n"


def test_a_pytest_that_a_test_starts_borrows_its_cards(project, folder, queue):
    queue.acquire(SHARED, 1)
    assert project.python("-c", HOLDER, folder, "", "child", stdin="\n").stdout == "held\n"


def test_it_does_not_wait_for_a_run_that_waits_for_the_lender(project, folder):
    lending = HOLDER + "import subprocess; subprocess.run([sys.executable, 'waiter.py', folder])"
    lender = project.write("waiter.py", WAITER).start("-c", lending, folder, "", "")
    assert lender.stdout.readline() == "held\n"
    other = project.start("-c", HOLDER, folder, "", "")
    wait_until(lambda: sum(claim.stat().st_size > 0 for claim in folder.glob("*.claim")) == 2)
    borrowers_answer = finish(lender, "\n").stdout.splitlines()[-1]
    assert finish(other, "\n").stdout == "held\n"
    assert borrowers_answer == "held"


@posix_only
def test_it_borrows_them_through_a_shell_and_without_any_variable(folder, queue):
    queue.acquire(SHARED, 1)
    command = ["/bin/sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", HOLDER, folder, "", "child"]
    child = subprocess.run(command, env={}, input="\n", capture_output=True, text=True, timeout=120, check=False)
    assert child.stdout == "held\n", child.stderr


WAITER = """
import os, sys
from pathlib import Path
from pytest_hwmatrix._lease import Claim, LeaseTimeoutError, Queue

print("parent", os.getppid())
try:
    Queue(Path(sys.argv[1])).acquire(Claim(cards=("a",), exclusive=True), 0.2)
except LeaseTimeoutError as holders:
    print("behind", holders)
else:
    print("held")
"""


@linux_only
def test_a_holder_in_another_container_is_no_ancestor(folder):
    """Each container's first process has the id 1: the holder in one, and the waiter's shell in the other."""
    container = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("needs the right to make a namespace")
    holding = [*container, sys.executable, "-c", HOLDER, folder, "", ""]
    waiting = [*container, "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", WAITER, folder]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "held\n"
        [claim] = folder.glob("*.claim")
        waiter = subprocess.run(waiting, capture_output=True, text=True, timeout=120, check=True)
        finish(holder, "\n")
    assert claim.name.startswith("1-1x")
    assert waiter.stdout.splitlines() == ["parent 1", "behind the other run on a, b"]


@posix_only
def test_the_folder_is_safe_to_share(folder, queue, tmp_path):
    assert stat.S_IMODE(folder.stat().st_mode) == 0o1777
    precious = tmp_path / "precious"
    precious.write_text("keep")
    (folder / "1-1x000000000000.claim").symlink_to(precious)
    os.mkfifo(folder / "2-1x000000000001.claim")
    (folder / "3-1x000000000002.claim").write_text('{"cards": ["a"], "exclusive": true}')
    (folder / "1x000000000002.owner").symlink_to(precious)
    queue.acquire(SHARED, 1)
    (folder / "queue.lock").unlink()
    (folder / "queue.lock").symlink_to(precious)
    with pytest.raises(OSError, match="symbolic links"):
        queue.acquire(SHARED, 1)
    assert precious.read_text() == "keep"


def test_a_kept_lease_outlasts_later_claims_and_never_waits_for_those_who_wait_for_it(project, folder, queue):
    queue.acquire(Claim(cards=("a",), exclusive=True), 1)
    queue.keep()
    other = project.start("-c", HOLDER, folder, "", "stranger")
    wait_until(lambda: len(list(folder.glob("*.claim"))) == 2)
    for cards in (("c",), ("a",), ("a", "b")):
        queue.acquire(Claim(cards=cards, exclusive=True), 1)
        queue.release()
        assert len(list(folder.glob("*.claim"))) == 2
    queue.close()
    assert finish(other, "\n").stdout == "held\n"


@posix_only
def test_a_kept_lease_lasts_through_the_interpreters_shutdown(project, folder, queue):
    """An exclusive card is free only once its process has gone, which is long after pytest's own end."""
    project.with_new_interpreters()
    holder = HOLDER.partition('print("held"')[0] + (
        "queue.keep(); queue.leave()\n"
        "class Context:\n"
        "    def __del__(self, read=os.read, write=os.write): write(1, b'ending\\n'); read(0, 1)\n"
        "del queue; sys.context = Context()"
    )
    other = project.start("-c", holder, folder, "", "")
    assert other.stdout.readline() == "ending\n"
    with pytest.raises(LeaseTimeoutError, match="the other run"):
        queue.acquire(SHARED, 0.1)
    assert finish(other, "\n").status == 0
    queue.acquire(SHARED, 5)
