"""Leases on cards, shared by every pytest process on the host: a queue of claims, as files in one folder.

Claims are served in the order made, which rules out deadlock and starvation. A claim is the file `NUMBER-OWNER.claim`.
It counts only while its owner's process holds the kernel lock on `OWNER.owner`, so a holder that is killed blocks
nobody. Numbers are drawn under `queue.lock`. Windows won't remove a file that another process is reading, so an empty
claim has ended too.
"""

import contextlib
import dataclasses
import getpass
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import filelock

from pytest_hwmatrix._model.codec import decode, encode
from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.masks import MANY
from pytest_hwmatrix._system import (
    O_SAFE_READ,
    let_everyone_read,
    pid_namespace,
    retry_while_in_use,
    shared_temporary_folder,
)
from pytest_hwmatrix._vendors.lookup import vendor_of

_CLAIM = re.compile(r"([0-9]{1,18})-(([0-9]{1,10})x[0-9a-f]{12})\.claim")
_OWNER = re.compile(r"[0-9]{1,10}x[0-9a-f]{12}\.owner")
_QUEUE_LOCK = "queue.lock"
_MAX_CLAIM_BYTES = 1 << 16
# These times are in seconds.
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02
_NOTICE_AFTER = 10.0
_OWNER_LOCK_TIMEOUT = 10.0


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A process's request for some cards. Once no earlier claim blocks it, it is a lease."""

    #: Each is a `card_key`.
    cards: tuple[str, ...]
    exclusive: bool
    #: How many claims may share one of its cards, itself included.
    limit: int | None = None
    #: The description of its owner that is shown to whoever has to wait.
    holder: str = ""
    #: The `pid_namespace` of its owner, outside which the process id in its name means nothing. The queue sets it.
    namespace: str = ""


def describe_holder() -> str:
    """Describe this process to those who wait for its cards.

    Every user of the host can read this, so it names no test: an id may hold a password.
    """
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"pid {os.getpid()} (user {user})"


def blockers(claim: Claim, earlier: Sequence[Claim]) -> list[int]:
    """Return the positions of the earlier claims, granted or not, that keep this one waiting."""
    blocking: set[int] = set()
    for card in claim.cards:
        sharers = {position: other for position, other in enumerate(earlier) if card in other.cards}
        if not all(_admits(party, len(sharers) + 1) for party in (claim, *sharers.values())):
            blocking.update(sharers)
    return sorted(blocking)


def _admits(claim: Claim, count: int) -> bool:
    """Whether a claim allows this many claims on one of its cards, itself included."""
    limit = 1 if claim.exclusive else claim.limit
    return limit is None or count <= limit


class Queued(NamedTuple):
    """A claim, and its owner's place among this container's processes."""

    claim: Claim
    #: None for a process of another container.
    pid: int | None
    ancestors: frozenset[int]


def passed_over(earlier: Sequence[Queued], ancestors: frozenset[int]) -> set[int]:
    """Return the positions of the claims that a process with these ancestors must not wait for.

    A test that starts pytest lends it its cards. Waiting for that test, or for those who wait for it, would never end.
    The runs that borrow from one test still queue among themselves.
    """
    lenders = {entry.pid for entry in earlier if entry.pid in ancestors}
    passed: set[int] = set()
    for position, entry in enumerate(earlier):
        is_borrower = not lenders.isdisjoint(entry.ancestors)
        passed_claims = [earlier[passed_position].claim for passed_position in passed]
        waits_for_lender = not is_borrower and blockers(entry.claim, passed_claims)
        if entry.pid in lenders or waits_for_lender:
            passed.add(position)
    return passed


def name_simulated_run(environment: Mapping[str, str]) -> str:
    """Name a simulated run that starts now. The processes that torchrun starts on one machine are one run."""
    if "TORCHELASTIC_RUN_ID" not in environment:
        return os.urandom(4).hex()
    # The run id alone won't do, since it is "none" unless the user gives one.
    job = [environment.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK")]
    return hashlib.sha256(json.dumps([*job, pid_namespace()]).encode()).hexdigest()[:8]


def card_key(inventory: Inventory, backend: str, device: Device, simulated_run: str = "") -> str:
    """Name a card. A real one has the same name in every run on this host, whatever its mask."""
    if inventory.evidence != "real":
        return f"simulated {backend}:{device.index} of run {simulated_run}"
    identity = device.uuid or device.pci_address
    if identity:
        return key_of_identity(backend, identity)
    if device.mask_name:
        return f"{backend}:{device.mask_name}"
    visible = vendor_of(backend).left_by_masks(inventory.masks, MANY)
    name_on_host = visible[device.index] if device.index < len(visible) else device.index
    return f"{backend}:{name_on_host}"


def key_of_identity(backend: str, uuid_or_address: str) -> str:
    """Return the `card_key` of the card that has this UUID or PCI address."""
    return f"{backend} {uuid_or_address.lower().removeprefix('gpu-')}"


class LeaseTimeoutError(Exception):
    """The cards did not come free in time. The message names their holders."""


def lock_folder(chosen: str | None) -> Path:
    """Return the folder of the queue.

    The default is not under TMPDIR, which schedulers set per job: all runs on the host have to use one folder.
    """
    return Path(chosen) if chosen else Path(shared_temporary_folder(), "pytest-hwmatrix-locks")


def own_lock_folder() -> Path:
    """Return the folder to use if the shared one can't be. At least this user's runs and workers share it."""
    user = hashlib.sha256(os.path.expanduser("~").encode(errors="replace")).hexdigest()[:8]
    return Path(tempfile.gettempdir(), f"pytest-hwmatrix-locks-{user}")


class _OwnerLock(filelock.FileLock):
    """The lock by which a process shows that it is alive, and that its claims count."""

    def __del__(self, *_: object) -> None:
        """Keep the lock. The kernel ends it with the process, and the interpreter's shutdown would be too early."""


class Queue:
    """This process's place in the queue.

    It holds one claim at a time, beside those that it keeps. Making one raises `OSError` if the folder is unusable.
    """

    def __init__(self, folder: Path, *, follow_link: bool = True) -> None:
        """Join the queue in this folder. Unless `follow_link`, the folder may not be a symbolic link."""
        _prepare_folder(folder, follow_link)
        self._folder = str(folder)
        self._owner = f"{os.getpid()}x{os.urandom(6).hex()}"
        self._namespace = pid_namespace()
        self._owner_lock = _OwnerLock(
            self._path(f"{self._owner}.owner"), mode=0o644, thread_local=False, fallback_to_soft=False
        )
        self._owner_lock.acquire(timeout=_OWNER_LOCK_TIMEOUT)
        #: The file name of the current claim, whether that is still waiting or held.
        self._name: str | None = None
        self.held: Claim | None = None
        #: The claims that last until `close`, by file name.
        self._kept: dict[str, Claim] = {}
        #: Claims of ours that have ended, but whose files are still there.
        self._ended: set[str] = set()
        with contextlib.suppress(FileExistsError):
            self._create(_QUEUE_LOCK, b"")
        for name in os.listdir(self._folder):
            if _CLAIM.fullmatch(name) or _OWNER.fullmatch(name):
                self._is_alive(name)  # this clears away what dead owners have left

    def acquire(self, claim: Claim, timeout: float, notify: Callable[[str], None] = lambda _: None) -> None:
        """Give up the current claim, and wait until this one is granted. Raises `LeaseTimeoutError`.

        `notify` is told once who holds the cards, if the wait is long.
        """
        self.release()
        start = time.monotonic()
        try:
            earlier = self._enter(claim, timeout)
            ahead = self._worth_waiting_for(claim, earlier)
            pause = _FIRST_PAUSE
            has_notified = False
            while holders := self._living_blockers(claim, ahead):
                waited = time.monotonic() - start
                if waited >= timeout:
                    raise LeaseTimeoutError(_describe_holders(holders))
                if waited >= min(_NOTICE_AFTER, timeout / 2) and not has_notified:
                    has_notified = True
                    notify(_describe_holders(holders))
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except BaseException:
            self.release()
            raise
        self.held = claim

    def keep(self) -> None:
        """Make the lease that is held now last until `close`."""
        if self._name is None or self.held is None:
            return
        cards = set(self.held.cards)
        is_kept_already = any(cards.issubset(claim.cards) for claim in self._kept.values())
        if not is_kept_already:
            self._kept[self._name] = self.held
            self._name = None
        self.release()

    def release(self) -> None:
        """End the current claim, if there is one. Those that are kept stay."""
        if self._name is not None:
            self._end(self._name)
        self._name = None
        self.held = None
        self._ended = {name for name in self._ended if not self._remove(name)}

    def is_contended(self) -> bool:
        """Whether another process is waiting for the cards that this one holds."""
        held = self.held
        if held is None:
            return False
        names = [name for name in self._claim_names() if name != self._name and name not in self._ended]
        others = self._read(names)
        return any(blockers(other, [held]) and self._is_alive(name) for name, other in others.items())

    def leave(self) -> bool:
        """Close, unless a lease is kept, which then lasts as long as the process does. Return whether one is."""
        self.release()
        if not self._kept:
            self.close()
        return bool(self._kept)

    def close(self) -> None:
        """End all claims, even the kept ones, and give up the place in the queue."""
        self.release()
        while self._kept:
            name, _ = self._kept.popitem()
            self._end(name)
        self._owner_lock.release()
        self._remove(f"{self._owner}.owner")

    def _end(self, name: str) -> None:
        """End a claim of ours by removing its file, or by emptying it if it can't be removed."""

        def remove_or_empty() -> None:
            if not self._remove(name):
                self._ended.add(name)
                os.truncate(self._path(name), 0)

        with contextlib.suppress(OSError):
            retry_while_in_use(remove_or_empty)

    def _enter(self, claim: Claim, timeout: float) -> dict[str, Claim]:
        """Add a claim to the end of the queue, and return the earlier claims by file name."""
        signed = dataclasses.replace(claim, namespace=self._namespace)
        deadline = time.monotonic() + timeout
        while True:
            with self._locked_if_free(_QUEUE_LOCK) as is_our_turn:
                if is_our_turn:
                    earlier_names = self._claim_names()
                    number = max(map(_number_of, earlier_names), default=0) + 1
                    self._name = f"{number}-{self._owner}.claim"
                    self._create(self._name, json.dumps(encode(signed)).encode())
                    break
            if time.monotonic() > deadline:
                raise LeaseTimeoutError(f"a stopped process that holds {self._path(_QUEUE_LOCK)}")
            time.sleep(0.0005)
        return self._read(earlier_names)

    def _worth_waiting_for(self, claim: Claim, earlier: dict[str, Claim]) -> dict[str, Claim]:
        """Leave out the earlier claims that are our own, and those for which waiting would never end."""
        kept = list(self._kept.values())
        ahead = {}
        for name, other in earlier.items():
            is_ours = name in self._kept or name in self._ended
            # Whoever wants a kept card waits for this process's end.
            if not is_ours and not blockers(other, kept):
                ahead[name] = other
        if blockers(claim, list(ahead.values())):
            return self._without_loans(ahead)
        return ahead

    def _without_loans(self, ahead: dict[str, Claim]) -> dict[str, Claim]:
        """Leave out the claims of the tests that have started this process, and of those who wait for them."""
        ancestors = _ancestors_of(os.getpid())
        pids = {name: _pid_of(name) for name, claim in ahead.items() if claim.namespace == self._namespace}
        if ancestors.isdisjoint(pids.values()):
            return ahead
        # A dead owner's process id may have gone to one of our ancestors.
        names = sorted(filter(self._is_alive, ahead), key=_number_of)
        earlier = [Queued(ahead[name], pids.get(name), _ancestors_of(pids.get(name))) for name in names]
        passed = passed_over(earlier, ancestors)
        return {name: ahead[name] for position, name in enumerate(names) if position not in passed}

    def _living_blockers(self, claim: Claim, ahead: dict[str, Claim]) -> list[Claim]:
        """Return the claims that still keep this one waiting. Those that have ended are dropped from `ahead`."""
        while True:
            names = list(ahead)
            blocking = [names[position] for position in blockers(claim, list(ahead.values()))]
            ended = [name for name in blocking if not self._is_alive(name)]
            if not ended:
                return [ahead[name] for name in blocking]
            for name in ended:
                del ahead[name]

    def _claim_names(self) -> list[str]:
        return [name for name in os.listdir(self._folder) if _CLAIM.fullmatch(name)]

    def _read(self, names: list[str]) -> dict[str, Claim]:
        """Read the claims of these file names, and leave out those that can't be read."""
        claims = {}
        for name in names:
            with contextlib.suppress(OSError, ValueError, RecursionError):  # released since, or not ours at all
                descriptor = os.open(self._path(name), O_SAFE_READ)
                try:
                    claims[name] = decode(Claim, json.loads(os.read(descriptor, _MAX_CLAIM_BYTES)))
                finally:
                    os.close(descriptor)
        return claims

    def _is_alive(self, name: str) -> bool:
        """Whether a claim's file, or an owner's, still counts.

        This also clears away what a dead owner has left, where the folder's sticky bit allows it.
        """
        try:
            is_empty = os.lstat(self._path(name)).st_size == 0
        except OSError:
            return False
        owner = name.rpartition("-")[2].replace(".claim", ".owner")
        is_still_there = False
        with contextlib.suppress(OSError), self._locked_if_free(owner) as is_dead:
            if not is_dead:
                return name == owner or not is_empty
            is_still_there = not self._remove(owner)
        if is_still_there:  # on Windows, because we had it open
            self._remove(owner)
        if name != owner:
            self._remove(name)
        return False

    @contextlib.contextmanager
    def _locked_if_free(self, name: str) -> Iterator[bool]:
        """Hold a file's lock unless another process does, and yield whether it was free.

        It locks a descriptor, because `FileLock` rejects another user's file in a sticky folder.
        """
        descriptor = os.open(self._path(name), O_SAFE_READ)
        try:
            is_free = filelock.lock_descriptor(descriptor, blocking=False)
            try:
                yield is_free
            finally:
                if is_free:
                    filelock.unlock_descriptor(descriptor)
        finally:
            os.close(descriptor)

    def _create(self, name: str, content: bytes) -> None:
        descriptor = os.open(self._path(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            let_everyone_read(descriptor)  # whatever the umask
            os.write(descriptor, content)
        finally:
            os.close(descriptor)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _remove(self, name: str) -> bool:
        """Try to remove a file, and return whether it has gone."""
        try:
            os.unlink(self._path(name))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True


def _prepare_folder(folder: Path, follow_link: bool) -> None:
    """Make the queue's folder if it does not exist, so that all users can write to it."""
    if folder.is_symlink() and not follow_link:
        raise OSError(f"{folder} is a symbolic link, which anyone may have made")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)  # like /tmp: all may add files, and remove only their own


def _number_of(name: str) -> int:
    """Return a claim's number in the queue, from its file name."""
    return int(name.partition("-")[0])


def _pid_of(name: str) -> int:
    """Return the process id of a claim's owner, from its file name."""
    return int(name.partition("-")[2].partition("x")[0])


def _ancestors_of(pid: int | None) -> frozenset[int]:
    import psutil

    if pid is None:
        return frozenset()
    try:
        return frozenset(parent.pid for parent in psutil.Process(pid).parents())
    except psutil.Error:  # it has just ended, or is hidden from this user
        return frozenset()


def _describe_holders(holders: list[Claim]) -> str:
    return "; ".join(f"{claim.holder} on {', '.join(claim.cards)}" for claim in holders)
