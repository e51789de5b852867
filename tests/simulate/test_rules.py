"""What a card, NCCL and a test's children do beyond placing tensors. Each inner test's name ends in its outcome."""

import re

import pytest

from harness import inner_suite, linux_only, needs, validate, variations

pytestmark = [needs("torch"), linux_only]


@pytest.fixture(scope="module")
def simulate(new_project, shim):
    def run(name, *options):
        project = new_project().write("test_it.py", inner_suite(name))
        run = project.pytest(*options, f"--hw-cache-dir={shim().parents[1]}", "--hw-report=run.json")
        validate(report := project.read_json("run.json"), "run")
        run.results = {each["nodeid"].partition("::test_")[2].partition("[")[0]: each for each in report["results"]}
        run.report = report
        assert project.survivors() == []
        return run

    return run


def assert_as_named(run):
    wrong = {
        name: case.text
        for name, case in run.cases.items()
        if case.outcome != re.search("(passed|failed|skipped)($|\\[)", name)[1] and "newer backend" not in case.message
    }
    assert (bool(run.cases), wrong) == (True, {}), run


def test_cudas_rules(simulate):
    run = simulate("by_cudas_rules", "--hw-simulate=a100", "--hw-default-backend=cuda")
    assert_as_named(run)
    for name, words in {
        "pooling_in_deterministic_mode": "adaptive_avg_pool2d_backward_cuda does not have a deterministic",
        "branch_on_a_device_value_when_syncs_are_errors": "called a synchronizing CUDA operation",
        "lstm_trained_in_eval_mode": "only be called in training mode",
        "flash_attention_in_float32": "No available kernel",
        "side_stream_is_read_without_waiting": r"copy_ writes .* at test_it.py:\d+, and aten::sum reads .* test_it.py:",
        "bad_label_is_expected_to_raise": r"device-side assert triggered. aten::scatter_ at test_it.py:\d+",
        "boolean_mask_inside_a_graph": "not permitted when stream is capturing",
        "a_download_is_read_after_waiting_for_another_stream": "non_blocking",
        "a_bad_label_shows_at_the_next_wait_and_then_always": "AcceleratorError: .* Target 5 is out of bounds",
    }.items():
        assert re.search(words, run.results[f"{name}_failed"]["reason"])
    assert run.results["compiled_function_passed"]["limits"] == ["Inductor"]


def test_a_macs_rules(simulate):
    run = simulate("by_a_macs_rules", "--hw-simulate=mps")
    assert_as_named(run)
    words = ["must be divisible", "does not support dropout", "non_blocking", "c10d::allreduce_"]
    assert all(each in result["reason"] for each, result in zip(words, run.results.values(), strict=True)), run


def test_nccls_rules(simulate):
    run = simulate("by_nccls_rules", "--hw-simulate=cuda:2")
    assert_as_named(run)
    unbatched = run.results["both_receive_before_they_send_without_a_batch_failed"]["reason"]
    assert re.search(r"batch_isend_irecv.* send at test_it.py:\d+ waits behind the recv at test_it.py:\d+", unbatched)
    assert re.search("never meet|newer backend", run.results["batched_send_meets_a_plain_receive_failed"]["reason"])
    assert "dist.all_reduce writes" in run.results["result_is_used_before_anyone_waits_for_it_failed"]["reason"]
    assert "test_every_rank_loads_onto_card_0_passed[cuda]: rank 1" in run.stdout
    assert "left device memory behind" not in run.stdout


def test_children_are_part_of_their_test(simulate):
    run = simulate("with_children", "--hw-simulate=cuda:2", "--hw-on-untouched=fail")
    assert_as_named(run)
    found = {name: (each.get("where"), each["reason"]) for name, each in run.results.items() if each.get("reason")}
    missing = "ModuleNotFoundError: No module named 'no_such_module'"
    assert found["child_dies_before_it_imports_torch_failed"] == ("script.py:2", missing)
    dtypes = "the ranks disagree on the dtype of all_reduce: float32 on rank 0 and int32 on rank 1"
    assert found["dtypes_differ_under_torchrun_failed"] == ("ranks.py:3", dtypes)
    assert "rank 0 in recv for rank 1; rank 1 in recv for rank 0" in found["deadlock_under_torchrun_failed"][1]
    assert "TimeoutExpired" not in run.cases["test_deadlock_under_torchrun_failed"].text
    assert "known-failures file" in run.cases["test_deadlock_under_torchrun_failed"].text
    assert found["forks_disagree_failed"][0].startswith("test_it.py:")
    assert "exit status 3" in found["limit_in_one_child_and_a_failure_of_its_own_failed"][1]
    assert run.results["limit_under_torchrun_skipped"]["limits"] == ["sparse, nested or quantized tensors"]


def test_nothing_but_a_limit_is_taken_for_one_and_no_finding_is_lost(simulate):
    run = simulate("not_limits", "--hw-simulate=cuda:2")
    assert_as_named(run)
    assert "Data race" in run.results["race_in_a_thread_failed"]["reason"]
    assert "ZeroDivisionError" in run.results["exception_that_is_its_own_cause_in_a_rank_failed"]["reason"]


def test_a_childs_limit_skips_a_test_only_through_its_launcher(simulate):
    run = simulate("with_launchers", "--hw-simulate=cuda:2")
    assert_as_named(run)
    unchecked = run.cases["test_status_is_only_compared_failed"]
    for words in ("a compiled CUDA extension", "check=True", "known-failures file"):
        assert words in unchecked.message
        assert words in unchecked.text
    assert run.results["child_dies_of_its_own_cause_failed"]["reason"] == "KeyError: 'again'"
    assert "Data race" in run.results["caught_race_in_a_pool_failed"]["reason"]
    assert "Target 7 is out of bounds" in run.results["bad_label_in_a_child_that_never_waits_failed"]["reason"]


@pytest.mark.parametrize("ranks", [4, *variations(2)])
def test_ranks_that_share_one_card(simulate, ranks):
    run = simulate("on_one_card", "--hw-simulate=cuda:1", "--hw-ranks-per-device=4", "-k", f"ws{ranks}")
    ran = [each for each in run.report["results"] if f"ws{ranks}" in each["nodeid"] and each["category"] != "other"]
    assert [(each["outcome"], each.get("shared_device")) for each in ran] == [("passed", True)] * max(6, len(ran)), run
    assert "with ranks that share a device" in run.stdout
