"""In a rank: log records go into its trail at once, as pytest would select and format them."""

import logging
from collections.abc import Callable

import pytest

from pytest_hwmatrix._hooks import compat


def pass_on_logs(config: pytest.Config, note: Callable[[str, str], None]) -> None:
    if (handlers := compat.log_handlers(config)) is None:
        return
    for_report, live = handlers

    def keep(record: logging.LogRecord) -> bool:
        note("log", for_report.format(record))
        return True

    def show(record: logging.LogRecord) -> bool:
        note("live log", live.format(record))
        return False

    for_report.addFilter(keep)
    if isinstance(live, logging.StreamHandler):  # without log_cli, it is one that does nothing
        live.addFilter(show)
