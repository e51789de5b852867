"""One test's way, from top to bottom: place, lease, run here or elsewhere, settle, release.

A test that runs elsewhere still goes through pytest's phases here, which replay the ranks' result. So skip marks,
reruns, capture and every reporting plugin work as they do for any other test.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix._hooks import device_watch
from pytest_hwmatrix._hooks.card_check import CardCheck
from pytest_hwmatrix._hooks.cases import Cases
from pytest_hwmatrix._hooks.device_watch import DeviceWatch, FixtureMemory, give_back_memory, make_current
from pytest_hwmatrix._hooks.labels import label, label_failure
from pytest_hwmatrix._hooks.leases import Leases, timer_stopped
from pytest_hwmatrix._hooks.rebuilding import Rebuilding
from pytest_hwmatrix._hooks.usage import is_test_case, unittest_skip
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import describe_error, listed
from pytest_hwmatrix._select.verdict import Verdict
from pytest_hwmatrix._stash import RUNNING
from pytest_hwmatrix._state import CASE, Case, Context, abort_test, case_of, was_aborted
from pytest_hwmatrix._vendors.lookup import vendor_of

if TYPE_CHECKING:
    from pytest_hwmatrix._ranks.owner.pool import RankPool
    from pytest_hwmatrix._ranks.replay import Replay
    from pytest_hwmatrix._ranks.torchrun import TorchrunRanks

# These frames lie around every test, and say nothing about its failure.
__tracebackhide__ = True


class Place(enum.Enum):
    HERE = enum.auto()
    #: Processes that we start: the ranks of a distributed test, or a single one.
    OWN_RANKS = enum.auto()
    TORCHRUN_RANKS = enum.auto()


class Placement:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: Backends whose tests can't run in this process.
        self._kept_out: set[str] = set()
        self.has_lost_a_context = False

    def expect(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if not case.devices or case.is_smoke:
                continue
            # A device that belongs to its first process must stay free for the ranks and the other workers.
            is_wanted_elsewhere = self.of(case) is Place.OWN_RANKS or self._context.worker is not None
            is_bound_to_another = vendor_of(case.backend).own_index(case.device_index) != case.device_index
            if is_bound_to_another or (is_wanted_elsewhere and self._context.inventory.is_exclusive(case.backend)):
                self._kept_out.add(case.backend)

    def give_up_on(self, backend: str) -> None:
        """A test has killed its context."""
        self._kept_out.add(backend)
        self.has_lost_a_context = True

    def of(self, case: Case | None) -> Place:
        if case is None or self._context.in_rank:
            return Place.HERE
        if case.is_distributed and self._context.torchrun is not None:
            return Place.TORCHRUN_RANKS  # even if this node can't run it, since the others have to know
        if not case.devices or case.is_smoke:
            return Place.HERE
        is_apart = case.is_distributed or case.marked.isolated or case.backend in self._kept_out
        return Place.OWN_RANKS if is_apart else Place.HERE


class Attempt:
    """All that belongs to one try of one test. It ends with the report of its teardown."""

    def __init__(self, item: pytest.Item, replay: "Replay | None" = None) -> None:
        self.item, self.case = item, case_of(item)
        #: The ranks' result, if it runs elsewhere.
        self.replay = replay
        #: If it has an accelerator in this process.
        self.watch: DeviceWatch | None = None
        #: Its own setup has begun in this process.
        self.is_set_up = False
        self.failure: BaseException | None = None
        self.details = Details()
        #: What the item itself had under the names of the methods that we have replaced. Other plugins do that too.
        self._replaced: dict[str, object] = {}

    def replace_methods(self, **methods: Callable[..., object]) -> None:
        members = vars(self.item)
        self._replaced = dict(zip(methods, map(members.get, methods), strict=True))
        members.update(methods)

    def restore_methods(self) -> None:
        for name, earlier in self._replaced.items():
            del vars(self.item)[name]
            if earlier is not None:
                vars(self.item)[name] = earlier


class Lifecycle:
    def __init__(
        self, context: Context, cases: Cases, rebuilding: Rebuilding, children_used: Callable[[], bool] | None
    ) -> None:
        """`children_used` tells whether the running test's children have used a device, where they are followed."""
        self._children_used = children_used
        self._context, self._cases, self._rebuilding = context, cases, rebuilding
        self._placement = Placement(context)
        self._leases = Leases(context)
        self._cards = CardCheck(context, cases, self._leases, self._ranks_hold_devices)
        self._rank_pool: RankPool | None = None
        self._fixture_memory: FixtureMemory = {}
        #: `TestCase` classes that asked for their device only when they ran.
        self._placed_late: set[type] = set()
        self._attempt: Attempt | None = None
        #: The accelerators that tests have had in this process.
        self._used: set[str] = set()

    def check_cards(self, items: list[pytest.Item]) -> Inventory:
        """Check the cached cards that these tests would use. Returns the inventory, with any faults that it finds."""
        self._cards.check_ahead(items)
        return self._cards.inventory

    def expect(self, items: list[pytest.Item]) -> "RankPool | None":
        """Told of all the tests that may run. Returns the pool, if any needs one."""
        cases = list({id(case): case for case in map(case_of, items) if case}.values())
        self._placement.expect(cases)
        self._leases.expect(cases)
        places = set(map(self._placement.of, cases))
        if Place.TORCHRUN_RANKS in places:
            self._torchrun_ranks().agree_on_order(items)
        return self._start_rank_pool() if Place.OWN_RANKS in places else None

    def assign(self, item: pytest.Item) -> Case:
        return self._cases.assign(item)

    def _start_rank_pool(self) -> "RankPool":
        from pytest_hwmatrix._ranks.owner.pool import RankPool

        self._rank_pool = self._rank_pool or RankPool(self._context)
        return self._rank_pool

    def _ranks_hold_devices(self) -> bool:
        return self._rank_pool is not None and self._rank_pool.hold_devices

    def _torchrun_ranks(self) -> "TorchrunRanks":
        from pytest_hwmatrix._ranks.torchrun import torchrun_ranks

        return torchrun_ranks(self._context)

    @property
    def has_lost_a_context(self) -> bool:
        return self._placement.has_lost_a_context

    # Place

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The runner of a test's ranks enforces its timer, so that it can tell which rank is stuck."""
        return self._placement.of(case_of(item)) in (Place.OWN_RANKS, Place.TORCHRUN_RANKS) or None

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(self) -> None:
        """Under torchrun this process is a rank too: it runs the test now, and replays what all ranks agree on."""
        if self._context.torchrun and self._placement.of(self._context.running_case) is Place.TORCHRUN_RANKS:
            item, nextitem = self._context.config.stash[RUNNING]
            self._attempt = Attempt(item, self._torchrun_ranks().run(item, nextitem))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        attempt = self._attempt_of(item)
        if attempt.case is not None or getattr(item, "cls", None) in self._placed_late:
            self._take_over(attempt)
        return (yield)

    # Before pytest's own skips, so that a mistake shows on every machine, and no `skipif` hides broken hardware.
    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_refusal(self, item: pytest.Item) -> None:
        case = self._attempt_of(item).case
        if case is not None and not case.devices:
            if case.mistake is not None:
                abort_test(case.mistake)
            # Working hardware would not have run a test with a plain skip either.
            if case.verdict.is_error(self._context.settings.on_broken) and not item.get_closest_marker("skip"):
                abort_test(_with_way_out(case))

    def _attempt_of(self, item: pytest.Item) -> Attempt:
        if self._attempt is None or self._attempt.item is not item:
            self._attempt = Attempt(item)
        return self._attempt

    def _take_over(self, attempt: Attempt) -> None:
        """pytest calls an item's `setup` after all hooks, so a test that one of them skips waits for no card."""
        item = attempt.item
        runs_here = attempt.replay is None and self._placement.of(attempt.case) is not Place.OWN_RANKS
        if runs_here:
            set_up, tear_down = item.setup, item.teardown
            attempt.replace_methods(
                setup=functools.partial(self._set_up_here, attempt, set_up),
                teardown=lambda: attempt.is_set_up and tear_down(),
            )
        else:
            attempt.details.elsewhere = True
            attempt.replace_methods(
                setup=functools.partial(self._set_up_elsewhere, attempt),
                runtest=functools.partial(self._replay, attempt, "call"),
                teardown=functools.partial(self._replay, attempt, "teardown"),
                # A doctest's own would read attributes that the likeness of a rank's exception lacks.
                repr_failure=functools.partial(pytest.Item.repr_failure, item),
            )

    # Lease, and run here

    def _lease_and_check(self, attempt: Attempt) -> Case:
        """Wait for the test's cards, and check them if that is still due. Ends the test if it has none."""
        item = attempt.item
        while True:
            indices = self._cards.due_for(item)
            case = attempt.case = item.stash[CASE]
            if case.verdict.is_error(self._context.settings.on_broken):
                abort_test(_with_way_out(case))
            if case.verdict.reason is not None:  # found out after collection, so it has no mark
                pytest.skip(case.verdict.reason)
            self._leases.acquire(item, case, attempt.details)
            if not indices:
                return case
            with timer_stopped(item):
                self._cards.check(case.backend, indices)

    def _set_up_here(self, attempt: Attempt, set_up: Callable[[], None]) -> None:
        if attempt.case is None:  # `setUpClass` may have stored the device for all the methods of its class
            self._place_late(attempt)
        else:
            self._enter(attempt)
        attempt.is_set_up = True
        set_up()
        self._rebuilding.check(attempt.item)

    def _enter(self, attempt: Attempt) -> None:
        case = self._lease_and_check(attempt)
        if case.verdict.backend != "cpu" and not case.is_smoke:
            make_current(attempt.item, case, self._context.inventory)
            indices = [case.device_index] if case.is_distributed else self._leases.indices_of(attempt.item, case)
            self._import_packages(attempt, case)
            attempt.watch = DeviceWatch(attempt.item, case, indices, self._fixture_memory, self._children_used)
            self._used.add(case.backend)
        else:
            self._import_packages(attempt, case)

    def _import_packages(self, attempt: Attempt, case: Case) -> None:
        for package in case.needs.packages:
            from pytest_hwmatrix._select.packages import import_error
            from pytest_hwmatrix._simulate.limits import limit_behind

            if (error := import_error(package)) is None:
                continue
            if self._context.settings.simulate and limit_behind(error, on_cpu=case.backend == "cpu"):
                raise error
            reason = f"needs {package}; it is installed, but importing it raises {describe_error(error)}"
            if self._context.settings.on_broken == "error":
                abort_test(f"{reason}\nReinstall it, or pass --hw-on-broken=skip to skip such tests.")
            attempt.case = attempt.item.stash[CASE] = case._replace(verdict=Verdict(case.backend, (), "broken", reason))
            pytest.skip(reason)

    def running_case(self, asker: str, reads: str = "device") -> Case:
        """The running test's case, of which the asker `reads` one attribute. A `TestCase` without one gets it now."""
        item = self._context.running_item()
        if item is not None and case_of(item) is None and is_test_case(item):
            self._place_late(self._attempt_of(item))
        self._rebuilding.note(reads)
        case = case_of(item)
        if case is None or not case.devices:
            pytest.fail(
                f"{asker} needs a test that has a backend, and {item.nodeid if item else 'this'} has none. "
                "Name hw_device among the arguments of the test or of one of its fixtures, or mark it with "
                "@pytest.mark.usefixtures('hw_device'), so that its cases can be made at collection.",
                pytrace=False,
            )
        return case

    def _place_late(self, attempt: Attempt) -> None:
        self._placed_late.add(getattr(attempt.item, "cls", object))
        case = attempt.case = self.assign(attempt.item)
        if self._placement.of(case) is Place.OWN_RANKS:
            abort_test(
                f"needs {case.backend}, which this process can't use, and asked for it too late to get another. "
                "Call current_device() in one of the class's own methods, so that this is known at collection."
            )
        self._enter(attempt)

    # Lease, and run elsewhere

    def _set_up_elsewhere(self, attempt: Attempt) -> None:
        if attempt.replay is None and attempt.case is not None:
            if (reason := unittest_skip(attempt.item)) is not None:
                pytest.skip(reason)
            self._lease_and_check(attempt)
            self.give_back_memory()  # a wider fixture may have gone since the last device test
            attempt.replay = self._start_rank_pool().run(*self._context.config.stash[RUNNING])
        self._replay(attempt, "setup")

    def _replay(self, attempt: Attempt, when: Any) -> None:
        if attempt.replay is not None:
            attempt.replay.perform(when, attempt.details)
        elif when == "call":
            abort_test("another plugin has replaced this test's setup, so its ranks never started.")

    # Settle

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        watch = self._attempt and self._attempt.watch
        with watch.memory.accounting_for(fixturedef) if watch else contextlib.nullcontext():
            return (yield)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._fixture_memory.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        attempt = self._attempt_of(item)
        if attempt.watch is None:
            yield
        else:
            try:
                yield from attempt.watch.settling("call")
            finally:
                attempt.watch.note_use(attempt.details)
        if attempt.details.touched is False and attempt.case is not None:
            self._judge_untouched(attempt, attempt.case)

    def _judge_untouched(self, attempt: Attempt, case: Case) -> None:
        """A test that is on its backend only by default never promised to use it. One rank's word is not enough."""
        is_rank = self._context.in_rank or (case.is_distributed and attempt.replay is None)
        if self._context.settings.on_untouched == "fail" and case.origin != "default" and not is_rank:
            pytest.fail(
                f"It passed on {case.backend} without allocating anything on {listed(dict.fromkeys(case.devices))}. "
                "Move its tensors there, or drop --hw-on-untouched=fail.",
                pytrace=False,
            )

    # Outermost, so that nothing judges a refusal or the ranks' outcome a second time.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        attempt, error = self._attempt_of(item), call.excinfo and call.excinfo.value
        if error is not None and was_aborted(error):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
            attempt.details.refused = True
        elif attempt.replay is not None:
            attempt.replay.apply_to(report, call)
        if (case := attempt.case) is not None:
            self._cards.tell_news(attempt.details)
            if report.skipped and not case.devices:
                self._note_hidden_fault(case, attempt.details)
            if report.outcome == "failed":
                label_failure(report, item, error, attempt.details)
            if error is not None and attempt.is_set_up:
                attempt.failure = error
        label(report, item, attempt.case, attempt.details, self._context)
        if call.when == "teardown":
            self._attempt = None
            attempt.restore_methods()
        return report

    def _note_hidden_fault(self, skipped: Case, details: Details) -> None:
        """Fail the run if a skipped test needs broken hardware. Conftest files often skip when CUDA is unavailable."""
        is_broken = self._cards.inventory.backend(skipped.backend).status == "broken"
        if skipped.verdict.category == "excluded" or not (is_broken or skipped.verdict.category == "broken"):
            return
        if skipped.origin == "default":  # skipping the whole suite must not be green
            way_out = "name another backend in --hw-default-backend"
        elif self._context.settings.on_broken == "error":
            way_out = "pass --hw-on-broken=skip to accept that"
        else:
            return
        details.exit_status = int(pytest.ExitCode.TESTS_FAILED)
        details.add_notice(
            f"the exit status is 1, because skipped tests need {skipped.backend}, which is broken here. "
            f"Run `hwmatrix doctor`, or {way_out}."
        )

    # Release

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        attempt = self._attempt_of(item)
        if attempt.failure is not None:  # it has been shown by now, also to --pdb
            device_watch.clear_frames(attempt.failure)
            attempt.failure = None
        try:
            return (yield from attempt.watch.ending(attempt.details)) if attempt.watch else (yield)
        finally:
            self._release(attempt, nextitem)

    def give_back_memory(self) -> None:
        give_back_memory(self._used)

    def _release(self, attempt: Attempt, nextitem: pytest.Item | None) -> None:
        if attempt.watch is not None:
            self._leases.keep_if_owned(attempt.watch.backend)
            if attempt.watch.fatal_error is not None:
                self._placement.give_up_on(attempt.watch.backend)
            elif attempt.watch.memory.may_have_freed and attempt.case and not attempt.case.is_distributed:
                self.give_back_memory()  # not in ranks, which keep their cards
        errors = []
        if self._rank_pool is not None:
            is_next_theirs = self._placement.of(case_of(nextitem)) is Place.OWN_RANKS
            errors = self._rank_pool.dismiss_idle(
                nextitem, lambda: is_next_theirs and not self._leases.is_contended(), attempt.details
            )
        if not self._ranks_hold_devices():
            self._leases.release(following=case_of(nextitem))
        if errors:
            abort_test("Ranks failed in cleaning up after their tests.\n\n" + "\n".join(errors))


def _with_way_out(broken: Case) -> str:
    return f"{broken.verdict.reason}\nRun `hwmatrix doctor`, or pass --hw-on-broken=skip to skip such tests."
