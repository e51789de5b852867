"""Telling the user why nothing seems to happen."""

import contextlib
import os

import pytest

from pytest_hwmatrix._model.words import printable


def say(config: pytest.Config, text: str, *, after_dots: bool = False) -> None:
    """Past the capture, since a wait may end with the job's own timeout."""
    capture, start = config.pluginmanager.get_plugin("capturemanager"), "\n" if after_dots else ""
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        os.write(2, f"{start}hwmatrix: {printable(text)}\n".encode(errors="replace"))
