"""Under `torchrun -m pytest`: distributed tests run on the ranks that exist, which agree on every verdict."""

import contextlib
import copy
import dataclasses
import gc
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import pytest
import torch

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.cases import CASE, Case
from pytest_hwmatrix._hooks.engine import Engine
from pytest_hwmatrix._hooks.in_rank import TestInRank
from pytest_hwmatrix._hooks.outcomes import refuse
from pytest_hwmatrix._hooks.phases import apply_verdict
from pytest_hwmatrix._hooks.smoke_items import SmokeItem
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.rank import Rank
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._ranks import leftovers
from pytest_hwmatrix._ranks.combine import combine
from pytest_hwmatrix._ranks.patience import LOOK_INTERVAL, has_setback, is_hopeless
from pytest_hwmatrix._ranks.results import PHASES, Phase, RankResult, are_in_step
from pytest_hwmatrix._ranks.watchdog import watchdog
from pytest_hwmatrix._torch import group, loading, private
from pytest_hwmatrix._torch.exchange import Exchange

_ALLOWANCE = 10.0
#: pytest-timeout's limit.
_TIMEOUT = pytest.StashKey[float]()
_OBSTACLE = pytest.StashKey[str | None]()


class Cluster:
    def __init__(self, engine: Engine) -> None:
        assert engine.torchrun is not None
        self._engine, self._job = engine, engine.torchrun
        # Ranks also run the suite's other tests, each at its own pace.
        self._patience = engine.settings.lock_timeout
        self.exchange = Exchange(self._job, self._patience)
        self._test = TestInRank(self._take_phase)
        self._group: Any = None
        self._backend: str | None = None
        #: Otherwise a conftest file has, and the other tests expect it.
        self._made_the_group = False
        self._not_everywhere: set[str] = set()
        self._topic, self._result = "", RankResult(rank=self._job.rank, device="")
        engine.config.pluginmanager.register(self._test, "hwmatrix-test-in-rank")
        engine.config.add_cleanup(self._leave)

    def agree_on_order(self, items: list[pytest.Item]) -> None:
        """The shared tests come first, so that no other sees their group, and in rank 0's order, shuffled or not."""
        shared = [item for item in items if _is_distributed(item) or isinstance(item, SmokeItem)]
        lists = self.exchange.gather("order", [item.nodeid for item in shared], self._patience)
        position = {nodeid: place for place, nodeid in enumerate(lists[0] or ())}
        everywhere = set(position).intersection(*(nodeids or () for nodeids in lists))
        self._not_everywhere = {item.nodeid for item in shared} - everywhere
        items.sort(key=lambda item: position.get(item.nodeid, math.inf))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not _is_distributed(item) or item.nodeid in self._not_everywhere:
            if self._made_the_group:
                self._drop_group(item.session)
            return None
        self._topic = self.exchange.new_topic(f"test/{item.nodeid}")
        case = item.stash[CASE]
        self._result = RankResult(rank=self._job.rank, device=case.backend or "", started=True)
        obstacles = self.exchange.gather(f"{self._topic}/ready", [case.mistake or case.verdict.reason], self._patience)
        if all(obstacle and obstacle[0] for obstacle in obstacles):
            return None  # all ranks skip it, or all refuse it
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        problems = [
            f"rank {rank}: {(each or ['it has left the job, or is stuck'])[0]}"
            for rank, each in enumerate(obstacles)
            if each != [None]
        ]
        with contextlib.ExitStack() as undo:
            item.stash[_OBSTACLE] = "; ".join(problems) or self._prepare(item, case, undo)
            reports, ranks, timeout = self._run(item, nextitem, case)
        if has_setback(ranks) or not are_in_step(ranks):
            self._drop_group(item.session)  # which also wakes the ranks that are still waiting for this one
        verdict = combine(ranks, str(item.path), timeout)
        for when in PHASES:
            if when != "call" or verdict.phases["setup"].outcome == "passed":
                report = copy.copy(next((report for report in reports if report.when == when), reports[-1]))
                report.when = when
                apply_verdict(report, item, verdict)
                item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if obstacle := item.stash.get(_OBSTACLE, None):
            refuse(item, f"needs every rank of the job; {obstacle}")
        if item.nodeid in self._not_everywhere and (CASE not in item.stash or item.stash[CASE].devices):
            refuse(item, "needs every rank of the job; not all have collected it. Run `hwmatrix show` on each node.")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        if not _is_distributed(item):
            return None
        item.stash[_TIMEOUT] = settings.timeout
        return True

    def _prepare(self, item: pytest.Item, case: Case, undo: contextlib.ExitStack) -> str | None:
        """Returns what went wrong, if anything did."""
        job, backend, inventory = self._job, case.backend or "", self._engine.inventory
        case = item.stash[CASE] = case._replace(own=job.local_rank)
        collective = inventory.backend(backend).collective or ""
        # Nothing but its own timeout can wake gloo. NCCL's would kill the process, but NCCL can be aborted.
        limit = _limit(item) + (2 if collective == "gloo" else 10 * _ALLOWANCE)
        if self._backend != backend or case.marked.fresh:
            self._drop_group(item.session)
            self._made_the_group = not torch.distributed.is_initialized()
            store = torch.distributed.PrefixStore(f"{self._topic}/group", self.exchange.store)
            index = case.verdict.devices[case.own]
            try:
                loading.ensure_backend(backend, inventory.backend(backend).loader)
                self._group = group.join_group(backend, index, collective, store, job.rank, job.world_size, limit)
            except Exception as error:
                return f"joining the process group raised {describe_error(error)}"
            self._backend = backend
        if collective in ("gloo", "nccl"):
            undo.callback(private.set_group_timeout, self._group, private.group_timeout(self._group))
            private.set_group_timeout(self._group, limit)
        self._result.device = case.device
        self._engine.rank = Rank(
            rank=job.rank,
            local_rank=job.local_rank,
            world_size=job.world_size,
            device=case.device,
            collective=collective,
            shared_path=self._shared_path(),
        )
        return None

    def _shared_path(self) -> Path:
        """Rank 0's, for all who can see it. Another machine gets a folder of the same name."""
        own = str(self._engine.gate.launcher().new_folder("shared-")) if self._job.rank == 0 else None
        path = Path(self.exchange.gather(f"{self._topic}/folder", own, self._patience)[0] or tempfile.mkdtemp())
        os.makedirs(path, exist_ok=True)
        return path

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None, case: Case
    ) -> tuple[list[pytest.TestReport], list[RankResult], float | None]:
        own, start = self._result, time.monotonic()
        state: Json = {"timeout": None, "stopped": None, "setback_at": None}

        def should_stop(stack: str) -> bool:
            own.stacks, now = stack, time.monotonic()
            ranks = (
                [
                    _decoded(self.exchange.peek(f"{self._topic}/progress/{rank}"), rank)
                    for rank in range(self._job.world_size)
                ]
                if self.exchange.peek(f"{self._topic}/setback")
                else []
            )
            own.unreported_seconds = now - start - sum(phase.duration for phase in own.phases)
            if now - start >= _limit(item):
                state["timeout"] = _limit(item)
                return True
            if not ranks or not has_setback(ranks):
                return False
            state["setback_at"] = state["setback_at"] or now
            return now - state["setback_at"] >= LOOK_INTERVAL and is_hopeless(own, ranks, now - state["setback_at"])

        def on_stop() -> None:
            state["stopped"] = {"result": dataclasses.asdict(own), "timeout": state["timeout"]}
            self.exchange.post(f"{self._topic}/result/{own.rank}", state["stopped"])
            private.abort_groups()

        stop = pytest.fail.Exception("stopped, as the test can't pass any more", pytrace=False)
        with watchdog(should_stop, on_stop, stop, _limit(item)):
            # Fixtures go while their group is still there, where it is known that the next test won't share it.
            reports = self._test.run(item, nextitem if _shares_group(nextitem, case) else None)
        own.finished, own.group_state = True, leftovers.group_state(self._group)
        answer = state["stopped"] or {"result": dataclasses.asdict(own), "timeout": None}
        remaining = max(0.0, start + _limit(item) - time.monotonic())
        answers = self.exchange.gather(f"{self._topic}/result", answer, remaining + _ALLOWANCE)
        ranks = [_decoded(answer and answer["result"], rank) for rank, answer in enumerate(answers)]
        for rank, answer in zip(ranks, answers, strict=True):
            rank.death = None if answer else "stopped answering"
        self._engine.rank = None
        return reports, ranks, next((answer["timeout"] for answer in answers if answer and answer["timeout"]), None)

    def _take_phase(self, phase: Phase) -> None:
        self._result.phases.append(phase)
        if self._result.setbacks:
            self.exchange.post(f"{self._topic}/progress/{self._job.rank}", dataclasses.asdict(self._result))
            self.exchange.post(f"{self._topic}/setback", True)

    def _drop_group(self, session: pytest.Session | None) -> None:
        if self._group is None:
            return
        self._group = self._backend = None
        private.abort_groups()
        with contextlib.suppress(Exception):  # the test may have destroyed it
            torch.distributed.destroy_process_group()
        if session is not None:
            # They may hold subgroups, which have gone with it.
            with contextlib.suppress(Exception, pytest.fail.Exception):
                compat.tear_down_to(session, None)
        gc.collect()  # its connections close with its last reference

    def _leave(self) -> None:
        self._drop_group(None)
        self.exchange.leave(self._patience)


def _limit(item: pytest.Item) -> float:
    return min(item.stash[CASE].marked.timeout or math.inf, item.stash.get(_TIMEOUT, None) or math.inf)


def _shares_group(item: pytest.Item | None, case: Case) -> bool:
    other = item.stash.get(CASE, None) if item else None
    return other is not None and other.is_distributed and other.backend == case.backend and not other.marked.fresh


def _is_distributed(item: pytest.Item) -> bool:
    return CASE in item.stash and item.stash[CASE].is_distributed


def _decoded(result: Json | None, rank: int) -> RankResult:
    if result is None:
        return RankResult(rank=rank, device="unknown", started=True)
    return RankResult(**{**result, "phases": [Phase(**phase) for phase in result["phases"]]})
