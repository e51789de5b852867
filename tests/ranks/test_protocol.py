"""Messages come out of their encoding as they went in."""

import pytest

from pytest_hwmatrix._ranks import protocol
from pytest_hwmatrix._ranks.calls import Call
from pytest_hwmatrix._ranks.event_log import EventReader
from pytest_hwmatrix._ranks.results import ClassName, Disagreement, Phase, RaisedError, RankResult, TeamResult

KEY_ERROR = ClassName("builtins", "KeyError")
FAILURE = Phase(
    when="call", outcome="failed", sections=[("log", "é\n")], exception=[RaisedError([KEY_ERROR], "a", False)]
)
MESSAGES = [
    protocol.Started(),
    protocol.Synchronizing(),
    protocol.PhaseReported(FAILURE),
    protocol.Finished([], {"0": None}),
    protocol.RunTest("t.py", ["test"], protocol.Xfail("why", True, [KEY_ERROR]), [], 2, "/shared"),
    Call("send", "0", [0, 1], shapes=[[2, 3]], sends=[], receives=[], script=("train.py", 4)),
    TeamResult([RankResult(rank=1, device="cpu", phases=[FAILURE])], 5.0, Disagreement("a", "b", "t.py", 3, "call")),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_keeps_its_values_and_their_types(message):
    # Named tuples are equal whatever their classes are, but their texts are not.
    assert repr(protocol.from_line(protocol.to_line(message))) == repr(message)


def test_an_event_that_is_half_written_is_read_once_it_is_whole(tmp_path):
    reader = EventReader(tmp_path, 0)
    (path,) = tmp_path.iterdir()
    line = protocol.to_line(protocol.Logged("whole")) + "\n"
    path.write_text(line[:5])
    assert reader.new_events() == []
    path.write_text(line)
    assert reader.new_events() == [protocol.Logged("whole")]
    reader.close()
