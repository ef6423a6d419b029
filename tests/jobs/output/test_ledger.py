"""The ledger says what to compute, and counts each row once."""

from contextlib import closing

import pytest

from mmbatch.jobs.output import ledger as ledger_module
from mmbatch.jobs.output.ledger import Finished, Intake, Ledger
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.request import Answer

NOTHING = Finished(0, [], 0)
BROKEN = Answer.failed("decode", "broken")


def add(ledger, row_indices, letters, failures=None):
    requests = [hash_fields(letter) for letter in letters]
    return ledger.add_rows(row_indices, requests, requests, failures or {})


def answer(ledger, letters, finish_reason="stop"):
    answers = {hash_fields(letter): Answer(letter, finish_reason, 10, 1) for letter in letters}
    return ledger.add_answers(answers)


@pytest.fixture
def ledger():
    with closing(Ledger()) as ledger:
        yield ledger


def test_a_request_is_new_only_once(ledger):
    assert add(ledger, [0, 1, 2], "aba") == Intake([0, 1, 2], [0, 1], 0, NOTHING)
    assert answer(ledger, "a") == Finished(2, [], 20)
    assert add(ledger, [5, 6, 9], "abc") == Intake([1, 2], [2], 0, Finished(1, [], 10))
    assert answer(ledger, "abcz") == Finished(3, [], 30)
    assert ledger.row_count == 6


def test_a_split_without_rows_changes_nothing(ledger):
    add(ledger, [4], "a")
    assert add(ledger, [], "") == Intake([], [], 0, NOTHING)
    assert (answer(ledger, ""), ledger.last_row) == (NOTHING, 4)


def test_a_failure_counts_for_every_row_with_its_request(ledger, monkeypatch):
    monkeypatch.setattr(ledger_module, "SLOTS_A_QUERY", 2)
    intake = add(ledger, list(range(7)), "xaaaaaa", {0: BROKEN})
    assert (intake.new, intake.finished) == ([1], Finished(0, [BROKEN], 0))
    assert ledger.add_answers({hash_fields("a"): BROKEN}) == Finished(0, [BROKEN] * 6, 0)
    assert add(ledger, [7], "a") == Intake([], [], 0, Finished(0, [BROKEN], 0))


def test_a_row_is_finished_by_its_last_task():
    with closing(Ledger(2)) as ledger:
        add(ledger, [0, 1, 2], "abcbdx", {5: BROKEN})
        assert answer(ledger, "ac", "length") == Finished(0, [], 20)
        assert ledger.rows_cut_off() == 0
        assert answer(ledger, "bd") == Finished(2, [BROKEN], 30)
        assert ledger.rows_cut_off() == 2


def test_labels_of_other_shards_and_of_failed_rows_are_left_out(ledger):
    ledger.add_labels(["zero", "one"])
    ledger.add_labels(["two", None, "four"])
    add(ledger, [1, 2, 3, 4], "axcd", {1: BROKEN})
    answer(ledger, "acd")
    assert list(ledger.labelled(0)) == [(1, "one", "a"), (4, "four", "d")]
