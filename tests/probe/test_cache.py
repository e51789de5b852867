import errno
import os
import threading
import time

import pytest

from harness import posix_only
from inventories import real
from pytest_hwmatrix._probe import detect
from pytest_hwmatrix._probe.fingerprint import fingerprint
from pytest_hwmatrix._probe.survey import Survey


@pytest.fixture
def probes(tmp_path):
    """Calling it detects through the cache, and returns how often the machine has been probed so far."""
    calls = []

    def probe():
        calls.append(None)
        time.sleep(0.05)
        return Survey(inventory=real("t4"))

    def look_up(path=tmp_path / "inventory.json", **options):
        survey, _ = detect.read_or_probe(path, probe, timeout=60, **options)
        assert survey.inventory == real("t4")
        return len(calls)

    return look_up


def test_it_is_used_until_refreshed_or_expired(probes, tmp_path):
    assert probes() == 1
    assert probes() == 1
    assert probes(refresh=True) == 2
    os.utime(tmp_path / "inventory.json", (0, time.time() - detect.EXPIRY - 1))
    assert probes() == 3


@pytest.mark.parametrize("damage", [b"", b'{"schema": 1, "backe', b"[]", b'{"backends": {}}', b"[" * 100_000], ids=len)
def test_a_damaged_file_costs_a_probe(probes, tmp_path, damage):
    (tmp_path / "inventory.json").write_bytes(damage)
    assert probes() == 1
    assert probes() == 1


def test_an_unwritable_folder_costs_a_probe(probes, tmp_path):
    (tmp_path / "file").touch()
    assert [probes(tmp_path / "file/inventory.json") for _ in range(2)] == [1, 2]


def test_it_works_without_flock(probes, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    assert probes() == 1


def test_concurrent_callers_share_one_probe(probes):
    threads = [threading.Thread(target=probes) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert probes() == 1


def test_a_fault_removes_the_older_healthy_answer(probes):
    assert probes() == 1
    assert probes(refresh=True, keep=lambda _: False) == 2
    assert probes() == 3


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        (lambda machine, patch: patch.setenv("CUDA_VISIBLE_DEVICES", "1"), True),
        (lambda machine, patch: patch.setenv("ASCEND_RT_VISIBLE_DEVICES", ""), True),
        (lambda machine, patch: _write(machine.root / "proc/sys/kernel/random/boot_id", "another"), True),
        (lambda machine, patch: _write(machine.root / "proc/driver/nvidia/version", "590"), True),
        (lambda machine, patch: machine.package("anything", ""), True),
        (lambda machine, patch: machine.cards("npu", 1), True),
        (lambda machine, patch: patch.setenv("CI_JOB_ID", "7"), False),
        (lambda machine, patch: _write(machine.site / "test_new.py", ""), False),
    ],
    ids=["mask", "vendor mask", "boot", "driver", "package", "card", "other variable", "test file"],
)
def test_the_key_follows_what_changes_the_answer(machine, monkeypatch, change, matters):
    monkeypatch.setenv("HWMATRIX_SYSTEM_ROOT", str(machine.root))
    monkeypatch.syspath_prepend(machine.site)
    before = fingerprint(())
    change(machine, monkeypatch)
    assert (fingerprint(()) != before) == matters


@posix_only
def test_a_user_without_a_home_folder_has_no_cache(project):
    """As in a container that runs under an arbitrary id."""
    project.write("nobody.py", "import pwd\npwd.getpwuid = {}.__getitem__")
    project.write("test_it.py", "def test_it(hw_device): ...")
    del project.environment["HWMATRIX_CACHE_DIR"], project.environment["HOME"]
    run = project.pytest("-p", "nobody")
    assert run.outcomes == {"test_it[cpu]": "passed"}, run
    assert not (project.folder / "~").exists(), run
