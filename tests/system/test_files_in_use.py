"""Windows refuses to remove or replace a file that any process has open."""

import os

import pytest

from pytest_hwmatrix._lease import Claim, Queue
from pytest_hwmatrix._model.files import write_atomically
from pytest_hwmatrix._model.secrets import Secrets
from pytest_hwmatrix._report.run import Journal

CARD = Claim(cards=("a",), exclusive=True)


@pytest.fixture
def refuse(monkeypatch):
    """Makes a function of `os` fail as Windows does, that many times."""

    def install(name, times=float("inf")):
        real = getattr(os, name)

        def refusing(*arguments, **options):
            nonlocal times
            times -= 1
            if times >= 0:
                raise PermissionError(13, "The file is being used by another process")
            return real(*arguments, **options)

        monkeypatch.setattr(os, name, refusing)

    return install


@pytest.fixture
def new_queue(tmp_path):
    queues = []
    yield lambda: queues.append(Queue(tmp_path)) or queues[-1]
    for queue in queues:
        queue.close()


def test_a_claim_that_is_being_read_ends_for_those_who_wait_and_those_who_come(new_queue, refuse):
    holder, waiter, latecomer = new_queue(), new_queue(), new_queue()
    holder.acquire(CARD, 1)
    refuse("unlink")
    waiter.acquire(CARD, 0.2, notify=lambda _: holder.release())
    assert waiter.held == CARD
    waiter.release()
    latecomer.acquire(CARD, 0.2)
    assert latecomer.held == CARD


def test_a_claim_that_cannot_be_touched_never_blocks_its_owner_and_goes_later(new_queue, refuse, monkeypatch, tmp_path):
    queue = new_queue()
    queue.acquire(CARD, 1)
    refuse("unlink")
    refuse("truncate")
    queue.acquire(CARD, 0.2)
    assert not queue.is_contended()
    monkeypatch.undo()
    queue.release()
    assert list(tmp_path.glob("*.claim")) == []


def test_a_dead_owners_file_goes_although_we_had_to_open_it(new_queue, monkeypatch, tmp_path):
    real_open, real_close, real_unlink, opened = os.open, os.close, os.unlink, {}

    def open_(path, *arguments, **options):
        descriptor = real_open(path, *arguments, **options)
        opened[descriptor] = os.fspath(path)
        return descriptor

    def close(descriptor):
        opened.pop(descriptor, None)
        real_close(descriptor)

    def unlink(path):
        if os.fspath(path) in opened.values():
            raise PermissionError(13, "The file is being used by another process")
        real_unlink(path)

    dead = tmp_path / "1x000000000000.owner"
    dead.touch()
    with monkeypatch.context() as patch:
        for name, function in (("open", open_), ("close", close), ("unlink", unlink)):
            patch.setattr(os, name, function)
        new_queue()
    assert not dead.exists()


def test_a_file_that_is_being_read_is_replaced_a_moment_later(refuse, tmp_path):
    refuse("replace", times=3)
    write_atomically(tmp_path / "run.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_a_lasting_refusal_is_raised_and_leaves_no_draft(refuse, tmp_path):
    refuse("replace")
    with pytest.raises(PermissionError):
        write_atomically(tmp_path / "run.json", "new")
    assert list(tmp_path.iterdir()) == []


def test_a_journal_that_is_being_read_is_removed_a_moment_later(refuse, tmp_path):
    journal = Journal([tmp_path / "run.json"], {}, Secrets({}))
    refuse("unlink", times=3)
    journal.remove()
    assert list(tmp_path.iterdir()) == []
