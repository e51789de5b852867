"""pytest's reports to one result per test, as a pure function."""

import pytest

from pytest_hwmatrix._report.recorder import Recorder


class SubtestReport(pytest.TestReport):
    pass


def report(word):
    """As in "call:failed". "sub" is a subtest, and an outcome that ends in "!" was expected to fail."""
    when, _, outcome = word.partition(":")
    kind = SubtestReport if when == "sub" else pytest.TestReport
    expected = {"wasxfail": "known"} if outcome.endswith("!") else {}
    outcome = outcome.rstrip("!") or "passed"
    longrepr = {"passed": None, "skipped": ("t.py", 1, "Skipped: no")}.get(outcome, "E   boom")
    when = "call" if when == "sub" else when
    return kind("t.py::test", ("t.py", 1, "test"), {}, outcome, longrepr, when, duration=1.0, **expected)


def recorded(words):
    told = []
    recorder = Recorder(lambda result: told.append(result["outcome"]))
    for word in words.split():
        recorder.take(report(word))
    (result,) = recorder.finish()
    return result, told


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("setup call teardown", "passed"),
        ("setup call:failed teardown", "failed"),
        ("setup call:failed teardown:failed", "failed"),
        ("setup call teardown:failed", "error"),
        ("setup:failed teardown", "error"),
        ("setup:skipped teardown", "skipped"),
        ("setup call:skipped teardown:failed", "error"),
        ("setup call:skipped! teardown", "xfailed"),
        ("setup call:passed! teardown", "xpassed"),
        ("setup:skipped! teardown", "skipped"),
        ("setup:skipped teardown:skipped!", "skipped"),
        ("setup ???:failed", "failed"),
        # A pass needs its call and its teardown.
        ("setup teardown", "not-run"),
        ("setup call", "not-run"),
        ("setup sub", "not-run"),
        ("setup call:retried teardown", "not-run"),
        ("setup call:failed", "failed"),
        # Subtests, which a rerun plugin lets through before the setup's report.
        ("setup sub:failed call teardown", "failed"),
        ("sub:failed setup call teardown", "failed"),
        ("setup sub:skipped sub:skipped call teardown", "skipped"),
        ("setup sub:skipped sub call teardown", "passed"),
        ("setup sub:skipped! call teardown", "passed"),
        ("setup sub:skipped call:failed teardown", "failed"),
        # Only the last try counts, whether or not the plugin reports the teardown of the others.
        ("setup call:rerun teardown setup call teardown", "passed"),
        ("setup call:rerun setup call teardown", "passed"),
        ("sub:failed setup call:rerun teardown sub setup call teardown", "passed"),
        ("sub:failed setup call:rerun teardown sub:failed setup call teardown", "failed"),
        ("setup call teardown:rerun setup call:failed teardown", "failed"),
        # On every xdist worker, or twice: the worst.
        ("setup call:failed teardown setup call teardown", "failed"),
    ],
)
def test_outcome(words, outcome):
    assert recorded(words)[0]["outcome"] == outcome


def test_only_the_last_try_has_a_duration_and_is_passed_on():
    result, told = recorded("setup call:rerun teardown setup sub call teardown")
    assert result["duration"] == 3.0
    assert told == ["passed"]
