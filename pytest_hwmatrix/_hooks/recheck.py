"""A cached inventory saves time, but must not decide a result. This checks a device once a test casts doubt on it."""

import sys

import pytest

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.inventory import Inventory, describe_fault
from pytest_hwmatrix._model.needs import describe_devices
from pytest_hwmatrix._probe.detect import detect
from pytest_hwmatrix._select.verdict import Verdict
from pytest_hwmatrix._state import Case, Context


class Recheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: (backend, index) of the devices that a test has used, or that have been checked.
        self._settled: set[tuple[str, int]] = set()
        #: Once the cache has turned out wrong.
        self._fresh: Inventory | None = None

    def up_to_date(self, case: Case) -> Case:
        """The same case, unless one of its devices has been found broken."""
        if self._fresh is None or not case.devices:
            return case
        backend = self._fresh.backend(case.backend)
        if set(case.verdict.devices) <= {device.index for device in backend.devices}:
            return case
        faults = [
            describe_fault(self._fresh, case.backend, each)
            for each in backend.faulty
            if each.index in case.verdict.devices
        ]
        found = backend.reason or "; ".join(faults) or "one of its devices is gone"
        wanted = describe_devices(case.needs, case.backend)
        reason = f"needs {wanted}; {case.backend} has stopped working since an earlier run: {found}"
        return case._replace(verdict=Verdict(case.backend, (), "broken", reason), devices=())

    def after(
        self,
        report: pytest.TestReport,
        case: Case,
        details: Details,
        *,
        ran_elsewhere: bool,
        may_check: bool,
        has_lease: bool,
    ) -> Case:
        """`may_check` is False while we hold a device that takes one process."""
        context = self._context
        if not (context.is_cached and case.devices and case.backend != "cpu"):
            return case
        devices = {(case.backend, index) for index in case.verdict.devices}
        if report.passed and details.touched:
            self._settled.add((case.backend, case.device_index))
        is_doubtful = not report.passed or (report.when == "call" and details.touched is False)
        # Without torch, nothing has asked the hardware.
        if not (is_doubtful and may_check and (ran_elsewhere or "torch" in sys.modules)):
            return case
        indices = sorted(index for _, index in devices - self._settled)
        self._settled |= devices
        if not indices:
            return self.up_to_date(case)
        from pytest_hwmatrix._probe.probe import have_stopped_working

        if have_stopped_working(context.settings, context.inventory, case.backend, indices, has_lease=has_lease):
            self._fresh = detect(context.settings, refresh=True)
            details.inventory = encode(self._fresh)
        return self.up_to_date(case)
