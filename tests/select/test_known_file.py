"""Reading and updating the known-failures file."""

import fnmatch
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inventories import real
from pytest_hwmatrix._cli.main import main
from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.ids import IdIndex, WrittenId
from pytest_hwmatrix._select.known_file import KnownFile, KnownIndex, Situation

H100 = Situation("cuda", ("9.0",), {"torch": "2.13.0+cu130", "driver": "580.65.06"}, "Box-B", is_simulated=False)
FIXED = {"outcome": "failed", "unexpected_pass": True, "known": "fail"}
DIED = {"outcome": "error", "crashed": True}


def kind_of(text, test="t.py::a", known=()):
    index = KnownIndex(KnownFile(text, "known.txt", ()).entries(known))
    return next((entry.kind for entry in reversed(index.matching(test, test, H100))), None)


@pytest.mark.parametrize(
    ("heading", "holds"),
    [
        ("*", True),
        ("CUDA", True),
        (" cuda >= 9.0 , Torch < 3 ", True),
        ("cuda>=8.0,<9.0", False),
        ("cuda:9.*, driver>=550, runner = box-b", True),
        ("runner=box-a", False),
        ("nccl>=1", False),
        ("rocm:gfx94*", False),
        ("cuda, simulated", False),
    ],
)
def test_a_section_applies_where_all_its_terms_hold(heading, holds):
    assert (kind_of(f"[{heading}]  # why\nfail t.py::a") == "fail") == holds


def test_the_last_entry_wins_however_the_file_was_saved():
    assert (
        kind_of("\ufeff[cuda]\r\n  SKIP\tt.py::*  # all\r\n\r\n[*]\r\nFlaky   t.py::a\r\n[npu]\r\nfail t.py::a")
        == "flaky"
    )
    assert kind_of("fail t.py::a[x #1]  # why", "t.py::a[x #1]", known={"t.py::a[x #1]"}) == "fail"
    assert kind_of('fail "t.py::*"') is None


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("t.py::a", "'t.py::a' is no kind. An entry is 'KIND TEST'"),
        ("fail  # why", "it names no test"),
        ("[npu", "should end with its ]. A heading is like"),
        ("[npuu]", "did you mean 'npu'"),
        ("[npu, cuda]", "Give each a section"),
        ("[torch 2.9]", "not a version specifier"),
        ("[cuda:sm90]", "write '9.0' for 'sm90'"),
        ("[]", "is no condition"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_and_the_right_form(line, problem):
    with pytest.raises(InputError, match=r"^known\.txt, line 2: ") as refusal:
        kind_of(f"# first\n{line}")
    assert problem in str(refusal.value)


@given(st.lists(st.text("ab*", max_size=14), max_size=8), st.text("ab", max_size=16))
def test_the_index_finds_what_trying_every_pattern_would(patterns, test):
    index = IdIndex((WrittenId(pattern, "*" in pattern, ""), at) for at, pattern in enumerate(patterns))
    assert sorted(index.find(test)) == [at for at, each in enumerate(patterns) if fnmatch.fnmatchcase(test, each)]


@pytest.fixture
def update(tmp_path, capsys):
    """Each report is {test: outcome or fields}, and may have a "runner" and an "evidence"."""

    def run(text, *reports, check=False):
        file, paths = tmp_path / "known.txt", []
        if text is not None:
            file.write_bytes(text.encode())
        for number, tests in enumerate(reports):
            heading = {"runner": tests.pop("runner", "box"), "evidence": tests.pop("evidence", "real")}
            heading["scope"] = {"whole": [] if tests.pop("narrowed", False) else tests.pop("whole", [""])}
            results = [
                {"nodeid": test, "test": test, "backend": "cuda"}
                | (each if isinstance(each, dict) else {"outcome": each})
                for test, each in tests.items()
            ]
            inventory = encode(real("h100x8", evidence=heading["evidence"]))
            paths.append(tmp_path / f"{number}.json")
            paths[-1].write_text(
                json.dumps({"schema": 1, "complete": True, "inventory": inventory, "results": results, **heading})
            )
        run.status = main(["known", str(file), *map(str, paths), *["--check"] * check])
        run.output = capsys.readouterr().out
        return file.read_bytes().decode() if file.exists() else None

    return run


def test_a_new_file_gets_each_kind_and_nothing_that_no_entry_excuses(update):
    def report():
        return {
            "b": "failed",
            "a[*]": "error",
            "c": DIED,
            "d": {"outcome": "error", "only_teardown": True},
            "broken": {"outcome": "error", "refused": True},
            "module.py": {"outcome": "error", "collector": True},
            "plain": {"outcome": "failed", "backend": None},
        }

    assert update(None, report(), check=True) is None
    assert update.status == 1
    text = update(None, report())
    assert text.endswith('\n\n[cpu]\nfail   plain\n\n[cuda]\nfail   "a[*]"\nfail   b\ncrash  c\nflaky  d\n')
    assert update(text, report(), check=True) == text
    assert update.status == 0


def test_an_update_keeps_comments_order_and_line_ends(update):
    before = "\ufeff# top\n[CUDA]\nfail a\n# about c\nfail c  # why\nfail e\nflaky f\nskip g\n[npu]\nfail c\n"
    after = "\ufeff# top\n[CUDA]\nfail a\nfail   b\n# about c\n# why\ncrash  e\nflaky f\nskip g\n[npu]\nfail c\n"
    report = {"b": "failed", "c": FIXED, "e": DIED, "f": "xpassed", "g": "passed"}
    assert update(before.replace("\n", "\r\n"), report) == after.replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("second", "stays"),
    [(FIXED, False), ("skipped", True), ("xfailed", True), ("deselected", True), ("not-run", True)],
)
def test_a_wildcard_goes_only_when_all_its_tests_have_passed(update, second, stays):
    assert ("t[*]" in update("[cuda]\nfail t[*]\n", {"t[1]": FIXED, "t[2]": second})) == stays
    assert ("narrow them" in update.output) == (second == "xfailed")


def test_an_entry_that_goes_takes_along_the_one_that_it_covered(update):
    assert update("[*]\nfail t*\n[cuda]\ncrash t1\n", {"t1": FIXED}) == "[*]\n[cuda]\n"


def test_a_new_entry_is_put_where_it_wins(update):
    assert update("[cuda]\n[*]\nfail t*\n", {"t1": DIED}) == "[cuda]\n[*]\nfail t*\n\n[cuda]\ncrash  t1\n"


def test_a_failure_on_one_runner_of_two_is_that_runners(update):
    text = update("#\n", {"t": "failed", "runner": "a100"}, {"t": "passed", "runner": "h100"})
    assert text == "#\n\n[cuda, runner=a100]\nfail   t\n"


def test_simulated_reports_touch_only_simulated_sections(update):
    report = {"a": FIXED, "b": FIXED, "c": "failed", "evidence": "simulated"}
    assert (
        update("[cuda]\nfail a\n[simulated, cuda]\nfail b\n", report) == "[cuda]\nfail a\n[simulated, cuda]\nfail   c\n"
    )
    assert update("[cuda, simulated]\nfail a\n", {"a": "passed"}) == "[cuda, simulated]\nfail a\n"


def test_a_bad_file_is_left_as_it_is(update):
    assert update("fial a\n", {"b": "failed"}) == "fial a\n"
    assert update.status == 2


def test_an_entry_stays_while_the_reports_leave_some_of_its_tests_open(update):
    assert update("fail t[*]\n", {"t[1]": FIXED, "narrowed": True}) == "fail t[*]\n"
    assert update("fail t\n", {"t": FIXED}, {"t": "not-run", "runner": "other"}) == "fail t\n"
    assert (
        update("fail t*\n", {"t1": FIXED, "t2": "deselected"}, {"t2": "xfailed", "evidence": "simulated"})
        == "fail t*\n"
    )
    assert update("fail t\n", {"t": FIXED}, {"t": "deselected", "runner": "other shard"}) == ""


def test_text_after_a_quoted_id_stays_as_a_comment(update):
    assert update('fail "t" see bug 12\n', {"t": FIXED}) == "# see bug 12\n"


def test_a_new_entry_fails_no_case_that_passes(update):
    cards = {f"t[npu:{index}]": {"test": "t", "outcome": each} for index, each in enumerate(["passed", "failed"])}
    assert update("#\n", cards).endswith("fail   t[npu:1]\n")
    assert "[cuda, runner=Box 2]\ncrash" in update("#\n", {"t": DIED, "runner": "Box 2"}, {"t": "passed"})
    in_teardown = {"outcome": "error", "only_teardown": True}
    assert update("#\n", {"t": in_teardown}, {"t": "failed", "runner": "other"}).endswith("flaky  t\n")


@pytest.mark.parametrize(
    ("entry", "rest", "stays"),
    [
        ("test_*", {"whole": ["test_a.py::"]}, True),
        ("*::test_x", {"whole": ["test_a.py::"]}, True),
        ("test_a.py::*", {"whole": ["test_a.py::"]}, False),
        ("test_*", {}, False),
        ("test_*", {"test_b.py": {"outcome": "skipped", "collector": True}}, True),
        ("test_a.py::*", {"test_b.py": {"outcome": "error", "collector": True}}, False),
        ("test_a.py::test_x", {"whole": []}, False),
    ],
)
def test_an_entry_goes_only_if_the_run_collected_all_that_it_covers(update, entry, rest, stays):
    assert (entry in update(f"[cuda]\nfail {entry}\n", {"test_a.py::test_x": FIXED, **rest})) == stays
    assert ("have no result in these reports" in update.output) == stays


def test_the_words_of_a_failure_decide_nothing(update):
    timeout = {"outcome": "failed", "reason": "rank 1: TimeoutError: download timed out after 5 s"}
    quoting = {"outcome": "failed", "reason": "[XPASS(strict)] is what the inner pytest said"}
    assert update("[cuda]\n", {"a": timeout, "b": quoting}) == "[cuda]\nfail   a\nfail   b\n"
